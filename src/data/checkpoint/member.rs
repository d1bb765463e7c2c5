//! Every node's part: it watches its folder, and does as the leader asks.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use parking_lot::Mutex;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use super::folder::{Bookkeeping, Folder, Whole, ledger};
use super::host::Setup;
use super::messages::{
    Ask, Call, Introduction, JobMark, Looked, Message, Parcel, Reply, Restore, Survey,
};
use super::post::Outbox;
use super::saves::Catalog;
use super::sending;
use super::settings::Resume;
use super::sight::Ranks;
use crate::base::error::{Error, ErrorKind, Result};
use crate::data::fault::{Fallible, Fault, shown};
use crate::data::generation::FileId;
use crate::data::names::{Name, name_of, path_of};
use crate::data::vault::Vault;

/// Events are taken in batches: often while a save is written, and seldom if only logs are.
const BUSY_PAUSE: Duration = Duration::from_millis(40);
const IDLE_PAUSE: Duration = Duration::from_millis(250);
/// How long the lock of a killed job may last: on this machine, and on a server.
const LOCAL_LOCK_WAIT: Duration = Duration::from_secs(5);
const REMOTE_LOCK_WAIT: Duration = Duration::from_secs(100);
/// A process that a signal ends may still flush its files for this long.
const LAST_FLUSH: Duration = Duration::from_millis(150);

pub struct Member {
    setup: Arc<Setup>,
    vault: Option<Vault>,
    outbox: Outbox,
    book: RefCell<Option<Bookkeeping>>,
    /// `None` where another node keeps the folder.
    folder: Arc<Mutex<Option<Folder>>>,
    folder_replaced: Notify,
    /// The leader's questions are answered in turn, apart from its uploads.
    turn: tokio::sync::Mutex<()>,
    introduction: RefCell<Option<Introduction>>,
    job: RefCell<Option<JobMark>>,
    /// The leader has looked since this node last called it.
    may_call: Cell<bool>,
    /// Whether a save was under way when this attempt was stopped.
    was_saving: Cell<Option<bool>>,
    restoring: RefCell<CancellationToken>,
    sending: RefCell<CancellationToken>,
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Fallible<T> + Send + 'static,
) -> Result<T> {
    spawn_blocking(work).await.map_err(Fault::from).flatten().map_err(Fault::into_error)
}

impl Member {
    pub fn new(setup: Arc<Setup>, vault: Option<Vault>, outbox: Outbox) -> Self {
        let (book, folder, folder_replaced, turn, introduction, job, may_call) = Default::default();
        let (was_saving, restoring, sending) = Default::default();
        Self {
            setup,
            vault,
            outbox,
            book,
            folder,
            folder_replaced,
            turn,
            introduction,
            job,
            may_call,
            was_saving,
            restoring,
            sending,
        }
    }

    fn url(&self) -> Option<String> {
        self.vault.as_ref().map(|vault| vault.identity.clone())
    }

    fn book(&self) -> Result<Bookkeeping> {
        self.book.borrow().clone().ok_or_else(|| Error::infrastructure("this node is not prepared"))
    }

