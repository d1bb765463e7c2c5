//! All that nodes can say to each other, and its encoding. It does no I/O, so it can be fuzzed.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::ids::{Counters, Epoch, NodeId, Past};
use super::status::{MemberStatus, NodeStatus};
use crate::base::cluster::Peer;
use crate::base::outcome::{Failure, Outcome};

/// Raise it with any change that an older node could misread. So that such a node can be told why
/// it is refused, the framing, `Opening::protocol` and `Answer::Refused` never change.
pub const PROTOCOL: u32 = 6;

/// The most that a connection may send before it is admitted.
pub const MAX_OPENING_BYTES: usize = 256 << 10;
pub const MAX_UP_BYTES: usize = 1 << 20;
/// A roster of tens of thousands of nodes fits.
pub const MAX_DOWN_BYTES: usize = 32 << 20;

/// The first message on a connection to the hub.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Opening {
    pub protocol: u32,
    pub purpose: Purpose,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Purpose {
    Join(Box<Hello>),
    /// Takes up the link that was given this ticket. Frames follow at once, with no `Answer`.
    Resume {
        ticket: String,
        connection: u64,
    },
    /// Answers `Down::OpenShell`; the connection then carries that shell.
    Attach {
        ticket: String,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub job_id: Option<String>,
    pub shape: String,
    pub program: Vec<String>,
    pub proof: Option<Vec<u8>>,
    /// The hub calls this port at the node's listed address, to confirm that the node is there.
    pub callback_port: Option<u16>,
    pub registration: Registration,
    pub past: Past,
}

/// What a node says of itself.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Registration {
    pub id: NodeId,
    /// Its `address` is the one that the node dials from, until admission replaces it.
    pub peer: Peer,
    /// What `gethostname()` gives its processes.
    pub hostname: String,
    /// Whether the job's success waits for this node's processes to finish.
    pub awaited: bool,
    pub uploads: bool,
    /// The node rank that the platform or the user has given it, if any.
    pub usual_rank: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Welcome { proof: Option<Vec<u8>>, login_key: Option<String>, ticket: String },
    Refused { reason: String, retry: bool },
}

/// All that a link's connections carry.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Frame<T> {
    Message(T),
    /// Begins each further connection: this many messages came before the next.
    Replay {
        from: u64,
    },
    /// A node sends its `clock`, and the hub returns the last that it has heard.
    Pulse {
        received: u64,
        clock: u64,
        /// For how long the sender has heard nothing from the other end.
        quiet_ticks: u32,
    },
    /// The link is over, and will not be dialled again.
    Bye,
}

/// How the leader can run commands on a node.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Login {
    pub sshd: Option<Sshd>,
    /// Why there is no sshd, if one was wanted.
    pub obstacle: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Sshd {
    pub user: String,
    pub port: u16,
    pub host_key: String,
}

/// A member of an attempt, as the other nodes are to know it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Participant {
    pub id: NodeId,
    pub peer: Peer,
    pub hostname: String,
    pub login: Login,
}

/// The members of an attempt, in rank order.
pub type Members = Arc<[Participant]>;

/// From a node to the hub. A report about any epoch but the current one is ignored.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Up {
    /// Data is staged and listeners are up.
    Ready(Login),
    /// It has the data for its rank in this attempt of an elastic job.
    Seated(Epoch),
    /// From the leader: a new save is safe.
    Saved,
    /// Answers `Down::Secure`.
    Secured(Epoch),
    /// Its commands all exited 0.
    Finished(Epoch),
    Failed(Epoch, Failure),
    /// It got a stop signal from outside.
    Stopped(Failure),
    /// None of its processes is left.
    Ended(Epoch),
    /// It has wound up, with this result.
    Concluded(Outcome),
    /// It got this signal, which all ranks should hear.
    Warned(u8),
    /// `listening`: its parameter server has opened its port in this attempt.
    Beat {
        idle: Duration,
        listening: bool,
    },
    Status(NodeStatus),
    /// Asks for `Down::Statuses`.
    StatusWanted,
    /// The hub passes it on unread.
    Note {
        to: Vec<NodeId>,
        topic: Topic,
        text: String,
    },
}

/// Which part of one node speaks to the same part of others.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Topic {
    Upload,
    Checkpoint,
    Download,
}

/// The nodes that have something to upload.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Uploaders {
    pub nodes: Vec<NodeId>,
    /// None has been lost for good.
    pub all_here: bool,
}

/// Why an attempt ends.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Reason {
    Finished,
    Failure(Failure),
    /// A node leaves or comes. The ranks get this stop, and the job goes on.
    Change(Failure),
}

/// An attempt of an elastic job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub counters: Counters,
    /// Those that train.
    pub nodes: usize,
    /// One line for the log. `None` if the members are the same as before.
    pub summary: Option<String>,
}

/// From the hub to a node.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Down {
    /// For every node, ahead of the members' `Start`.
    Changed(Change),
    /// You are a spare.
    StandBy,
    Start(Counters, Members),
    /// Every member has said `Up::Seated`.
    Proceed,
    /// End your processes.
    Halt(Reason),
    /// No platform will end the grace period: the node that was stopped is gone, or none was.
    Hurry,
    /// For the leader: make the ranks' last save safe, before these nodes leave.
    Secure(Vec<NodeId>),
    /// With the failure that it spends the budget on, if it does.
    Restart(Counters, Option<Failure>),
    /// No attempt follows; upload what you have to.
    WindUp(Outcome, Uploaders),
    Note {
        from: NodeId,
        topic: Topic,
        text: String,
    },
    /// No more notes will come from that node.
    Left(NodeId),
    /// For the leader alone, in any phase. That node may join again.
    Lost(NodeId),
    /// The job has ended, or goes on without this node.
    Over(Outcome),
    /// Pass this signal on to the ranks.
    Warn(u8),
    /// For the log.
    Say(String),
    /// Dial in again with this ticket, and serve a shell there.
    OpenShell(String),
    Statuses(Vec<MemberStatus>),
}

/// A frame is a big-endian length of four bytes, then that much JSON.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut frame = vec![0; 4];
    // These types hold nothing that JSON cannot.
    let _ = serde_json::to_writer(&mut frame, message);
    let length = u32::try_from(frame.len() - 4).unwrap_or(u32::MAX);
    frame[..4].copy_from_slice(&length.to_be_bytes());
    frame
}

pub fn body_length(header: [u8; 4], limit: usize) -> io::Result<usize> {
    match u32::from_be_bytes(header) as usize {
        length if length <= limit => Ok(length),
        length => Err(io::Error::other(format!("a message of {length} bytes is over the limit"))),
    }
}

pub fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    let malformed = |error| io::Error::other(format!("a message is malformed: {error}"));
    serde_json::from_slice(body).map_err(malformed)
}
