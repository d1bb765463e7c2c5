//! What the hub and the followers must agree on: timing, and which of two causes came first.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use humantime::format_duration;

use super::ids::{Counters, NodeId};
use crate::base::cluster::Member;
use crate::base::outcome::{Cause, Failure};

/// A rank that fails this close to a node's death or stop is taken for its victim, even if its
/// report arrived first.
const VICTIM_WINDOW: Duration = Duration::from_millis(250);

/// How long a node that has failed stays to tell nodes that have not joined yet.
const LATECOMER_WAIT: Duration = Duration::from_secs(10);

/// The resolution of every timeout, and the time between two of the hub's pulses.
pub const TICK: Duration = Duration::from_millis(100);

/// Silence begins with the last pulse before a cut, and ends only once the node has dialled again.
const REDIAL_TIME: Duration = Duration::from_millis(700);

/// An attempt that has run for this long is taken to have got somewhere.
pub const LASTING_ATTEMPT: Duration = Duration::from_secs(600);

pub const SIGTERM: u8 = libc::SIGTERM as u8;

/// The fixed facts of one gang.
#[derive(Debug, Clone)]
pub struct Rules {
    /// The nodes as the platform describes them.
    pub listed: BTreeMap<NodeId, Member>,
    pub hub: NodeId,
    pub max_restarts: u32,
    pub timeouts: Timeouts,
    /// `None` where every attempt needs every listed node.
    pub elastic: Option<Elastic>,
    pub keeps_checkpoints: bool,
}

/// How many training nodes an attempt may have.
#[derive(Debug, Clone, Copy)]
pub struct Elastic {
    pub min: usize,
    pub max: usize,
    /// Training nodes that are not listed may join.
    pub is_open: bool,
    pub last_call: Duration,
}

impl Elastic {
    /// How often nodes may be lost in a row. One wave that takes every node in turn stays below it.
    pub fn most_setbacks(self) -> u32 {
        self.max as u32 + 10
    }
}

#[derive(Debug, Clone)]
pub struct Timeouts {
    pub join: Duration,
    pub peer: Duration,
    pub stall: Option<Duration>,
    /// From SIGTERM to SIGKILL when a signal stops the job. `None` leaves that to the platform.
    pub stop_grace: Option<Duration>,
    /// From SIGTERM to SIGKILL in every other case.
    pub failure_grace: Duration,
}

/// How a link ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    /// Its connection closed, and no other followed.
    Closed,
    Silent,
    /// The other end said so.
    Ended,
}

impl Rules {
    pub fn beat_interval(&self) -> Duration {
        (self.timeouts.peer / 4).min(Duration::from_secs(1))
    }

    /// Long enough for any cut that is shorter than the peer timeout.
    pub fn silence_limit(&self) -> Duration {
        self.timeouts.peer + REDIAL_TIME
    }

    pub fn latecomer_wait(&self) -> Duration {
        self.timeouts.peer.min(LATECOMER_WAIT)
    }

    /// How long the other nodes are held back for parameter servers that do not listen.
    pub fn server_wait(&self) -> Duration {
        self.timeouts.peer.min(self.timeouts.join)
    }

    /// What messages call a node. Several may share a host.
    pub fn label(&self, id: NodeId) -> String {
        let member = &self.listed[&id];
        let sharing = self.listed.values().filter(|other| other.host == member.host).count();
        match &member.host {
            Some(host) if sharing > 1 => format!("{host} ({} {})", member.role, member.index),
            _ => member.label(),
        }
    }

    pub fn may_restart(&self, counters: Counters, failure: &Failure) -> bool {
        counters.restarts < self.max_restarts && failure.cause.is_retryable()
    }

    pub fn lost(&self, id: NodeId, loss: Loss) -> Failure {
        let label = self.label(id);
        let who = if id == self.hub { "the leader" } else { "node" };
        let (how, hint) = match loss {
            Loss::Ended => (
                "its connection closed".to_owned(),
                "it was killed, or had heard nothing from here for too long: read its log",
            ),
            Loss::Closed => (
                "its connection closed".to_owned(),
                "its container was killed or its machine went down: read its log and its exit reason",
            ),
            Loss::Silent => (
                format!("nothing heard for {}", format_duration(self.timeouts.peer)),
                "its machine or network failed; if it was only frozen, raise --peer-timeout",
            ),
        };
        Failure::new(Cause::Lost, format!("lost {who} {label}: {how}")).on(label).hint(hint)
    }
}

/// Whether a death or a stop at `event` is the real cause of `failure`, reported at `failed`.
pub fn explains(event: Instant, failure: &Failure, failed: Instant) -> bool {
    event <= failed + VICTIM_WINDOW
        && matches!(failure.cause, Cause::Rank { .. } | Cause::Launcher { .. } | Cause::Stalled)
}

pub fn tenths(time: Duration) -> String {
    format!("{:.1}s", time.as_secs_f64())
}

pub fn whole_seconds(time: Duration) -> String {
    format_duration(Duration::from_secs(time.as_secs_f64().ceil() as u64)).to_string()
}

/// Paces reports about a wait: soon at first, then at a rate that does not flood a log.
#[derive(Debug)]
pub struct Reminder {
    due: Instant,
    interval: Duration,
}

impl Reminder {
    pub fn new(now: Instant) -> Self {
        let interval = Duration::from_secs(3);
        Self { due: now + interval, interval }
    }

    pub fn is_due(&mut self, now: Instant) -> bool {
        let due = now >= self.due;
        if due {
            self.interval = (self.interval * 2).min(Duration::from_secs(30));
            self.due = now + self.interval;
        }
        due
    }
}
