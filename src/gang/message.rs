//! All that nodes can say to each other, and its encoding. It does no I/O, so it can be fuzzed.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::status::{NodeStatus, SeatStatus};
use crate::base::cluster::Peer;
use crate::base::outcome::{Failure, Outcome};

/// Changes with any change to this file that an older node could misread.
pub const PROTOCOL: u32 = 2;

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
    /// Answers `Down::OpenShell`; the connection then carries that shell.
    Attach {
        ticket: String,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub job_id: Option<String>,
    pub shape: String,
    #[serde(default)]
    pub program: Vec<String>,
    pub proof: Option<Vec<u8>>,
    /// Where the hub can confirm, at the node's listed address, that this session is that node's.
    pub callback_port: Option<u16>,
    pub entrant: Entrant,
}

/// What a node says of itself.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entrant {
    pub seat: usize,
    /// Its `address` is the one that the node dials from, until the hub has judged it.
    pub peer: Peer,
    /// What `gethostname()` gives its processes.
    pub hostname: String,
    /// Whether the job's success waits for this node's processes to finish.
    pub awaited: bool,
    pub uploads: bool,
    /// The lowest attempt it can take part in, which is how a restarted hub learns the count.
    pub attempt: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Welcome { proof: Option<Vec<u8>>, login_key: Option<String> },
    Refused { reason: String, retry: bool },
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

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Attendee {
    pub seat: usize,
    pub peer: Peer,
    pub hostname: String,
    pub login: Login,
}

/// From a node to the hub. A report about any attempt but the current one is ignored.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Up {
    /// Data is staged and listeners are up.
    Ready(Login),
    /// Its commands all exited 0.
    Finished {
        attempt: u32,
    },
    Failed {
        attempt: u32,
        failure: Failure,
    },
    /// It got a stop signal from outside.
    Stopped(Failure),
    /// None of its processes is left.
    Ended {
        attempt: u32,
    },
    /// It has wound up, with this result.
    Concluded(Outcome),
    /// It got a signal that all ranks should hear.
    Warned {
        signal: u8,
    },
    Beat {
        idle: Duration,
        /// Its parameter server has opened its port in this attempt.
        #[serde(default)]
        listening: bool,
    },
    Status(NodeStatus),
    /// Asks for `Down::Roll`.
    RollCall,
    /// What one node's upload says to another's. The hub passes it on unread.
    Note {
        to: usize,
        text: String,
    },
}

/// The nodes that have something to upload.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Uploaders {
    pub seats: Vec<usize>,
    /// None has been lost for good.
    pub all_here: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Down {
    Start {
        attempt: u32,
        attendees: Vec<Attendee>,
    },
    /// End your processes: because of a failure, or because the job has finished.
    Halt(Option<Failure>),
    /// The node that was stopped is gone, so its platform's grace period is over.
    Hurry,
    Restart {
        attempt: u32,
    },
    /// No attempt follows; upload what you have to.
    WindUp(Outcome, Uploaders),
    Note {
        from: usize,
        text: String,
    },
    /// No more notes will come from that seat.
    Left {
        seat: usize,
    },
    Over(Outcome),
    Warn {
        signal: u8,
    },
    /// Who is still missing, for the log.
    Waiting(String),
    OpenShell {
        ticket: String,
    },
    Roll(Vec<SeatStatus>),
    Beat,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("a message of {0} bytes is over the limit")]
    TooLong(usize),
    #[error("a message is malformed: {0}")]
    Malformed(String),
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

pub fn body_length(header: [u8; 4], limit: usize) -> Result<usize, DecodeError> {
    let length = u32::from_be_bytes(header) as usize;
    if length > limit { Err(DecodeError::TooLong(length)) } else { Ok(length) }
}

pub fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, DecodeError> {
    serde_json::from_slice(body).map_err(|error| DecodeError::Malformed(error.to_string()))
}
