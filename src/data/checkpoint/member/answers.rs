//! Does as the leader asks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;
use tracing::info;

use super::sending;
use super::state::{Member, blocking};
use crate::base::error::{Error, Result};
use crate::data::checkpoint::folder::{Bookkeeping, Folder, Whole, ledger, unblock};
use crate::data::checkpoint::messages::{Ask, Introduction, Parcel, Reply, Survey};
use crate::data::fault::{Fallible, shown};
use crate::data::generation::FileId;

/// How long the lock of a killed job may last: on this machine, and on a server.
const LOCAL_LOCK_WAIT: Duration = Duration::from_secs(5);

const REMOTE_LOCK_WAIT: Duration = Duration::from_secs(100);

impl Member {
    pub async fn release(&self, stored: Vec<FileId>, needed: Vec<FileId>) {
        let _turn = self.turn.lock().await;
        let release = move |folder: &mut Folder| {
            folder.note_stored(&stored);
            folder.holds.keep_only(&needed);
            Ok(())
        };
        drop(self.with_folder(release).await);
    }

    pub async fn let_go_of_folder(&self) {
        let (_turn, folder) = (self.turn.lock().await, self.folder.clone());
        drop(blocking(move || Ok(folder.lock().take().map(drop))).await);
        self.folder_replaced.notify_one();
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
                let (folder, token) = blocking(move || {
                    unblock(&book);
                    book.leave_token()
                })
                .await?;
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
            Ask::Survey { keepers } => {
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
            Ask::Close { has_succeeded } => {
                self.with_folder(move |it| it.close(has_succeeded)).await.map(done)
            }
        }
    }

    async fn sources(&self, mut parcels: Vec<Parcel>) -> Result<Vec<(Parcel, Option<Whole>)>> {
        parcels.retain(|parcel| parcel.sender == self.setup.me);
        let folder = self.folder.clone();
        blocking(move || {
            let folder = folder.lock();
            let with_source = |parcel: Parcel| {
                let source = folder.as_ref().and_then(|folder| folder.source(&parcel.entry));
                (parcel, source)
            };
            Ok(parcels.into_iter().map(with_source).collect())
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
            let (attempt, memory) = (folder.ledger.attempt.clone(), ledger::recall(&book)?);
            let [cut_off, later] = folder.sights();
            Ok(Reply::Surveyed(Survey { attempt, memory, cut_off, later }.into()))
        };
        let reply = blocking(survey).await;
        self.folder_replaced.notify_one();
        reply
    }
}

/// Blocks. A second job in the same folder would take this one's save for a torn one.
fn lock(book: &Bookkeeping) -> Fallible<std::fs::File> {
    let (mut began, limit) =
        (Instant::now(), if book.is_local { LOCAL_LOCK_WAIT } else { REMOTE_LOCK_WAIT });
    let mut has_said = false;
    while began.elapsed() < limit {
        if let Some(lock) = book.try_lock()? {
            return Ok(lock);
        }
        // A node that an elastic job has not waited for may still be fetching into a shared folder.
        if book.try_lock_for_fetching()?.is_none() {
            began = Instant::now();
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
