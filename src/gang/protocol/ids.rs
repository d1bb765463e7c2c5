//! The numbers that tell nodes, links and attempts apart.

use serde::{Deserialize, Serialize};

/// Names a node for the whole job, even across a restart of its container. It is not a rank: each
/// attempt gives its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub usize);

/// One connection between a node and the hub. Each end numbers its own, and ignores what still
/// arrives from an earlier one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct LinkId {
    pub node: NodeId,
    pub serial: u64,
}

/// Numbers the attempts, so that a late report about one is not taken for news of the next.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Epoch(pub u32);

/// Every node keeps a copy, so that a leader that comes back can learn them from the others.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub epoch: Epoch,
    /// How much of the restart budget is spent.
    pub restarts: u32,
}

impl Counters {
    /// A restart begins a new epoch, and is paid for.
    pub fn restart(&mut self) {
        self.epoch.0 += 1;
        self.restarts += 1;
    }

    pub fn latest(self, other: Self) -> Self {
        Self { epoch: self.epoch.max(other.epoch), restarts: self.restarts.max(other.restarts) }
    }
}
