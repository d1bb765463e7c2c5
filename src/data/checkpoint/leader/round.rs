//! One try at making the whole snapshot a generation.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use tokio::time::sleep;
use tracing::{info, warn};

use super::parcels::{Arrived, Mishap, assign};
use super::state::{Committed, Leader, title};
use crate::base::outcome::Failure;
use crate::base::plural::counted;
use crate::data::checkpoint::newest::newest;
use crate::data::checkpoint::salvage::salvage;
use crate::data::checkpoint::saves::Catalog;
use crate::data::checkpoint::settings::Keep;
use crate::data::fault::shown;
use crate::data::generation::{Entry, FileId, Generation, Kind, Snapshot};
use crate::data::names::path_of;
use crate::data::vault::{Begun, Upcoming, Vault};

/// A store that fails for this long is reported, and tried again with whatever is newest then.
const PATIENCE: Option<Duration> = Some(Duration::from_secs(3));

/// Older saves that would keep the newest waiting for longer follow in a generation of their own.
const LONGEST_BACKLOG: Duration = Duration::from_secs(5);

/// In bytes a second, until one has been measured.
const USUAL_RATE: f64 = 100e6;

/// Before files that were not to be had are asked for again.
const PAUSE: Duration = Duration::from_millis(250);

pub enum Round {
    /// It has moved on, and there may be more to do.
    Again,
    /// Nothing more can be done with this snapshot. If it is not in the store, this says why.
    Settled(Option<String>),
    Rival(u64),
}

pub struct Uploader<'l> {
    leader: &'l Leader,
    vault: &'l Vault,
    /// Objects that no manifest names yet.
    arrived: Arrived,
    rate: f64,
    /// A file has been overwritten during its upload.
    copies_first: bool,
    has_warned_of_pruning: bool,
}

impl<'l> Uploader<'l> {
    pub fn new(leader: &'l Leader, vault: &'l Vault) -> Self {
        let (arrived, copies_first, has_warned_of_pruning) = Default::default();
        Self { leader, vault, arrived, rate: USUAL_RATE, copies_first, has_warned_of_pruning }
    }