    /// `None` on a node that keeps no folder.
    async fn with_folder<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Folder) -> Fallible<T> + Send + 'static,
    ) -> Result<Option<T>> {
        let folder = self.folder.clone();
        blocking(move || folder.lock().as_mut().map(work).transpose()).await
    }

    /// Finds mistakes, and fetches what this node will probably need while the others still come.
    pub async fn prepare(&self) -> Result<()> {
        let dir = self.setup.settings.dir.clone();
        let book = blocking(move || Bookkeeping::open(&dir)).await?;
        self.book.replace(Some(book.clone()));
        let Some(vault) = &self.vault else { return Ok(()) };
        let ahead = async {
            // The meeting comes upon the same error, if it matters.
            let _ =
                self.fetch_ahead(vault, book).await.inspect_err(|why| debug!("checkpoint: {why}"));
            Ok(())
        };
        tokio::try_join!(vault.try_out(), ahead).map(drop)
    }

    async fn fetch_ahead(&self, vault: &Vault, book: Bookkeeping) -> Result<()> {
        let found = match self.setup.settings.resume {
            Resume::Nothing => None,
            Resume::Latest => vault.open(None, true, false).await?.latest,
            Resume::Generation(number) => vault.open(Some(number), false, false).await?.asked,
        };
        let Some(generation) = found else { return Ok(()) };
        let (setup, url) = (self.setup.clone(), self.url());
        let plan = move || {
            let Some(lock) = book.try_lock()? else { return Ok(None) };
            let mut folder = Folder::open(book, lock, &setup.settings, url.as_deref())?;
            let ledger = &folder.ledger;
            if ledger.run == generation.run && ledger.sequence > generation.snapshot.sequence {
                return Ok(None);
            }
            folder.place = setup.likely_place;
            let wanted =
                folder.plan_ahead(&Catalog::new(generation.snapshot), setup.settings.restore)?;
            Ok(Some((wanted, folder)))
        };
        // The folder stays locked meanwhile, so nodes that share it fetch nothing twice.
        let Some((wanted, _folder)) = blocking(plan).await? else { return Ok(()) };
        vault.fetch(wanted).await.map(drop)
    }

    /// Tells the leader whenever there is something new to look at.
    pub async fn watch(&self) {
        loop {
            let replaced = self.folder_replaced.notified();
            let events = self.with_folder(|folder| Ok(folder.watch.events())).await;
            let watching = async {
                let Ok(Some(events)) = events else { return pending().await };
                // SAFETY: an `OwnedFd` stays open, and the same, until it is dropped.
                let events = events.and_then(|events| unsafe { AsyncFd::register(events) }.ok());
                loop {
                    let look = |it: &mut Folder| Ok((it.catch_up(), it.watch.pause()));
                    let (is_stirred, pause) =
                        self.with_folder(look).await.ok().flatten().unwrap_or_default();
                    if is_stirred {
                        self.stir();
                    }
                    match (pause, &events) {
                        (None, Some(events)) => {
                            sleep(if is_stirred { BUSY_PAUSE } else { IDLE_PAUSE }).await;
                            let _ = events.readable().await.map(|mut ready| ready.clear_ready());
                        }
                        _ => sleep(pause.unwrap_or(IDLE_PAUSE)).await,
                    }
                }
            };
            tokio::select! {
                () = replaced => {}
                () = watching => {}
            }
        }
    }

    pub fn stir(&self) {
        if self.may_call.take() {
            self.outbox.send(&[self.setup.leader], Message::Call(Call::Stirred));
        }
    }

    pub fn stop_sending(&self) {
        self.sending.take().cancel();
    }

    pub fn stop_restoring(&self) {
        self.restoring.take().cancel();
    }

    pub async fn release(&self, stored: Vec<FileId>, needed: Vec<FileId>) {
        let _turn = self.turn.lock().await;
        let release = move |folder: &mut Folder| {
            folder.note_stored(&stored);
            folder.holds.keep_only(&needed);
            Ok(())
        };
        drop(self.with_folder(release).await);
    }

    /// Those of a restore and of an upload that are asked for now.
    pub fn cancellations(&self) -> [CancellationToken; 2] {
        [&self.restoring, &self.sending].map(|token| token.borrow().clone())
    }

    pub async fn answer(
        &self,
        ask: Ask,
        [restoring, sending]: [CancellationToken; 2],
    ) -> Result<Reply> {
        let (turn, book) = (self.turn.lock().await, self.book()?);
        let done = |_| Reply::Done;
        match ask {
            Ask::Introduce => {
                let (folder, token) = blocking(move || book.leave_token()).await?;
                let own =
                    Introduction { url: self.url(), folder, token, job: self.job.borrow().clone() };
                self.introduction.replace(Some(own.clone()));
                Ok(Reply::Introduced(own))
            }
            Ask::FindToken(all) => {
                let own = self.introduction.take().map(|own| own.folder).unwrap_or_default();
                let may_share = move |it: &Introduction| {
                    it.folder == own || it.folder.is_empty() || own.is_empty()
                };
                let find = move || {
                    Ok(all.iter().position(|it| may_share(it) && book.has_token(&it.token)))
                };
                blocking(find).await.map(Reply::Token)
            }
            Ask::Survey { keepers, job } => {
                self.job.replace(Some(job));
                self.was_saving.take();
                let own = keepers.iter().find(|(node, _)| *node == self.setup.me);
                self.survey(book, own.map(|&(_, place)| place)).await
            }
            Ask::Has { files, copy } => {
                let has = self.with_folder(move |folder| Ok(folder.offer(&files, copy))).await?;
                Ok(Reply::Has(has.unwrap_or_default()))
            }
            Ask::Restore(order) => {
                let restored = restoring.run_until_cancelled(self.restore(Arc::new(order))).await;
                restored.unwrap_or(Ok(())).map(|()| Reply::Done)
            }
            Ask::Look { hold, is_last } => self.look(book, hold, is_last).await.map(Reply::Looked),
            Ask::Remember(memory) => {
                blocking(move || ledger::remember(&book, &memory)).await.map(|()| Reply::Done)
            }
            Ask::Record(record) => self.with_folder(move |it| it.record(&record)).await.map(done),
            Ask::Checksums(parcels) => {
                let parcels = self.sources(parcels).await?;
                drop(turn);
                blocking(move || Ok(sending::checksums(&book, parcels))).await.map(Reply::Checksums)
            }
            Ask::Send(parcels) => {
                let parcels = self.sources(parcels).await?;
                drop(turn);
                Ok(Reply::Sent(match self.vault.as_ref().filter(|_| !parcels.is_empty()) {
                    Some(vault) => sending::send(vault, book, parcels, sending).await,
                    None => Default::default(),
                }))
            }
            Ask::Close => {
                let close = |folder: &mut Folder| {
                    folder.ledger.is_open = false;
                    folder.ledger.write(&folder.book)
                };
                self.with_folder(close).await.map(done)
            }
        }
    }

    async fn sources(&self, mut parcels: Vec<Parcel>) -> Result<Vec<(Parcel, Option<Whole>)>> {
        parcels.retain(|parcel| parcel.sender == self.setup.me);
        let folder = self.folder.clone();
        blocking(move || {
            let folder = folder.lock();
            let source = |parcel: &Parcel| folder.as_ref()?.source(&parcel.entry);
            Ok(parcels
                .into_iter()
                .map(|parcel| (source(&parcel), parcel))
                .map(|(a, b)| (b, a))
                .collect())
        })
        .await
    }

    async fn survey(&self, book: Bookkeeping, place: Option<u32>) -> Result<Reply> {
        let (folder, setup, url) = (self.folder.clone(), self.setup.clone(), self.url());
        let survey = move || {
            let mut slot = folder.lock();
            let Some(place) = place else {
                *slot = None;
                return Ok(Reply::Done);
            };
            let folder = match &mut *slot {
                Some(folder) => {
                    folder.watch.rescan();
                    folder
                }
                None => slot.insert(Folder::open(
                    book.clone(),
                    lock(&book)?,
                    &setup.settings,
                    url.as_deref(),
                )?),
            };
            book.clear_tokens();
            folder.place = place;
            let (attempt, is_open) = (folder.ledger.attempt.clone(), folder.ledger.is_open);
            let (memory, sight) = (ledger::recall(&book)?, folder.sight());
            Ok(Reply::Surveyed(Survey { attempt, is_open, memory, sight }.into()))
        };
        let reply = blocking(survey).await;
        self.folder_replaced.notify_one();
        reply
    }

    async fn restore(&self, order: Arc<Restore>) -> Result<()> {
        let (began, scope) = (Instant::now(), self.setup.settings.restore);
        let mut plan = loop {
            let own = order.clone();
            let Some(mut plan) = self.with_folder(move |it| it.plan(&own, scope)).await? else {
                return Ok(());
            };
            let Some(vault) = &self.vault else { break plan };
            let keys = Vec::from_iter(plan.fetch.iter().map(|file| file.stored.key.clone()));
            let is_patient = order.is_restart && began.elapsed() < self.setup.restart_patience;
            let damage = match vault.fetch(std::mem::take(&mut plan.fetch)).await {
                Err(why)
                    if why.kind == ErrorKind::Infrastructure
                        && is_patient
                        && !why.message.contains("disk is full") =>
                {
                    warn!(
                        "checkpoint: cannot fetch from {}: {}; trying again",
                        vault.name, why.message
                    );
                    sleep(Duration::from_secs(1)).await;
                    continue;
                }
                fetched => fetched.map_err(|why| {
                    why.context(format_args!("cannot restore from {}", vault.name))
                })?,
            };
            let say =
                |at: usize, how: &str| format!("{} {how}", shown(&path_of(&plan.names[at].0)));
            let (logs, saves): (Vec<_>, Vec<_>) =
                damage.iter().partition(|it| plan.names[it.index].1);
            if let Some(first) = saves.first() {
                let keys = saves.iter().map(|it| keys[it.index].clone()).collect();
                let how = say(first.index, &first.how);
                return Err(vault.damaged(order.generation.unwrap_or(0), &how, keys).await);
            }
            logs.iter()
                .take(3)
                .for_each(|it| warn!("checkpoint: the log {}", say(it.index, &it.how)));
            break plan;
        };
        let ((files, bytes), is_leader) =
            (std::mem::take(&mut plan.lacking), self.setup.me == self.setup.leader);
        self.with_folder(move |folder| {
            folder.apply(plan, &order)?;
            if !is_leader {
                ledger::forget(&folder.book);
            }
            Ok(())
        })
        .await?;
        if let Some(vault) = self.vault.as_ref().filter(|_| files > 0) {
            info!("checkpoint: restored {files} files ({}) from {}", ByteSize(bytes), vault.name);
        }
        Ok(())
    }

    async fn look(
        &self,
        book: Bookkeeping,
        hold: Vec<(u32, Name)>,
        is_last: bool,
    ) -> Result<Looked> {
        self.may_call.set(true);
        let (folder, setup, was_saving) =
            (self.folder.clone(), self.setup.clone(), self.was_saving.get());
        let look = move || {
            // Before the listing: a file that is closed in between is then listed as it ended up.
            let before = setup.host.ranks();
            let open = setup.host.writing(&book.root, !hold.is_empty());
            let open =
                open.iter().filter_map(|path| path.strip_prefix(&book.root).ok()).map(name_of);
            let mut looked = Looked {
                writing: Vec::from_iter(HashSet::<Name>::from_iter(open)),
                ..Looked::default()
            };
            let (mut was_saving, mut went_on) = (was_saving, false);
            if let Some(folder) = folder.lock().as_mut() {
                if is_last {
                    folder.watch.rescan();
                }
                if let Some(at) = setup.host.stopped_at() {
                    folder.catch_up();
                    was_saving =
                        was_saving.or(Some(folder.unjudged_since.is_some_and(|since| since <= at)));
                    went_on = folder.watch.last_write() > at + LAST_FLUSH;
                }
                looked.sight = folder.sight();
                let own = hold.iter().filter(|(place, _)| *place == folder.place).map(|it| &it.1);
                let own = Vec::from_iter(own.filter(|_| setup.settings.url.is_some()));
                folder.hold(&own);
            } else {
                looked.sight.still = Duration::MAX;
            }
            looked.ranks = match (before, setup.host.ranks()) {
                (Ranks::Stopped(mut how), _) => {
                    (how.was_saving, how.went_on) = (was_saving == Some(true), went_on);
                    Ranks::Stopped(how)
                }
                (Ranks::Running, Ranks::Running) => Ranks::Running,
                // They ended during the look, so it shows neither state.
                _ => Ranks::Broken,
            };
            Ok((looked, was_saving))
        };
        let (looked, was_saving) = blocking(look).await?;
        self.was_saving.set(was_saving);
        Ok(looked)
    }
}

/// Blocks. A second job in the same folder would take this one's save for a torn one.
fn lock(book: &Bookkeeping) -> Fallible<std::fs::File> {
    let (began, limit) =
        (Instant::now(), if book.is_local { LOCAL_LOCK_WAIT } else { REMOTE_LOCK_WAIT });
    let mut has_said = false;
    while began.elapsed() < limit {
        if let Some(lock) = book.try_lock()? {
            return Ok(lock);
        }
        if began.elapsed() > LOCAL_LOCK_WAIT && !std::mem::replace(&mut has_said, true) {
            info!("checkpoint: waiting for another job to let go of {}", shown(&book.root));
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    Err(Error::settings(format!("another job keeps its checkpoints in {}", shown(&book.root)))
        .hint("stop that job, or give this one a folder of its own")
        .into())
}
