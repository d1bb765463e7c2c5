//! Makes a folder hold a snapshot and nothing torn. A kill at any step loses nothing.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::PathBuf;

use bytesize::ByteSize;
use tracing::warn;

use super::aside::{self, Reason};
use super::fates::Fate;
use super::keeper::Folder;
use super::ledger::Known;
use super::scope;
use crate::data::checkpoint::messages::Restore;
use crate::data::checkpoint::newest::newest;
use crate::data::checkpoint::saves::Catalog;
use crate::data::checkpoint::settings::Scope;
use crate::data::fault::{Fallible, OnDisk};
use crate::data::folders::{self, Folders, Time, move_file};
use crate::data::generation::{Entry, FileId, Kind};
use crate::data::names::{Name, path_of};
use crate::data::vault::download::Wanted;
use crate::data::vault::together::Local;
use crate::os::host::boot_id;

const INCOMING: &str = "incoming";

/// What is left to do once the files have been fetched.
pub struct Plan {
    wanted: HashSet<FileId>,
    fates: BTreeMap<Name, Fate>,
    /// Without one, a torn save may be all that is left of the work.
    has_save: bool,
    /// The name of each is in `names`.
    pub fetch: Vec<Wanted>,
    pub names: Vec<(Name, bool)>,
    /// The stored files that this node has already.
    pub offered: Vec<Local>,
    /// With what was fetched ahead.
    pub lacking: (usize, u64),
}

impl Folder {
    /// Starts on a generation before the nodes have met. It changes nothing that the script sees.
    pub fn plan_ahead(&mut self, catalog: &Catalog, asked: Scope) -> Fallible<Vec<Wanted>> {
        let is_here = |entry: &Entry| {
            let is_known = self.unchanged(&entry.name).is_some_and(|it| it.id == Some(entry.id));
            let seen = self.watch.seen.get(&entry.name);
            is_known
                || seen.is_some_and(|it| {
                    entry.is_log || (it.size, it.time) == (entry.size, entry.time)
                })
        };
        let lacks = |entry: &Entry| !is_here(entry) && !self.incoming(entry).exists();
        let held = self.bytes_held(catalog.snapshot.for_node(self.place).filter(|it| lacks(it)));
        let free = self.book.free_bytes().saturating_add(held);
        let choice = scope::choose(catalog, self.place, asked, free, &lacks)?;
        let claim = self.book.make(INCOMING)?.join("claim");
        // On many shared volumes a lock holds for one mount only.
        if !self.book.is_local && fs::File::create_new(claim).is_err() {
            return Ok(Vec::new());
        }
        Ok(choice
            .entries
            .into_iter()
            .filter(|it| lacks(it))
            .filter_map(|it| self.wanted(it))
            .collect())
    }

    fn incoming(&self, entry: &Entry) -> PathBuf {
        self.book.path(&format!("{INCOMING}/{:016x}", entry.id))
    }

    fn wanted(&self, entry: &Entry) -> Option<Wanted> {
        Some(Wanted { stored: entry.stored.clone()?, size: entry.size, to: self.incoming(entry) })
    }