    pub async fn round(&mut self) -> Result<Round, Failure> {
        let (leader, began) = (self.leader, Instant::now());
        let (company, whole, committed) = (leader.company(), leader.whole(), leader.committed());
        let stored = &committed.catalog.snapshot;
        let is_lacking =
            |entry: &&Entry| committed.lacks(entry) && !self.arrived.contains_key(&entry.id);
        let is_older_save_lacking =
            whole.snapshot.entries.iter().any(|it| committed.lacks(it) && !it.is_log);
        let has_files = whole.snapshot.entries.iter().any(|entry| entry.kind != Kind::Folder);
        if !has_files || (whole.snapshot.sequence <= stored.sequence && !is_older_save_lacking) {
            return Ok(Round::Settled(None));
        }
        let lacking = Vec::from_iter(whole.snapshot.entries.iter().filter(is_lacking));
        let unstored = whole.snapshot.entries.iter().filter(|entry| committed.lacks(entry));
        leader.in_flight.replace(unstored.map(|entry| entry.id).collect());
        let holders = leader
            .holders(&company, lacking.iter().copied().cloned().collect(), self.copies_first)
            .await;
        let is_lost = |entry: &&&Entry| !holders.iter().any(|(_, has)| has.contains_key(&entry.id));
        let lost = Vec::from_iter(lacking.iter().filter(is_lost).filter(|entry| !entry.is_log));
        let stuck = lost.first().map(|entry| {
            let how = if holders.len() < company.keepers.len() {
                "is on a node that was lost"
            } else {
                "was overwritten or removed"
            };
            format!("{} {how} before it could be uploaded", shown(&path_of(&entry.name)))
        });
        let target = match stuck {
            None => whole.clone(),
            Some(_) => Rc::new(Catalog::new(salvage(
                &whole,
                &committed.catalog,
                &lost.iter().map(|it| it.id).collect(),
            ))),
        };
        let is_new = |entry: &Entry| !entry.is_log && committed.lacks(entry);
        if stuck.is_some() && !target.snapshot.entries.iter().any(is_new) {
            return Ok(Round::Settled(stuck));
        }
        let postponed = self.backlog(&target, &committed);
        let entries =
            Vec::from_iter(target.snapshot.entries.iter().filter(|it| !postponed.contains(&it.id)));
        let mut parcels =
            assign(&company, &Vec::from_iter(entries.iter().copied().filter(is_lacking)), &holders);
        let twins = leader.take_out_twins(&company, &mut parcels).await;

        drop(holders);

        let known: HashSet<_> = stored.entries.iter().map(|entry| &entry.name).collect();
        let (mut last, of_outputs) = (None, leader.setup.keys_of_outputs(&self.vault.identity));
        let upcoming = Vec::from_iter(parcels.iter().map(|parcel| {
            let Entry { name, size, points_to, is_log, .. } = &parcel.entry;
            // At its own path, a version that is overwritten would pass for the latest.
            let is_plain = !known.contains(name)
                && last.replace(name) != Some(name)
                && points_to.is_none()
                && !of_outputs.iter().any(|start| name.starts_with(start));
            Upcoming { name: name.clone(), size: *size, is_plain, is_log: *is_log }
        }));
        let wanted: HashSet<_> = whole.snapshot.entries.iter().map(|entry| entry.id).collect();
        self.arrived.retain(|id, _| wanted.contains(id));
        let in_use =
            Vec::from_iter(self.arrived.values().map(|(stored, size)| (stored.key.clone(), *size)));
        let begin = self.vault.with_history(PATIENCE, async move |objects, history| {
            history.begin(objects, &upcoming, in_use).await
        });
        match begin.await? {
            Begun::Keys(keys) => {
                parcels.iter_mut().zip(keys).for_each(|(parcel, keys)| parcel.keys = keys)
            }
            Begun::Rival(number) => return Ok(Round::Rival(number)),
            Begun::Emptied => {
                warn!(
                    "checkpoint: the generations at {} are gone, so all is uploaded again",
                    self.vault.name
                );
                (self.arrived, *leader.latest.borrow_mut()) = Default::default();
                leader.committed.take();
                leader.announce(|standing| standing.safe = None);
                return Ok(Round::Again);
            }
        }
        let (files, bytes) =
            (counted(parcels.len(), "file"), parcels.iter().map(|it| it.entry.size).sum::<u64>());
        let (sending, before) = (Instant::now(), self.arrived.len());
        let delivered = leader.deliver(&company, parcels, &mut self.arrived).await;
        for (twin, original) in twins {
            self.arrived.extend(self.arrived.get(&original).cloned().map(|stored| (twin, stored)));
        }
        match delivered {
            Ok(()) => {}
            Err(Mishap::Failed(failure)) => {
                if self.arrived.len() > before {
                    leader.uploads.send_modify(|uploads| uploads.failing = None);
                }
                return Err(failure);
            }
            Err(Mishap::Spoiled(name)) => {
                let plan = if self.copies_first {
                    ""
                } else {
                    "; from now on such files are copied first"
                };
                warn!(
                    "checkpoint: {} was overwritten during its upload, which is given up{plan}",
                    shown(&path_of(&name))
                );
                self.copies_first = true;
                sleep(PAUSE).await;
                return Ok(Round::Again);
            }
            Err(Mishap::NodeLost) => {
                sleep(PAUSE).await;
                return Ok(Round::Again);
            }
        }
        if sending.elapsed() > Duration::from_secs(1) {
            self.rate = bytes as f64 / sending.elapsed().as_secs_f64();
        }

        let snapshot = self.manifest(&target.snapshot, &entries, &committed);
        let is_supplement =
            snapshot.taken == stored.taken && committed.number.is_some() && !committed.is_rewound;
        let mut generation = Generation { is_supplement, snapshot, ..Generation::default() };
        let commit = self.vault.with_history(PATIENCE, async move |objects, history| {
            Ok(history.commit(objects, &mut generation).await?.map(|()| generation))
        });
        let Generation { number, run, snapshot, .. } = match commit.await? {
            Ok(generation) => generation,
            Err(number) => return Ok(Round::Rival(number)),
        };
        let committed = Rc::new(Committed::new(Some(number), snapshot, false));
        let (name, url, took) =
            (title(&committed.catalog), &self.vault.name, began.elapsed().as_secs_f64());
        info!(
            "checkpoint: generation {number} ({name}) is safe at {url}: sent {files}, {} in {took:.2}s",
            ByteSize(bytes)
        );
        leader.latest.replace(Some((number, run)));
        leader.committed.replace(committed.clone());
        leader.in_flight.take();
        if committed.is_same_as(&leader.whole().snapshot) {
            leader.whole.replace(committed.catalog.clone().into());
        }
        leader.release(std::mem::take(&mut self.arrived).into_keys().collect());
        leader.announce_safe(Some(number), &committed.catalog, Some(bytes));
        self.prune().await;
        Ok(if stuck.is_some() && postponed.is_empty() {
            Round::Settled(stuck)
        } else {
            Round::Again
        })
    }

