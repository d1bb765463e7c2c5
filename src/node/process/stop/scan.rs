//! The job's processes at one moment, and which of them are launchers.

use std::collections::{HashMap, HashSet};
use std::iter::successors;

use nix::unistd::{Pid, getppid};

use super::kinds;
use crate::os::init::tree::Entry;

pub struct Scan {
    /// Parents come before their children.
    all: Vec<Entry>,
    positions: HashMap<Pid, usize>,
    internal_groups: HashSet<Pid>,
    /// PyTorch's data loaders, which their rank ends.
    loaders: HashSet<Pid>,
    /// A signal would make them kill their ranks after a timeout of their own, so it is delayed.
    launchers: HashSet<Pid>,
    /// Launchers and remote shells that stay until the whole job has ended.
    spared: HashSet<Pid>,
}

impl Scan {
    /// `internal` is left out with all its descendants.
    pub fn new(
        mut all: Vec<Entry>,
        mut internal: HashSet<Pid>,
        logins: &HashSet<Pid>,
        spares_launchers: bool,
    ) -> Self {
        let (mut internal_groups, mut positions) = (HashSet::new(), HashMap::new());
        all.retain(|entry| {
            if internal.contains(&entry.pid) || internal.contains(&entry.parent) {
                internal.insert(entry.pid);
                internal_groups.insert(entry.group);
                return false;
            }
            // One that changed parents during the walk is listed twice.
            let position = positions.len();
            *positions.entry(entry.pid).or_insert(position) == position
        });
        let (loaders, launchers, spared) = Default::default();
        let mut scan = Self { all, positions, internal_groups, loaders, launchers, spared };
        scan.loaders = scan.matching(|entry| {
            scan.parent(entry).is_some_and(|rank| kinds::is_data_loader(entry, Some(rank)))
        });
        let named = scan.matching(|entry| !scan.is_loader(entry) && kinds::is_launcher(entry));
        if spares_launchers {
            scan.spared = scan.with_remote_shells(&named, logins);
            scan.launchers = named;
        } else {
            scan.launchers = scan.with_local_ranks_only(&named);
        }
        let spawners: Vec<_> = scan
            .workers()
            .filter(|rank| scan.parent(rank).is_some_and(|it| kinds::is_spawned_rank(rank, it)))
            .map(|rank| rank.parent)
            .collect();
        scan.launchers.extend(spawners);
        scan
    }

    fn with_remote_shells(&self, launchers: &HashSet<Pid>, logins: &HashSet<Pid>) -> HashSet<Pid> {
        let mut spared = &self.matching(kinds::is_remote_shell) | launchers;
        let parents = spared.iter().filter_map(|&pid| self.parent(self.get(pid)?));
        let shells = parents.filter(|shell| logins.contains(&shell.pid) && kinds::is_shell(shell));
        spared.extend(shells.map(|shell| shell.pid).collect::<Vec<_>>());
        spared
    }

    /// Leaves out launchers with no ranks, and those with remote ranks, which only they can signal.
    fn with_local_ranks_only(&self, launchers: &HashSet<Pid>) -> HashSet<Pid> {
        let above = |wanted: &dyn Fn(&Entry) -> bool| -> HashSet<Pid> {
            let found = self.all().filter(|entry| wanted(entry));
            found.flat_map(|entry| self.ancestors(entry)).map(|entry| entry.pid).collect()
        };
        let busy = launchers & &above(&|entry| !launchers.contains(&entry.pid));
        &busy - &above(&kinds::is_remote_shell)
    }

    fn matching(&self, wanted: impl Fn(&Entry) -> bool) -> HashSet<Pid> {
        self.all().filter(|entry| wanted(entry)).map(|entry| entry.pid).collect()
    }

    pub fn all(&self) -> impl Iterator<Item = &Entry> {
        self.all.iter()
    }

    /// The processes that a stop waits for.
    pub fn workers(&self) -> impl Iterator<Item = &Entry> {
        self.all().filter(|entry| !self.is_loader(entry) && !self.is_spared(entry))
    }

    pub fn get(&self, pid: Pid) -> Option<&Entry> {
        self.all.get(*self.positions.get(&pid)?)
    }

    /// None for our own children and for orphans.
    pub fn parent(&self, entry: &Entry) -> Option<&Entry> {
        // Only earlier entries count, so every walk ends, even if an id was reused during the scan.
        self.all[..*self.positions.get(&entry.pid)?].get(*self.positions.get(&entry.parent)?)
    }

    pub fn children(&self, parent: &Entry) -> impl Iterator<Item = &Entry> {
        self.all().filter(|entry| entry.parent == parent.pid)
    }

    pub fn ancestors(&self, entry: &Entry) -> impl Iterator<Item = &Entry> + use<'_> {
        successors(self.parent(entry), |entry| self.parent(entry))
    }

    pub fn is_above(&self, upper: &Entry, entry: &Entry) -> bool {
        self.ancestors(entry).any(|ancestor| ancestor.pid == upper.pid)
    }

    /// Whether it, or one above it, has left both its parent and its command's process group.
    pub fn is_daemon(&self, entry: &Entry) -> bool {
        let top = self.ancestors(entry).last().unwrap_or(entry);
        top.parent == getppid()
            && !self
                .all()
                .any(|command| command.parent == Pid::this() && command.group == top.group)
    }

    pub fn is_loader(&self, entry: &Entry) -> bool {
        self.loaders.contains(&entry.pid)
    }

    pub fn is_launcher(&self, entry: &Entry) -> bool {
        self.launchers.contains(&entry.pid)
    }

    pub fn is_spared(&self, entry: &Entry) -> bool {
        self.spared.contains(&entry.pid)
    }

    /// The process groups that cannot be signalled whole.
    pub fn groups_with_others_than(&self, targets: &[&Entry]) -> HashSet<Pid> {
        let targets: HashSet<_> = targets.iter().map(|target| target.pid).collect();
        let others = self.all().filter(|entry| !targets.contains(&entry.pid));
        others.map(|entry| entry.group).chain(self.internal_groups.iter().copied()).collect()
    }
}
