//! One checkpoint folder, as its keeper has it: what is there, what is whole, and what is held.
//! Everything here blocks.

use std::collections::HashSet;
use std::fs::{self, File};
use std::time::{Duration, Instant, SystemTime};

use nix::unistd::{getegid, geteuid};

use super::bookkeeping::Bookkeeping;
use super::holds::{Holds, SMALL, Whole};
use super::ledger::{Known, Ledger};
use super::probe;
use super::watch::{Seen, Watch};
use crate::data::checkpoint::messages::Record;
use crate::data::checkpoint::naming::{POINTING_LINK, Rules, last_name};
use crate::data::checkpoint::saves::save_of;
use crate::data::checkpoint::settings::Checkpoint;
use crate::data::checkpoint::sight::{Change, Check, Sight};
use crate::data::fault::Fallible;
use crate::data::folders::moment;
use crate::data::generation::{Entry, FileId, Kind};
use crate::data::names::{Name, path_of};

/// Of one verdict.
const MOST_COPIED: usize = 64;
/// Long enough for a further verdict, also on a busy node.
const VANISHED_KEPT: Duration = Duration::from_secs(120);

pub struct Folder {
    pub book: Bookkeeping,
    pub watch: Watch,
    pub ledger: Ledger,
    pub holds: Holds,
    /// This node's, in rank order.
    pub place: u32,
    /// When the oldest change that has had no verdict was noticed.
    pub unjudged_since: Option<Instant>,
    _lock: File,
}

impl Folder {
    /// `url` is the identity of the job's own.
    pub fn open(
        book: Bookkeeping,
        lock: File,
        settings: &Checkpoint,
        url: Option<&str>,
    ) -> Fallible<Self> {
        let mut ledger = Ledger::read(&book)?;
        if ledger.url.as_deref() != url {
            ledger.files.values_mut().for_each(|known| known.is_stored = false);
            ledger.url = url.map(String::from);
        }
        let watch = Watch::new(book.root.clone(), Rules::of(settings, &book.root)?, book.is_local);
        let holds = Holds::default();
        Ok(Self { book, watch, ledger, holds, place: 0, unjudged_since: None, _lock: lock })
    }

    /// Returns whether anything but a log has changed.
    pub fn catch_up(&mut self) -> bool {
        let before = self.watch.stirred;
        self.watch.catch_up();
        let is_stirred = self.watch.stirred != before;
        self.unjudged_since = self.unjudged_since.or(is_stirred.then_some(self.watch.stirred));
        is_stirred
    }

    /// What the ledger says of a file that has not changed since.
    pub fn unchanged(&self, name: &str) -> Option<&Known> {
        self.ledger
            .files
            .get(name)
            .filter(|known| self.watch.seen.get(name).is_some_and(|seen| is_as(known, seen)))
    }

    pub fn is_unjudged(&self, name: &str) -> bool {
        self.watch.seen.get(name).is_some_and(|seen| !seen.is_log) && self.unchanged(name).is_none()
    }

    pub(super) fn changed(&self) -> Vec<Name> {
        let is_changed = |(name, seen): &(&Name, &Seen)| {
            self.ledger.files.get(*name).is_none_or(|known| !is_as(known, seen))
        };
        self.watch.seen.iter().filter(is_changed).map(|(name, _)| name.clone()).collect()
    }

    pub fn sight(&mut self) -> Sight {
        self.catch_up();
        let mut changed = self.changed();
        if self.watch.pause().is_none() {
            changed.iter().for_each(|name| self.watch.look_again(name));
            changed.retain(|name| self.watch.seen.contains_key(name));
        }
        changed.iter().for_each(|name| self.probe(name));
        let (now, me) = (moment(SystemTime::now()), (geteuid().as_raw(), getegid().as_raw()));
        let change = |name: Name| {
            let seen = self.watch.seen.get(&name)?;
            let (check, points_to) = seen.probed.clone().unwrap_or_default();
            let entry = Entry {
                name,
                node: self.place,
                kind: seen.kind.clone(),
                size: seen.size,
                time: seen.time,
                mode: seen.mode,
                owner: Some(seen.owner).filter(|owner| owner.0 != me.0),
                is_log: seen.is_log,
                points_to,
                ..Entry::default()
            };
            let age = Duration::from_nanos(now.saturating_sub(seen.time).max(0) as u64);
            Some(Change { entry, check, is_open: false, still: seen.noticed.elapsed(), age })
        };
        let changes = Vec::from_iter(changed.into_iter().filter_map(change));
        let gone = self.ledger.files.keys().filter(|name| !self.watch.seen.contains_key(*name));
        let sight = Sight {
            deleted: gone.map(|name| (self.place, name.clone())).collect(),
            vanished: self.watch.vanished.keys().cloned().collect(),
            still: self.watch.stirred.elapsed(),
            is_of_all: true,
            changes,
        };
        self.unjudged_since.take_if(|_| !sight.changes.iter().any(Change::is_data));
        sight
    }

