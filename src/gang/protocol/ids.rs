//! The numbers that tell nodes, links and attempts apart.

use serde::{Deserialize, Serialize};

/// Names a node for the whole job, even across a restart of its container. It is not a rank: each
/// attempt gives its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub usize);

/// What joins a node to the hub, from its admission until one gives the other up. Each end numbers
/// its own, and ignores what still arrives from an earlier one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId {
    pub node: NodeId,
    pub serial: u64,
}

/// One of the connections that carry a link in turn. Both ends know it by the same number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId {
    pub link: LinkId,
    pub number: u64,
}

impl LinkId {
    pub fn first_connection(self) -> ConnectionId {
        ConnectionId { link: self, number: 0 }
    }
}

impl ConnectionId {
    pub fn next(self) -> Self {
        Self { number: self.number + 1, ..self }
    }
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

/// What a node knows of the job so far, which a leader that has come back does not.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Past {
    /// The lowest with which this node can take part in an attempt.
    pub counters: Counters,
    /// Its node rank in the latest attempt that it has heard of.
    pub rank: Option<u32>,
    /// That attempt's number of training nodes, if the link was lost while it was still the current one.
    pub size: Option<usize>,
    /// How many attempts it has taken part in.
    pub attempts: u32,
}
