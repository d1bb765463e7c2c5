//! Carries out the coordinator's tasks for one folder of this node.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::channel::{mpsc, oneshot};
use futures::{StreamExt, stream};
use tempfile::TempPath;
use tracing::warn;

use super::folder;
use super::messages::{
    Attendance, Candidate, Comparison, Name, Offer, Policy, Reply, Task, name_of, path_of,
};
use super::output::{Output, Reach, UploadContext};
use super::summary::Summary;
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault, shown};
use crate::data::folders::{Time, moment, moment_of};
use crate::data::store::Object;
use crate::data::store::sink::{Draft, Outgoing};
use crate::data::target::Target;

/// How often a file may be found to have changed under its upload, and the pause after each time.
const TRIES: u32 = 4;
const PAUSE: Duration = Duration::from_millis(250);
const TOKEN_PREFIX: &str = ".trainit-node-";

type Sent<'a> = Fallible<(Arc<Outgoing>, Box<dyn Draft + 'a>)>;
type Order<'a> = (Name, oneshot::Sender<Sent<'a>>);

/// Where a file is to go, and what lies there now.
#[derive(Clone)]
struct Place {
    to: PathBuf,
    occupant: Option<Object>,
}

pub struct Sender<'a> {
    pub output: &'a Output,
    pub summary: RefCell<Summary>,
    pub target: &'a Target,
    context: &'a UploadContext,
    root: &'a Path,
    terms: RefCell<Policy>,
    token: RefCell<Option<TempPath>>,
    folders: RefCell<Vec<(PathBuf, Time)>>,
    places: RefCell<HashMap<Name, Place>>,
    detours: RefCell<HashSet<Name>>,
    may_replace: Cell<bool>,
    orders: mpsc::UnboundedSender<Order<'a>>,
    queue: RefCell<Option<mpsc::UnboundedReceiver<Order<'a>>>>,
    ahead: RefCell<HashMap<Name, oneshot::Receiver<Sent<'a>>>>,
    /// The store is unreachable, so further files fail at once.
    is_down: Cell<bool>,
    pub is_finished: Cell<bool>,
}

impl<'a> Sender<'a> {
    pub fn new(output: &'a Output, target: &'a Target, context: &'a UploadContext) -> Self {
        let (orders, queue) = mpsc::unbounded();
        let terms = Policy { attendance: Attendance::Whole, keeps: true, stamp: String::new() };
        Self {
            output,
            summary: RefCell::default(),
            target,
            context,
            root: folder::root(&output.dir),
            terms: terms.into(),
            token: RefCell::default(),
            folders: RefCell::default(),
            places: RefCell::default(),
            detours: RefCell::default(),
            may_replace: true.into(),
            orders,
            queue: Some(queue).into(),
            ahead: RefCell::default(),
            is_down: false.into(),
            is_finished: false.into(),
        }
    }

    pub fn offer(&self) -> Offer {
        let UploadContext { node, precedence, succeeded, launched, came_late } =
            self.context.clone();
        Offer {
            number: self.output.number,
            dir: self.output.dir.display().to_string(),
            exists: self.exists(),
            url: (self.output.reach != Reach::OwnUrls).then(|| self.target.identity.clone()),
            node,
            precedence,
            succeeded,
            came_at: came_late.then(|| moment(launched)),
            one_by_one: self.target.sink.pace().one_by_one,
        }
    }

    /// A folder that cannot even be looked at counts as there, and then as unreadable.
    fn exists(&self) -> bool {
        self.output.dir.try_exists().unwrap_or(true)
    }

