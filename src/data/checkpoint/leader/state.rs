//! What the leader knows: who takes part, what is whole, and what is stored.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::{Notify, watch};

use super::nodes::Nodes;
use crate::base::outcome::Failure;
use crate::data::checkpoint::host::Setup;
use crate::data::checkpoint::messages::{Ask, Attempt, JobMark, Leftovers, Memory, Notice, Reply};
use crate::data::checkpoint::naming::Rules;
use crate::data::checkpoint::newest::newest;
use crate::data::checkpoint::post::Outbox;
use crate::data::checkpoint::saves::Catalog;
use crate::data::checkpoint::standing::{SafeSave, Standing};
use crate::data::folders::{Moment, moment};
use crate::data::generation::{Entry, FileId, JobSize, Kind, Snapshot, Stored};
use crate::data::names::path_of;
use crate::data::vault::Vault;

/// The nodes of one attempt.
#[derive(Default)]
pub struct Company {
    pub attempt: Attempt,
    /// Tells this attempt from all others, of any job.
    pub token: String,
    /// For each of the attempt's nodes, the place of the one that keeps its folder.
    pub keeper_of: Vec<u32>,
    pub keepers: Vec<usize>,
    pub size: JobSize,
}

impl Company {
    pub fn place_of(&self, node: usize) -> u32 {
        self.attempt.nodes.iter().position(|&it| it == node).unwrap_or(0) as u32
    }

    /// Every node prints the same failure, so its text has to name the one that it is about.
    pub fn on(&self, node: usize, failure: Failure) -> Failure {
        let label = self.attempt.labels.get(self.place_of(node) as usize);
        match label.filter(|_| self.attempt.nodes.len() > 1) {
            Some(label) => {
                Failure { summary: format!("on {label}: {}", failure.summary), ..failure }.on(label)
            }
            None => failure,
        }
    }
}

/// The generation that the job would go on from if it lost every disk.
#[derive(Default)]
pub struct Committed {
    pub number: Option<u64>,
    pub catalog: Catalog,
    /// The place of each file among its entries.
    files: HashMap<FileId, usize>,
    /// It is what `--resume` chose, and not the store's latest.
    pub is_rewound: bool,
}

impl Committed {
    pub fn new(number: Option<u64>, snapshot: Snapshot, is_rewound: bool) -> Self {
        let files = snapshot.entries.iter().enumerate().filter(|(_, entry)| entry.stored.is_some());
        let files = files.map(|(at, entry)| (entry.id, at)).collect();
        Self { number, catalog: Catalog::new(snapshot), files, is_rewound }
    }

    pub fn lacks(&self, entry: &Entry) -> bool {
        entry.kind == Kind::File && !self.files.contains_key(&entry.id)
    }

    /// Where that file is, and its size.
    pub fn find(&self, id: FileId) -> Option<(Stored, u64)> {
        let entry = &self.catalog.snapshot.entries[*self.files.get(&id)?];
        Some((entry.stored.clone()?, entry.size))
    }

    /// Then one copy in memory can serve for both.
    pub fn is_same_as(&self, snapshot: &Snapshot) -> bool {
        let (own, id) = (&self.catalog.snapshot, |entry: &Entry| entry.id);
        own.header() == snapshot.header()
            && own.entries.iter().map(id).eq(snapshot.entries.iter().map(id))
    }

    /// Says of each file where it is stored, if it is.
    pub fn locate(&self, snapshot: &Snapshot) -> Arc<Snapshot> {
        if self.is_same_as(snapshot) {
            return self.catalog.snapshot.clone();
        }
        let located = |entry: &Entry| match self.find(entry.id) {
            Some((stored, size)) => Entry { stored: Some(stored), size, ..entry.clone() },
            None => Entry { stored: None, ..entry.clone() },
        };
        Snapshot { entries: snapshot.entries.iter().map(located).collect(), ..snapshot.header() }
            .into()
    }
}

/// The files that a node can upload, each with whether it is still in the node's folder too.
pub type Held = HashMap<FileId, bool>;

/// How the uploads are going.
#[derive(Clone, Default)]
pub struct Uploads {
    /// The last revision of the whole snapshot with which nothing more can be done.
    pub settled: u64,
    /// Why that one is not in the store, if it is not.
    pub stuck: Option<String>,
    /// Since when the store has been failing, and how it did last.
    pub failing: Option<(Instant, Failure)>,
    /// Nothing may be committed any more.
    pub fatal: Option<Failure>,
}

pub struct Leader {
    pub setup: Arc<Setup>,
    pub rules: Rules,
    pub vault: Option<Vault>,
    pub nodes: Nodes,
    /// `None` until the store has been read.
    pub job: RefCell<Option<JobMark>>,
    pub company: RefCell<Rc<Company>>,
    /// Its entries say nothing of the store: `committed` does.
    pub whole: RefCell<Rc<Catalog>>,
    pub revision: Cell<u64>,
    pub revised: Notify,
    pub committed: RefCell<Rc<Committed>>,
    /// The number and the run of the store's latest generation.
    pub latest: RefCell<Option<(u64, String)>>,
    /// Until a restore has dealt with them.
    pub leftovers: RefCell<Leftovers>,
    pub in_flight: RefCell<Vec<FileId>>,
    pub uploads: watch::Sender<Uploads>,
    standing: RefCell<Standing>,
}

pub fn now() -> Moment {
    moment(SystemTime::now())
}

pub fn rounded(time: Duration) -> String {
    humantime::format_duration(Duration::from_secs(time.as_secs())).to_string()
}

