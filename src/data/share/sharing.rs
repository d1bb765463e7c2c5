//! A node's part in its job's shared downloads.

use std::net::IpAddr;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use futures::{FutureExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::{Instant, timeout};
use tracing::{debug, info};

use super::door::Door;
use super::exchange::{Exchange, Route};
use super::fetch::Fetch;
use super::files::Files;
use super::messages::{Card, LineId};
use super::pins::{Fail, Referee};
use super::shared::{Commons, Shared};
use super::shelf::{PIECE, Shelf, State};
use super::spool::Spool;
use super::stock::Entry;
use super::tap::Tap;
use super::wire::Connections;
use crate::data::fault::{Fallible, Fault, shown};
use crate::data::id::Id;
use crate::data::notes::PeerEvent;
use crate::data::transfer::{Agreement, Session, retry, within};

/// Less is fetched sooner than nodes can agree on it.
const LEAST_BYTES: u64 = 1 << 20;
/// How long downloads wait for the leader, in all. The job cannot start without it anyway.
const LEADER_PATIENCE: Duration = Duration::from_secs(5);
const ANSWER_PATIENCE: Duration = Duration::from_secs(2);
/// How long a leader that may run alone waits to hear which revisions the job is using.
const REDIAL_PATIENCE: Duration = Duration::from_secs(1);
/// The names of more files than this take too much memory to keep while the job trains.
const MOST_FILES_KEPT: usize = 100_000;

pub struct SharingSetup {
    pub me: usize,
    pub leader: usize,
    /// What the logs of other nodes call this one.
    pub name: String,
    /// Otherwise this node neither gives nor takes bytes. As the leader it still keeps the lines.
    pub is_on: bool,
    /// Whether a node may join after the first attempt has begun.
    pub expects_latecomers: bool,
    /// Whether the leader has to wait for another node before an attempt.
    pub needs_other_nodes: bool,
    /// The one address to listen on, if all nodes are on this machine.
    pub only_at: Option<IpAddr>,
    /// Where others are to reach this node, if not where it reaches the leader from.
    pub address: Option<IpAddr>,
    pub fail: Fail,
    /// Takes a note for one node.
    pub post: UnboundedSender<(usize, String)>,
}

pub struct Sharing {
    setup: SharingSetup,
    home: Handle,
    commons: Arc<Commons>,
    door: Mutex<Option<Door>>,
    first_wait: OnceLock<Instant>,
}

impl Sharing {
    /// It opens no port and starts no thread until there is something to share.
    pub fn new(setup: SharingSetup) -> Self {
        let referee = Referee::new(setup.expects_latecomers, setup.fail.clone());
        let commons = Arc::new(Commons {
            exchange: Exchange::new(setup.leader, referee, setup.post.clone()).into(),
            stock: Arc::default(),
            connect: Box::new(|address, card| Box::new(Connections::new(address, card))),
            out_of_reach: Mutex::default(),
        });
        let (door, first_wait) = Default::default();
        Self { setup, home: Handle::current(), commons, door, first_wait }
    }

    pub fn admitted(&self, route: Route) {
        self.commons.exchange.lock().admitted(route);
    }

    pub fn hear(&self, event: &PeerEvent) {
        self.commons.exchange.lock().hear(event);
    }

    /// For when all members of an attempt have their data: keeps only what a latecomer may need.
    pub fn attempt_begins(&self) {
        match self.setup.expects_latecomers {
            true => self.drop_shelves(|it| it.shelf.files.count() > MOST_FILES_KEPT),
            false => self.close(),
        }
    }

    pub fn close(&self) {
        self.drop_shelves(|_| true);
        self.door.lock().take();
    }

    fn drop_shelves(&self, goes: impl Fn(&Entry) -> bool) {
        let dropped = self.commons.stock.remove(goes);
        if !dropped.is_empty() {
            // Without a thread they are dropped here.
            let _ = std::thread::Builder::new().spawn(move || drop(dropped));
        }
    }

    fn open_door(&self) -> bool {
        let (mut door, setup) = (self.door.lock(), &self.setup);
        if door.is_none() {
            let opened = Door::open(setup.only_at, &self.home, self.commons.stock.clone());
            *door = opened.inspect_err(|why| info!("downloads are not shared: {why}")).ok();
            door.iter()
                .for_each(|door| debug!("this node passes downloads on at {}", door.address));
            self.commons.exchange.lock().card = door.as_ref().map(|door| Card {
                node: setup.me,
                name: setup.name.clone(),
                address: setup.address.map_or(door.address, |at| (at, door.address.port()).into()),
                tls_key: door.tls_key.clone(),
                password: door.password.clone(),
            });
        }
        door.is_some()
    }

    fn shelve(&self, files: Box<dyn Files>, state: State, spool: Spool) -> Option<Arc<Shelf>> {
        let is_worth_it = self.setup.is_on && files.bytes() >= LEAST_BYTES;
        let shelf = is_worth_it.then(|| Shelf::new(files, PIECE, state, spool))?;
        if shelf.is_none() {
            info!("a source is too large to share, so this node fetches it alone");
        }
        shelf.filter(|_| self.open_door()).map(Arc::new)
    }

    pub fn is_on(&self) -> bool {
        self.setup.is_on
    }

    pub fn expects_latecomers(&self) -> bool {
        self.setup.expects_latecomers
    }

    /// Lets other nodes have files that this one did not download. They check them as wholes.
    pub fn offer(&self, source: Id, files: Box<dyn Files>) {
        if let Some(shelf) = self.shelve(files, State::Unsummed, Spool::new(None, 0)) {
            let line = source.0 as LineId;
            self.commons.stock.add(Entry { line, shelf, fetch: None });
            self.commons.exchange.lock().hold(line);
        }
    }

    /// From now on `tap` reads these files together with the other nodes that want `source`.
    /// `folder` is on the disk that they go to.
    pub fn join(
        &self,
        session: &Session,
        source: Id,
        tap: &Tap,
        files: Box<dyn Files>,
        folder: &Path,
    ) -> Fallible<Option<Shared>> {
        let spool = Spool::new(Some(folder.into()), most_spooled(session));
        let Some(shelf) = self.shelve(files, State::Missing, spool) else { return Ok(None) };
        match session.block_on(may_read(session, tap, &shelf)) {
            // The download itself then says what is wrong.
            Err(why) if why.is_refusal() || matches!(why, Fault::Changed) => {
                debug!("a download is not shared: {why}");
                return Ok(None);
            }
            result => result?,
        }
        let Commons { stock, exchange, .. } = &*self.commons;
        let fetch = Fetch::new(shelf, stock.memory.clone(), tap.store.clone(), &session.limits);
        let deadline = match exchange.lock().route {
            Some(_) => Instant::now() + ANSWER_PATIENCE,
            None => *self.first_wait.get_or_init(Instant::now) + LEADER_PATIENCE,
        };
        let line = source.0 as LineId;
        let begin = Shared::begin(self.commons.clone(), line, tap.clone(), fetch.into(), deadline);
        let shared = session.block_on(begin.map(Ok))?;
        stock.keep_tidy();
        Ok(Some(shared))
    }
}

#[async_trait]
impl Agreement for Sharing {
    /// The job's deadline for joining ends the wait for a leader that does not come.
    async fn settle(&self, name: &str, revision: String) -> String {
        let mut agreed = self.commons.exchange.lock().propose(name, revision.clone());
        if !self.setup.needs_other_nodes
            && timeout(REDIAL_PATIENCE, agreed.wait_for(Option::is_some)).await.is_err()
        {
            self.commons.exchange.lock().decide_alone();
        }
        let agreed = agreed.wait_for(Option::is_some).await;
        agreed.ok().and_then(|it| it.clone()).unwrap_or(revision)
    }
}

/// A node takes from others only what its own credentials would get it.
async fn may_read(session: &Session, tap: &Tap, shelf: &Shelf) -> Fallible<()> {
    // A gated model lets anyone read its licence, but not its weights.
    let objects = (0..shelf.files.count()).map(|index| shelf.files.object(index));
    let Some(object) = objects.max_by_key(|object| object.size) else { return Ok(()) };
    let read = || async {
        let mut body = tap.store.read(object, 0..1).await?;
        // Without ranges the rest is all of the object.
        while body.try_next().await?.is_some() && !tap.store.is_streamed(object) {}
        Ok(())
    };
    let attempt =
        || async { within(tap.store.silence(session.limits.idle_timeout), read()).await? };
    retry(&shown(&object.name), &session.limits, &session.progress, attempt).await
}

/// As much as the page cache holds before it is written out. Writing an archive to the disk beside
/// its files would halve the speed.
fn most_spooled(session: &Session) -> u64 {
    let machine = nix::sys::sysinfo::sysinfo().map_or(0, |machine| machine.ram_total());
    session.facts.memory_limit().map_or(machine, |limit| limit.min(machine)) / 16
}