    fn probe(&mut self, name: &str) {
        let path = self.book.root.join(path_of(name));
        let Some(seen) = self.watch.seen.get_mut(name).filter(|seen| !seen.is_log) else { return };
        seen.probed.get_or_insert_with(|| match &seen.kind {
            Kind::File => {
                (probe::check(&path, name, seen.size), probe::pointer_text(&path, name, seen.size))
            }
            Kind::Link(target) => (
                Check::Unknown,
                POINTING_LINK
                    .matches(last_name(name))
                    .then(|| last_name(target.trim_end_matches('/')).into()),
            ),
            Kind::Folder => Default::default(),
        });
    }

    fn as_seen(&self, name: &str) -> Option<Whole> {
        let seen = self.watch.seen.get(name).filter(|seen| seen.kind == Kind::File)?;
        let path = self.book.root.join(path_of(name));
        Some(Whole { path, size: seen.size, time: seen.time, held: None, is_copy: false })
    }

    /// The largest come first, since they are the ones that wait longest.
    pub fn hold(&mut self, names: &[&Name]) {
        self.holds.proposed.clear();
        let mut files =
            Vec::from_iter(names.iter().filter_map(|name| Some((*name, self.as_seen(name)?))));
        files.sort_by_key(|(_, file)| std::cmp::Reverse(file.size));
        let is_fragile = |(name, file): &(&Name, Whole)| {
            file.size <= SMALL && save_of(name, &Kind::File, 0).is_none()
        };
        let (fragile, others): (Vec<_>, Vec<_>) = files.into_iter().partition(is_fragile);
        let copies = fragile.len().min(MOST_COPIED);
        for (count, (name, file)) in fragile.into_iter().rev().chain(others).enumerate() {
            let copy = (count < copies).then(|| file.clone().copy(&self.book).ok()).flatten();
            // One that cannot be held is opened when its turn comes, or found to be lost.
            let held =
                copy.or_else(|| self.holds.has_room().then(|| file.hold(&self.book).ok())?);
            self.holds.proposed.extend(held.map(|held| (name.clone(), held)));
        }
    }

    /// This node's copy of that version, unless it is gone.
    pub fn source(&self, entry: &Entry) -> Option<Whole> {
        let held = self.holds.by_id.get(&entry.id).filter(|held| held.open(&self.book).is_ok());
        held.cloned().or_else(|| self.in_place(entry))
    }

    fn in_place(&self, entry: &Entry) -> Option<Whole> {
        let is_it = |known: &Known| known.id == Some(entry.id);
        let is_there = match entry.is_log {
            true => {
                entry.node == self.place || self.ledger.files.get(&entry.name).is_some_and(is_it)
            }
            false => self.is_unchanged_version(entry),
        };
        self.as_seen(&entry.name).filter(|_| is_there)
    }

    /// Its own file counts by size and date too, as a kill may have kept its verdict out of the ledger.
    pub fn is_unchanged_version(&self, entry: &Entry) -> bool {
        let is_as_written =
            |seen: &Seen| (seen.size, seen.time) == (entry.size, entry.time) && !seen.is_disguised;
        self.unchanged(&entry.name).is_some_and(|known| known.id == Some(entry.id))
            || (entry.node == self.place
                && self.watch.seen.get(&entry.name).is_some_and(is_as_written))
    }