    /// The entries of older saves that would keep a newer one from being safe for too long.
    fn backlog(&self, target: &Catalog, committed: &Committed) -> HashSet<FileId> {
        let Some(newest) =
            newest(target).filter(|it| it.files.iter().any(|file| committed.lacks(file)))
        else {
            return HashSet::new();
        };
        let pointers = Vec::from_iter(target.files(&None).filter(|file| file.points_to.is_some()));
        let own = target
            .saves
            .keys()
            .find(|save| target.files(save).any(|it| it.id == newest.files[0].id));
        let older = target.saves.keys().filter(|save| {
            let pair = save.as_ref().zip(own.and_then(Option::as_ref));
            pair.is_some_and(|(save, own)| save.is_certain && save.is_before(own))
                && !committed.catalog.saves.contains_key(save)
                && !pointers.iter().any(|pointer| target.is_named_by(save, pointer))
        });
        let entries = Vec::from_iter(older.flat_map(|save| target.entries(save)));
        let bytes: u64 = entries.iter().map(|entry| entry.size).sum();
        let is_long = bytes as f64 > self.rate * LONGEST_BACKLOG.as_secs_f64();
        entries.into_iter().filter(|_| is_long).map(|entry| entry.id).collect()
    }

    /// A log that could not be sent stays as it was stored before.
    fn manifest(&self, target: &Snapshot, entries: &[&Entry], committed: &Committed) -> Snapshot {
        let logs = committed.catalog.snapshot.entries.iter().filter(|entry| entry.is_log);
        let logs: HashMap<_, _> = logs.map(|entry| ((&entry.name, entry.node), entry)).collect();
        let located = |entry: &&Entry| match self
            .arrived
            .get(&entry.id)
            .cloned()
            .or_else(|| committed.find(entry.id))
        {
            Some((stored, size)) => Some(Entry { stored: Some(stored), size, ..(*entry).clone() }),
            None if entry.kind != Kind::File => Some((*entry).clone()),
            None => logs
                .get(&(&entry.name, entry.node))
                .filter(|old| old.kind == Kind::File)
                .map(|old| (*old).clone()),
        };
        Snapshot { entries: entries.iter().filter_map(located).collect(), ..target.header() }
    }

    /// What it leaves undone is done after the next commit.
    async fn prune(&mut self) {
        let keep = if let Keep::Newest(count) = self.leader.setup.settings.keep {
            Some(count)
        } else {
            None
        };
        let pruned = self.vault.with_history(PATIENCE, async move |objects, history| {
            history.prune(objects, keep).await
        });
        if let Err(why) = pruned.await
            && !std::mem::replace(&mut self.has_warned_of_pruning, true)
        {
            warn!(
                "checkpoint: cannot remove old generations from {}: {}",
                self.vault.name, why.message
            );
        }
    }
}