    /// The room that downloads of these take which were cut off, and will go on.
    fn bytes_held<'e>(&self, entries: impl Iterator<Item = &'e Entry>) -> u64 {
        entries.filter_map(|it| self.wanted(it)).map(|it| it.bytes_held()).sum()
    }

    /// What this process has `fetched_ahead` was checked as it arrived.
    pub fn plan(
        &mut self,
        order: &Restore,
        asked: Scope,
        fetched_ahead: &HashSet<PathBuf>,
    ) -> Fallible<Plan> {
        self.catch_up();
        let catalog = Catalog::new(order.snapshot.clone());
        let fates = self.fates(order, &catalog);
        let is_here =
            |entry: &Entry| matches!(fates.get(&entry.name), Some(Fate::Is(_) | Fate::Stays));
        let is_fetched = |entry: &Entry| {
            let path = self.incoming(entry);
            // Any other file may date from before a power cut.
            path.exists() && (fetched_ahead.contains(&path) || self.has_bytes_of(entry, &path))
        };
        let is_lacking = |entry: &Entry| entry.stored.is_some() && !is_here(entry);
        let fetched: HashSet<_> = order
            .snapshot
            .for_node(self.place)
            .filter(|it| is_lacking(it) && is_fetched(it))
            .map(|it| it.id)
            .collect();
        let lacks = |entry: &Entry| is_lacking(entry) && !fetched.contains(&entry.id);
        let all_lacking = || order.snapshot.for_node(self.place).filter(|it| lacks(it));
        self.clear_incoming(&fetched, &all_lacking().map(|it| it.id).collect());

        let spare = fates
            .iter()
            .filter(|(_, fate)| matches!(fate, Fate::Obsolete | Fate::Aside(Reason::Torn)));
        let spare: u64 =
            spare.filter_map(|(name, _)| self.watch.seen.get(name)).map(|it| it.size).sum();
        let free = self.book.free_bytes().saturating_add(self.bytes_held(all_lacking()));
        let most = free.saturating_add(spare + aside::torn_bytes(&self.book));
        let choice = scope::choose(&catalog, self.place, asked, most, &lacks)?;
        if choice.scope != asked {
            let part = match choice.scope {
                Scope::Own => "this node's and the leader's files of the newest save",
                _ => "the newest save",
            };
            let (all, free) = (ByteSize(choice.bytes_asked), ByteSize(most));
            warn!(
                "checkpoint: restoring only {part}, as {all} and the next save do not fit in the {free} that are free"
            );
        }
        let lacking = Vec::from_iter(choice.entries.iter().filter(|it| is_lacking(it)));
        let to_fetch = Vec::from_iter(lacking.iter().filter(|it| lacks(it)));
        self.clear_incoming(&fetched, &to_fetch.iter().map(|it| it.id).collect());
        let held = self.bytes_held(to_fetch.iter().map(|it| ***it));
        let local = |entry: &&Entry| {
            let (place, stored) =
                (self.book.root.join(path_of(&entry.name)), entry.stored.clone()?);
            let paths = [self.incoming(entry), place].into();
            (!entry.is_log && !lacks(entry)).then_some(Local { stored, size: entry.size, paths })
        };
        let mut plan = Plan {
            offered: choice.entries.iter().filter_map(local).collect(),
            fetch: to_fetch.iter().filter_map(|it| self.wanted(it)).collect(),
            names: to_fetch.iter().map(|it| (it.name.clone(), it.is_log)).collect(),
            lacking: (lacking.len(), lacking.iter().map(|it| it.size).sum()),
            wanted: choice.entries.iter().map(|entry| entry.id).collect(),
            fates,
            has_save: newest(&catalog).is_some(),
        };
        // Otherwise the old files stay until the new ones have turned out to be sound.
        if choice.bytes > free {
            self.clear(&mut plan)?;
            aside::make_room(&self.book, choice.bytes.saturating_sub(held));
        }
        self.book.make(INCOMING).map(|_| plan)
    }

    /// Keeps the files that are `whole`, and what has arrived of those that are `coming`.
    fn clear_incoming(&self, whole: &HashSet<FileId>, coming: &HashSet<FileId>) {
        let is_kept = |name: &str| {
            let (id, kept) = name.split_once('.').map_or((name, whole), |(id, _)| (id, coming));
            u64::from_str_radix(id, 16).is_ok_and(|id| kept.contains(&id))
        };
        let entries = fs::read_dir(self.book.path(INCOMING)).into_iter().flatten().flatten();
        // What cannot be removed only wastes room.
        entries
            .filter(|it| !it.file_name().to_str().is_some_and(is_kept))
            .for_each(|it| drop(fs::remove_file(it.path())));
    }

    /// Takes away all that the script must not see.
    fn clear(&mut self, plan: &mut Plan) -> Fallible<()> {
        let with = |fate: Fate| plan.fates.iter().filter(move |it| *it.1 == fate).map(|it| it.0);
        for reason in [Reason::Torn, Reason::Displaced] {
            let files =
                Vec::from_iter(with(Fate::Aside(reason)).filter(|name| !self.is_folder(name)));
            aside::set_aside(&self.book, &files, reason)?;
        }
        if plan.has_save {
            aside::trim(&self.book);
        }
        let goes = |fate: &Fate| matches!(fate, Fate::Obsolete | Fate::Aside(_));
        for (name, fate) in plan.fates.iter().rev().filter(|(_, fate)| goes(fate)) {
            let path = self.book.root.join(path_of(name));
            if self.is_folder(name) {
                remove_folder(&path);
            } else if *fate == Fate::Obsolete && path.symlink_metadata().is_ok() {
                fs::remove_file(&path).writing(&path)?;
            }
        }
        plan.fates.retain(|_, fate| !goes(fate));
        Ok(())
    }

    /// Puts the fetched files in place, and opens the ledger for the attempt.
    pub fn apply(&mut self, mut plan: Plan, order: &Restore) -> Fallible<()> {
        self.clear(&mut plan)?;
        let (root, incoming) = (self.book.root.clone(), self.book.make(INCOMING)?);
        fs::create_dir_all(&root).writing(&root)?;
        let (top, from) =
            (folders::open(&root).writing(&root)?, folders::open(&incoming).writing(&incoming)?);
        let (mut folders, mut ids) = (Folders::new(&top), HashMap::new());
        let entries =
            || order.snapshot.entries.iter().filter(|entry| plan.wanted.contains(&entry.id));
        for entry in entries() {
            let (path, fate) = (path_of(&entry.name), plan.fates.get(&entry.name));
            let (place, fetched) = (root.join(&path), self.incoming(entry));
            let is_here = matches!(fate, Some(Fate::Is(_)));
            let placed = match &entry.kind {
                _ if fate == Some(&Fate::Stays) => continue,
                _ if is_here => Ok(()),
                Kind::Folder => folders.make(&path).map(drop),
                Kind::Link(target) => folders
                    .make_parent(&path)
                    .and_then(|(dir, name)| dir.symlink_contents(path_of(target), name)),
                // Without a store it is on another node's disk alone. A damaged log is left out.
                Kind::File if (self.ledger.url.is_none() || entry.is_log) && !fetched.exists() => {
                    continue;
                }
                Kind::File => folders.make_parent(&path).and_then(|(dir, name)| {
                    move_file(&from, fetched.file_name().unwrap_or_default(), dir, name)
                }),
            };
            placed.writing(&place)?;
            if !is_here {
                // Only root can, and not on every mount. The same goes for modes.
                let _ = entry.owner.map(|(user, group)| lchown(&place, Some(user), Some(group)));
                if !matches!(entry.kind, Kind::Link(_)) {
                    let own = if entry.kind == Kind::Folder { 0o700 } else { 0o400 };
                    let _ = fs::set_permissions(
                        &place,
                        fs::Permissions::from_mode(entry.mode & 0o777 | own),
                    );
                }
            }
            ids.insert(&entry.name, (entry.id, entry.stored.is_some()));
        }
        // Last, as filling a folder changes its date. The Trainer rotates its saves by those.
        for entry in entries().filter(|entry| ids.contains_key(&entry.name)) {
            let is_dated =
                self.watch.seen.get(&entry.name).is_some_and(|seen| seen.time == entry.time);
            let is_untouched =
                is_dated && entry.kind != Kind::Folder && plan.fates.contains_key(&entry.name);
            if let Some((dir, name)) =
                folders.find_parent(&path_of(&entry.name)).ok().filter(|_| !is_untouched)
            {
                Time::from_moment(entry.time).stamp_name(dir, name);
            }
        }
        self.clear_incoming(&HashSet::new(), &HashSet::new());

        self.watch.catch_up();
        let mut files = BTreeMap::new();
        for (name, seen) in &mut self.watch.seen {
            let (old, fate) = (self.ledger.files.get(name), plan.fates.get(name));
            let (id, is_stored) = match (ids.get(name), fate) {
                (Some(&(id, is_stored)), _) => (Some(id), is_stored),
                (None, Some(&Fate::Is(id))) => (Some(id), old.is_some_and(|old| old.is_stored)),
                (None, Some(Fate::Foreign)) => (None, false),
                (None, _) => continue,
            };
            let is_users = !self.ledger.is_open && !self.ledger.torn.contains_key(name);
            let is_foreign = fate.is_some() && old.map_or(is_users, |old| old.is_foreign);
            let is_foreign = is_foreign || id.is_none();
            let (kind, size, time) = (seen.kind.clone(), seen.size, seen.time);
            files.insert(name.clone(), Known { id, kind, size, time, is_stored, is_foreign });
            seen.is_disguised = false;
        }
        self.watch.vanished.clear();
        self.unjudged_since = None;
        let ledger = &mut self.ledger;
        (ledger.files, ledger.is_open, ledger.boot) = (files, true, boot_id());
        (ledger.run, ledger.sequence) = (order.run.clone(), order.snapshot.sequence);
        (ledger.lineage, ledger.torn) = (order.snapshot.lineage, BTreeMap::new());
        ledger.attempt = Some(order.attempt.clone());
        ledger.write(&self.book).map(|()| self.book.keep_reserve())
    }
}

/// It stays if it holds anything but the lock files of a writer that is gone.
fn remove_folder(path: &std::path::Path) {
    let entries = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    let entries = Vec::from_iter(entries);
    let is_lock = |it: &PathBuf| {
        it.extension().is_some_and(|end| end == "lock")
            && it.metadata().is_ok_and(|it| it.len() == 0)
    };
    if entries.iter().all(is_lock) {
        entries.iter().for_each(|lock| drop(fs::remove_file(lock)));
        let _ = fs::remove_dir(path);
    }
}