    /// Has to run beside the tasks, for as long as there are any.
    pub async fn send_ahead(&self) {
        let Some(orders) = self.queue.take() else { return };
        let send = async |(name, sent): Order<'a>| {
            if let Err(Ok((_, unwanted))) = sent.send(self.send(&name, false).await) {
                unwanted.discard().await;
            }
        };
        orders.for_each_concurrent(self.target.at_once(), send).await;
    }

    pub async fn perform(&self, task: Task) -> Reply {
        match task {
            Task::LeaveToken => return Reply::Token(self.leave_token()),
            Task::FindToken(tokens) => {
                let is_here = |token: &String| self.output.dir.join(token).exists();
                return Reply::Token(tokens.into_iter().find(is_here));
            }
            Task::List { terms, is_shared } => return self.list(terms, is_shared).await,
            Task::ListStore => {
                let names = self.target.list().await.ok();
                return Reply::Stored(names.map(|all| all.iter().map(|it| name_of(it)).collect()));
            }
            Task::Detour(names) => self.detours.borrow_mut().extend(names),
            Task::ReplaceNothing => self.may_replace.set(false),
            Task::Hash(names) => {
                let hash = |name: &Name| {
                    let path = self.path(name);
                    tokio::task::spawn_blocking(move || folder::hash(&path))
                };
                let hashes = stream::iter(&names).map(hash).buffered(self.target.at_once());
                return Reply::Hashes(hashes.map(|hash| hash.ok().flatten()).collect().await);
            }
            Task::Examine(files) => return Reply::Standings(self.examine(files).await),
            Task::SendAhead(names) => {
                for name in names {
                    let (sent, awaited) = oneshot::channel();
                    self.ahead.borrow_mut().insert(name.clone(), awaited);
                    // The other end lives as long as this sender.
                    let _ = self.orders.unbounded_send((name, sent));
                }
            }
            Task::Settle => {
                for (name, awaited) in self.ahead.take() {
                    let (again, settled) = oneshot::channel();
                    let _ = awaited.await.map(|sent| again.send(sent));
                    self.ahead.borrow_mut().insert(name, settled);
                }
            }
            Task::Withdraw(names) => {
                let withdraw = async |name| self.withdraw(name).await;
                stream::iter(&names).for_each_concurrent(self.target.at_once(), withdraw).await;
            }
            Task::Publish(files) => {
                let each = stream::iter(files).map(async |(name, is_unconfirmed)| {
                    (!self.deliver(&name, is_unconfirmed).await).then_some(name)
                });
                let missed: Vec<_> = each.buffer_unordered(self.target.at_once()).collect().await;
                return Reply::Missed(missed.into_iter().flatten().collect());
            }
            Task::Finish => {
                self.is_finished.set(true);
                if !self.is_down.get() {
                    self.target.sink.date_folders(&self.folders.take()).await;
                }
                self.summary.borrow_mut().close(self.output, self.target);
            }
        }
        Reply::Done
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.join(path_of(name))
    }

    /// Without a token, equal files are still found out by their bytes.
    fn leave_token(&self) -> Option<String> {
        let mut token = tempfile::Builder::new();
        let token = token.prefix(TOKEN_PREFIX).rand_bytes(20).tempfile_in(&self.output.dir).ok()?;
        let name = token.path().file_name()?.to_str()?.to_owned();
        self.token.replace(Some(token.into_temp_path()));
        Some(name)
    }

    async fn list(&self, terms: Policy, is_shared: bool) -> Reply {
        self.token.take();
        self.detours.take();
        self.may_replace.set(true);
        self.terms.replace(terms);
        // Discards the drafts that an earlier, lost coordinator asked for.
        for awaited in self.ahead.take().into_values() {
            if let Ok(Ok((_, draft))) = awaited.await {
                draft.discard().await;
            }
        }
        if !self.exists() {
            return Reply::Listed { files: Vec::new(), unread: Vec::new() };
        }
        let store = self.target.location.path();
        let contents = folder::list(&self.output.dir, store, &self.output.before, is_shared);
        let bytes = contents.files.iter().map(|file| file.size).sum();
        self.summary.borrow_mut().open(self.target, bytes, is_shared);
        self.folders.replace(contents.folders);
        let unread = contents.unread.iter().map(|(name, _)| name_of(name)).collect();
        self.summary.borrow_mut().failed.extend(contents.unread);
        Reply::Listed { files: contents.files, unread }
    }

    async fn examine(&self, files: Vec<Candidate>) -> Vec<Comparison> {
        let targets = Vec::from_iter(files.iter().map(|file| path_of(&file.to)));
        let names = Vec::from_iter(targets.iter().map(PathBuf::as_path));
        let stored = match self.is_down.get() {
            true => Err(Fault::Cancelled),
            false => self.target.retry(|| self.target.sink.stored(&names)).await,
        };
        let is_blind = stored.is_err();
        let mut occupants = stored.unwrap_or_default().into_iter();
        let each = files.iter().zip(&targets).map(|(Candidate { name, is_superseded, .. }, to)| {
            let place = Place { to: to.clone(), occupant: occupants.next().flatten() };
            async move {
                if *is_superseded && self.is_stored(name).await {
                    return Comparison::Needless;
                }
                // What cannot be seen cannot be kept, and so must not be replaced.
                let is_unsafe = is_blind && self.terms.borrow().keeps;
                self.decide(name, if is_unsafe { self.detour(to) } else { place }).await
            }
        });
        stream::iter(each).buffered(self.target.at_once()).collect().await
    }

    /// Notes where a file goes, given what lies at the place that it was meant for.
    async fn decide(&self, name: &Name, mut place: Place) -> Comparison {
        let mut is_there = self.is_at(name, &place).await;
        if !is_there && place.occupant.as_ref().is_some_and(|occupant| self.yields_to(occupant)) {
            let to = place.to.with_added_extension(&self.context.node);
            place = Place { occupant: self.target.stored(&to).await.ok().flatten(), to };
            is_there = self.is_at(name, &place).await;
        }
        let is_barred = place.occupant.is_some() && !self.may_replace.get();
        if !is_there && (is_barred || self.detours.borrow().contains(name)) {
            place = self.detour(&place.to);
        }
        let comparison = match &place.occupant {
            Some(occupant) if is_there => {
                self.summary.borrow_mut().unchanged(self.target, name, occupant.size.unwrap_or(0));
                Comparison::Unchanged
            }
            Some(_) => Comparison::Replaces,
            None => Comparison::New,
        };
        self.places.borrow_mut().insert(name.clone(), place);
        comparison
    }

    async fn is_at(&self, name: &str, place: &Place) -> bool {
        let Some(occupant) = &place.occupant else { return false };
        let Ok(file) = Outgoing::open(&self.path(name)) else { return false };
        occupant.size == Some(file.size)
            && self.target.sink.holds(occupant, &file).await.unwrap_or(false)
            && file.confirm().is_ok()
    }

    async fn is_stored(&self, name: &str) -> bool {
        let to = path_of(name);
        let occupant = self.target.sink.stored(&[&to]).await.ok().and_then(|mut it| it.pop()?);
        self.is_at(name, &Place { to, occupant }).await
    }

    /// Whether a node with no coordinator must assume that another node wrote the stored file.
    fn yields_to(&self, occupant: &Object) -> bool {
        let launched = moment(self.context.launched - Duration::from_secs(1));
        let is_recent = occupant.time.is_none_or(|time| moment_of(time) >= launched);
        self.context.precedence > 0
            && match self.terms.borrow().attendance {
                Attendance::Whole | Attendance::Reduced => false,
                // Nobody is left to withdraw the marker of an older save that it may belong to.
                Attendance::Scattered => true,
                Attendance::Unreachable => is_recent,
            }
    }

    /// A place in a new folder, where no stored file can be in the way.
    fn detour(&self, to: &Path) -> Place {
        let folder = PathBuf::from(format!("unfinished-{}", self.terms.borrow().stamp));
        self.summary.borrow_mut().detours.insert(folder.clone());
        Place { to: folder.join(to), occupant: None }
    }

    /// Sets the stored file at `to` aside, if the policy says so.
    async fn keep_old_copy(&self, to: &Path) -> Fallible<()> {
        let Policy { keeps: true, stamp, .. } = self.terms.borrow().clone() else { return Ok(()) };
        let folder = PathBuf::from(format!(".trainit-replaced-{stamp}"));
        let aside = folder.join(to);
        self.target.retry(|| self.target.sink.set_aside(to, &aside)).await?;
        self.summary.borrow_mut().replaced_in.insert(folder);
        Ok(())
    }

    async fn withdraw(&self, name: &Name) {
        let to = path_of(name);
        let withdrawn = async {
            if !self.is_down.get() && self.target.stored(&to).await.is_ok_and(|at| at.is_some()) {
                self.keep_old_copy(&to).await?;
                self.target.retry(|| self.target.sink.remove(&to)).await?;
                let mut places = self.places.borrow_mut();
                places.get_mut(name).filter(|at| at.to == to).map(|at| at.occupant.take());
            }
            Ok::<_, Fault>(())
        };
        if let Err(fault) = withdrawn.await {
            let (marker, url) = (shown(&to), &self.target.name);
            warn!("the old {marker} stays in {url} while its save is replaced: {fault}");
        }
    }

    fn place(&self, name: &str) -> Place {
        let known = self.places.borrow().get(name).cloned();
        known.unwrap_or_else(|| Place { to: path_of(name), occupant: None })
    }

    async fn send(&self, name: &str, as_it_stood: bool) -> Sent<'a> {
        if self.is_down.get() {
            return Err(Fault::Cancelled);
        }
        let mut file = folder::open(&self.path(name)).await?;
        if as_it_stood {
            file = tokio::task::spawn_blocking(move || folder::as_it_stood(&file)).await??;
        }
        let draft = self.target.send(&file, &self.place(name).to, None).await?;
        Ok((file, draft))
    }

    /// Returns whether the file is now at the name that the coordinator chose.
    async fn deliver(&self, name: &Name, is_unconfirmed: bool) -> bool {
        let meant = self.place(name).to;
        if is_unconfirmed {
            self.summary.borrow_mut().unconfirmed.insert(meant.clone());
            let place = Place { to: meant.with_added_extension("unconfirmed"), occupant: None };
            self.places.borrow_mut().insert(name.clone(), place);
        }
        let mut result = self.put(name, false).await;
        for tried in 1..TRIES {
            if !matches!(result, Err(Fault::Changed)) {
                break;
            }
            tokio::time::sleep(PAUSE * (tried - 1)).await;
            result = self.put(name, tried + 1 == TRIES).await;
        }
        let place = self.places.borrow_mut().remove(name);
        match result {
            Ok(()) => return place.is_none_or(|place| place.to == meant),
            // Something that outlives the ranks has removed it, so it is no result any more.
            Err(_) if matches!(self.path(name).try_exists(), Ok(false)) => {}
            Err(Fault::Changed) => {
                let error = Error::data("it kept changing while it was read")
                    .hint("let whatever writes it end before the command does");
                self.summary.borrow_mut().failed.insert(path_of(name), error.into());
            }
            Err(fault) => {
                let may_be_outage = matches!(fault, Fault::Fatal(_)) && !fault.is_refusal();
                if may_be_outage
                    && !self.is_down.get()
                    && self.target.sink.try_writing("".as_ref()).await.is_err()
                {
                    self.is_down.set(true);
                }
                self.summary.borrow_mut().failed.insert(path_of(name), fault);
            }
        }
        false
    }

    /// Fails with `Changed` if the file has to be sent again.
    async fn put(&self, name: &Name, as_it_stood: bool) -> Fallible<()> {
        let ahead = self.ahead.borrow_mut().remove(name);
        let (file, draft) = match ahead {
            Some(awaited) => awaited.await.map_err(|_| Fault::Cancelled)??,
            None => self.send(name, as_it_stood).await?,
        };
        let published = match self.make_way(name, &file).await {
            Ok(true) => self.target.publish(draft).await,
            needless_or_failed => {
                draft.discard().await;
                self.target.session.progress.undo(file.size);
                return needless_or_failed.map(drop);
            }
        };
        match &published {
            Ok(()) => self.summary.borrow_mut().sent(name, &self.place(name).to),
            Err(_) => self.target.session.progress.undo(file.size),
        }
        published
    }

    /// Checks the place once more before a draft is published. Returns whether it is still needed.
    async fn make_way(&self, name: &Name, file: &Outgoing) -> Fallible<bool> {
        if self.is_down.get() {
            return Err(Fault::Cancelled);
        }
        file.confirm()?;
        let Place { to, occupant } = self.place(name);
        let is_apart = self.terms.borrow().attendance.is_apart();
        if is_apart
            && occupant.is_none()
            && let Ok(occupant @ Some(_)) = self.target.stored(&to).await
        {
            // Another node was quicker.
            return match self.decide(name, Place { to, occupant }).await {
                Comparison::Unchanged => Ok(false),
                _ => Err(Fault::Changed),
            };
        }
        if occupant.is_some() {
            let place = match self.keep_old_copy(&to).await {
                Ok(()) => Place { to: to.clone(), occupant: None },
                Err(_) => self.detour(&to),
            };
            let is_moved = place.to != to;
            self.places.borrow_mut().insert(name.clone(), place);
            if is_moved {
                return Err(Fault::Changed);
            }
        }
        Ok(true)
    }
}