    /// Holds those of `files` that are here. With `copy`, it copies the ones that the next save
    /// may overwrite, as long as that leaves room for the next save.
    pub fn offer(&mut self, files: &[Entry], copy: bool) -> Vec<(FileId, bool)> {
        self.catch_up();
        let sources = Vec::from_iter(files.iter().filter_map(|it| Some((it, self.source(it)?))));
        let is_fragile = |entry: &Entry| {
            save_of(&entry.name, &entry.kind, 0)
                .is_none_or(|(id, _)| !id.is_certain || id.step < 10)
        };
        let bytes: u64 = sources.iter().map(|(_, source)| source.size).sum();
        let copy = copy && bytes.saturating_mul(2) <= self.book.free_bytes();
        for (entry, source) in sources.iter().filter(|(entry, _)| !entry.is_log) {
            if !self.holds.has_room() && !self.holds.by_id.contains_key(&entry.id) {
                continue;
            }
            let copied = (copy && is_fragile(entry)).then(|| source.clone().copy(&self.book).ok());
            let held = copied.flatten().or_else(|| source.clone().hold(&self.book).ok());
            self.holds.by_id.extend(held.map(|held| (entry.id, held)));
        }
        sources.iter().map(|(entry, _)| (entry.id, self.in_place(entry).is_some())).collect()
    }

    /// Notes a verdict, and removes what the script has removed on another node.
    pub fn record(&mut self, record: &Record) -> Fallible<()> {
        self.catch_up();
        let own = record.accepted.iter().filter(|entry| entry.node == self.place);
        let own: HashSet<_> = own.map(|entry| &entry.name).collect();
        for entry in &record.accepted {
            if entry.node != self.place {
                // Another node's version has taken the place of one that was deleted here.
                if !self.watch.seen.contains_key(&entry.name)
                    && entry.kind != Kind::Folder
                    && !own.contains(&entry.name)
                {
                    self.ledger.files.remove(&entry.name);
                }
                continue;
            }
            let held = self.holds.proposed.remove(&entry.name);
            let held = held.filter(|held| (held.size, held.time) == (entry.size, entry.time));
            self.holds.by_id.extend(held.map(|held| (entry.id, held)));
            let Entry { id, size, time, .. } = *entry;
            let known =
                Known { id: Some(id), kind: entry.kind.clone(), size, time, ..Known::default() };
            self.ledger.files.insert(entry.name.clone(), known);
            self.watch.seen.get_mut(&entry.name).into_iter().for_each(|it| it.is_disguised = false);
        }
        self.holds.proposed.clear();
        let is_ours =
            |name: &&Name| match (self.ledger.files.get(*name), self.watch.seen.get(*name)) {
                (Some(known), Some(seen)) => {
                    !known.is_foreign && (is_as(known, seen) || seen.kind == Kind::Folder)
                }
                (None, Some(seen)) => seen.kind == Kind::Folder,
                (_, None) => false,
            };
        let discarded = record.discarded.iter().filter(|it| !self.ledger.files.contains_key(*it));
        let mut doomed =
            Vec::from_iter(record.removed.iter().filter(is_ours).chain(discarded).cloned());
        // What lies in a folder goes before the folder.
        doomed.sort_by(|a, b| b.cmp(a));
        for path in doomed.iter().map(|name| self.book.root.join(path_of(name))) {
            // A folder stays if it holds anything new.
            let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir(&path));
        }
        for name in &record.removed {
            match self.ledger.files.get_mut(name) {
                Some(known) if known.is_foreign && self.watch.seen.contains_key(name) => {
                    known.id = None
                }
                _ => drop(self.ledger.files.remove(name)),
            }
        }
        self.ledger.files.retain(|name, it| it.id.is_some() || self.watch.seen.contains_key(name));
        if !doomed.is_empty() {
            let stirred = self.watch.stirred;
            doomed.iter().for_each(|name| self.watch.look_again(name));
            self.watch.stirred = stirred;
        }
        self.watch.vanished.retain(|_, since| since.elapsed() < VANISHED_KEPT);
        let is_data = |name: &Name| {
            self.watch.seen.get(name).filter(|it| !it.is_log && it.kind != Kind::Folder)
        };
        self.unjudged_since =
            self.changed().iter().filter_map(is_data).map(|seen| seen.noticed).min();
        self.ledger.sequence = record.sequence;
        self.ledger.write(&self.book)
    }

    /// The ledger is written with the next verdict. Until then these only look less safe.
    pub fn note_stored(&mut self, stored: &[FileId]) {
        let stored: HashSet<_> = stored.iter().collect();
        for known in self.ledger.files.values_mut() {
            known.is_stored |= known.id.is_some_and(|id| stored.contains(&id));
        }
    }
}

fn is_as(known: &Known, seen: &Seen) -> bool {
    (&known.kind, known.size, known.time) == (&seen.kind, seen.size, seen.time)
        && !seen.is_disguised
}