impl Leader {
    pub fn new(setup: Arc<Setup>, vault: Option<Vault>, outbox: Outbox) -> Self {
        let (job, company, whole, revision, revised, committed) = Default::default();
        let (latest, leftovers, in_flight, uploads, standing) = Default::default();
        let (rules, nodes) = (setup.rules(), Nodes::new(outbox));
        Self {
            setup,
            rules,
            vault,
            nodes,
            job,
            company,
            whole,
            revision,
            revised,
            committed,
            latest,
            leftovers,
            in_flight,
            uploads,
            standing,
        }
    }

    pub fn company(&self) -> Rc<Company> {
        self.company.borrow().clone()
    }

    pub fn whole(&self) -> Rc<Catalog> {
        self.whole.borrow().clone()
    }

    pub fn committed(&self) -> Rc<Committed> {
        self.committed.borrow().clone()
    }

    pub fn set_whole(&self, whole: Rc<Catalog>) {
        self.whole.replace(whole);
        self.revision.update(|revision| revision + 1);
        self.revised.notify_one();
    }

    /// Stores a verdict on this node's disk.
    pub async fn remember(
        &self,
        snapshot: Arc<Snapshot>,
        company: &Company,
    ) -> Result<(), Failure> {
        let committed = self.committed();
        let memory = Memory {
            url: self.vault.as_ref().map(|vault| vault.identity.clone()),
            job: self.job.borrow().as_ref().map(|job| job.id).unwrap_or_default(),
            run: self.run(),
            attempt: company.token.clone(),
            size: company.size,
            parent: self.latest.borrow().clone(),
            is_rewound: committed.is_rewound
                && snapshot.sequence == committed.catalog.snapshot.sequence,
            at: now(),
            snapshot,
        };
        let answer = self.nodes.ask(&[self.setup.me], Ask::Remember(memory)).await.pop().flatten();
        answer.map_or(Ok(()), |answer| answer.map(drop))
    }

    pub fn run(&self) -> String {
        self.vault.as_ref().map(|vault| vault.run.clone()).unwrap_or_default()
    }

    /// For each keeper that answers, which of the files it has.
    pub async fn holders(
        &self,
        company: &Company,
        files: Vec<Entry>,
        copy: bool,
    ) -> Vec<(usize, Held)> {
        let answers = match files.is_empty() {
            true => Vec::new(),
            false => self.nodes.ask(&company.keepers, Ask::Has { files, copy }).await,
        };
        let held = |(&node, answer)| match answer {
            Some(Ok(Reply::Has(ids))) => Some((node, Held::from_iter(ids))),
            _ => None,
        };
        company.keepers.iter().zip(answers).filter_map(held).collect()
    }

    /// Lets the nodes close the files that no upload needs any more.
    pub fn release(&self, stored: Vec<FileId>) {
        let (whole, committed) = (self.whole(), self.committed());
        let lacking =
            whole.snapshot.entries.iter().filter(|it| self.vault.is_some() && committed.lacks(it));
        let needed = lacking.map(|entry| entry.id).chain(self.in_flight.borrow().clone()).collect();
        self.nodes.tell(&self.company().keepers, Notice::Release { stored, needed });
    }

    pub fn announce(&self, change: impl FnOnce(&mut Standing)) {
        let before = self.standing.borrow().clone();
        change(&mut self.standing.borrow_mut());
        if *self.standing.borrow() != before {
            self.announce_again();
        }
    }

    pub fn announce_again(&self) {
        self.nodes
            .tell(&self.company().attempt.nodes, Notice::Standing(self.standing.borrow().clone()));
    }

    pub fn announce_safe(
        &self,
        generation: Option<u64>,
        catalog: &Catalog,
        sent_bytes: Option<u64>,
    ) {
        let Snapshot { taken, entries, .. } = &*catalog.snapshot;
        let name = newest(catalog).map(|save| path_of(&save.name).to_string_lossy().into_owned());
        let safe = SafeSave {
            generation,
            name: name.map(|name| if name.is_empty() { ".".into() } else { name }),
            saved: *taken,
            committed: sent_bytes.map(|_| now()),
            bytes: entries.iter().map(|entry| entry.size).sum(),
            sent_bytes: sent_bytes.unwrap_or(0),
        };
        self.announce(|standing| *standing = Standing { safe: Some(safe), trouble: None });
    }

    /// Such as "the last safe generation, 3, is 5m old".
    pub fn last_safe(&self) -> String {
        let Some(safe) = self.standing.borrow().safe.clone() else {
            return "nothing is safe yet".into();
        };
        let age = rounded(Duration::from_nanos(now().saturating_sub(safe.saved).max(0) as u64));
        match safe.generation {
            Some(number) => format!("the last safe generation, {number}, is {age} old"),
            None => format!("the last whole save is {age} old"),
        }
    }

    pub fn has_safe_save(&self) -> bool {
        self.standing.borrow().safe.is_some()
    }
}

/// Such as "`checkpoint-30`", for a log.
pub fn title(catalog: &Catalog) -> String {
    match newest(catalog) {
        Some(save) if save.name.is_empty() => "the files at the top".into(),
        Some(save) => crate::data::fault::shown(&path_of(&save.name)),
        None => "no save".into(),
    }
}

/// Paces reports about a wait: soon at first, and then at a rate that does not flood a log.
#[derive(Default)]
pub struct Reminder {
    said_at: Option<Duration>,
}

impl Reminder {
    pub fn is_due(&mut self, waited: Duration, first: Duration) -> bool {
        let next =
            |said: Duration| said + said.clamp(Duration::from_secs(15), Duration::from_secs(600));
        let is_due = waited >= self.said_at.map_or(first, next);
        self.said_at = if is_due { Some(waited) } else { self.said_at };
        is_due
    }
}
