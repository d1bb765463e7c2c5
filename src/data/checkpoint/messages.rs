//! What the leader and the other nodes say to each other about checkpoints.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::sight::{Ranks, Sight};
use super::standing::Standing;
use crate::base::outcome::Failure;
use crate::data::folders::Moment;
use crate::data::generation::{Entry, FileId, JobSize, Snapshot, Stored};
use crate::data::names::Name;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Message {
    Call(Call),
    /// The number pairs it with its replies.
    Ask(u64, Ask),
    Reply(u64, Result<Reply, Failure>),
    Notice(Notice),
}

/// From a node to the leader.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Call {
    Begin(Attempt),
    /// There is something new to look at.
    Stirred,
    /// From the leader's own node, when ranks have been stopped so that the job can change its size.
    Secure {
        leaving: Vec<usize>,
    },
    /// From the leader's own node.
    Finish {
        succeeded: bool,
    },
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Attempt {
    pub number: u32,
    pub is_elastic: bool,
    /// In rank order. A node's place here is its number in a snapshot.
    pub nodes: Vec<usize>,
    /// What messages call each of them.
    pub labels: Vec<String>,
    pub ranks: u32,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Ask {
    /// Begins the meeting before an attempt.
    Introduce,
    /// Which of these nodes is the first to have its token in your folder?
    FindToken(Vec<Introduction>),
    /// Of nodes that share a folder, only its keeper reads and writes it.
    Survey {
        keepers: Vec<(usize, u32)>,
    },
    /// Which of these files can you upload? With `copy`, copy those that may be overwritten.
    Has {
        files: Vec<Entry>,
        copy: bool,
    },
    Restore(Restore),
    /// With `hold`, keep those files from being lost to the script's rotation.
    Look {
        hold: Vec<(u32, Name)>,
        is_last: bool,
    },
    /// Only for the leader's own node.
    Remember(Memory),
    Record(Arc<Record>),
    Checksums(Vec<Parcel>),
    Send(Vec<Parcel>),
    /// The job has ended, and its end has been judged.
    Close {
        has_succeeded: bool,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Reply {
    Introduced(Introduction),
    Token(Option<usize>),
    Surveyed(Box<Survey>),
    /// Each with whether it is in the folder, and not only held.
    Has(Vec<(FileId, bool)>),
    Looked(Looked),
    Checksums(Vec<(FileId, u64)>),
    Sent(Sent),
    Done,
}

/// From the leader, with no reply.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Notice {
    /// The attempt may start, from this save.
    Go {
        attempt: u32,
        job: Option<JobMark>,
        resume: Result<Option<Name>, Failure>,
    },
    Standing(Standing),
    /// No file but the `needed` has to be held any longer.
    Release {
        stored: Vec<FileId>,
        needed: Vec<FileId>,
    },
    /// These hold nothing up any more.
    Logs(Vec<Name>),
    StopSending,
    /// The attempt that it was for will not start.
    StopRestoring,
    /// Answers `Call::Secure`.
    Secured,
    /// The leader needs this node no more.
    Over,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Introduction {
    pub url: Option<String>,
    /// The same for one folder, and for copies of its disk.
    pub folder: String,
    pub token: String,
    pub job: Option<JobMark>,
}

/// Every node keeps it, so that a leader that comes back knows that the job is under way.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobMark {
    pub id: u64,
    /// The store's latest generation when the job began.
    pub first_latest: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Survey {
    /// The attempt that last used the folder, if any did.
    pub attempt: Option<String>,
    pub memory: Option<Memory>,
    /// What that attempt wrote after its last verdict, and what has changed since its end.
    pub cut_off: Sight,
    pub later: Sight,
}

/// The last verdict, as the leader stores it on its own disk.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Memory {
    pub url: Option<String>,
    pub job: u64,
    pub run: String,
    pub attempt: String,
    /// That attempt's.
    pub size: JobSize,
    /// The number and the run of the latest generation at that time.
    pub parent: Option<(u64, String)>,
    /// It is what `--resume` chose, and nothing has been saved since.
    pub is_rewound: bool,
    pub at: Moment,
    pub snapshot: Arc<Snapshot>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Restore {
    pub snapshot: Arc<Snapshot>,
    /// Where its stored files come from.
    pub generation: Option<u64>,
    pub run: String,
    pub attempt: String,
    pub leftovers: Leftovers,
    /// The job has run already, so it waits longer for a store that is down.
    pub is_restart: bool,
}

/// What the leader knows of the files that the snapshot does not have.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Leftovers {
    /// Whole ones are of a history that another has passed, and not of a save that lost a node.
    pub is_diverged: bool,
    /// Unfinished saves, to be set aside even though no attempt was cut off.
    pub torn: Vec<Name>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Looked {
    pub sight: Sight,
    /// The keeper of a shared folder cannot see what other nodes have open.
    pub writing: Vec<Name>,
    pub ranks: Ranks,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    pub sequence: u64,
    pub accepted: Vec<Entry>,
    pub removed: Vec<Name>,
    pub discarded: Vec<Name>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Parcel {
    pub sender: usize,
    pub entry: Entry,
    /// To be tried in turn, until one is free.
    pub keys: Vec<Name>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Sent {
    /// With the size, as a log may have grown.
    pub done: Vec<(FileId, Stored, u64)>,
    /// A file that was overwritten or removed before it had been read.
    pub spoiled: Option<Name>,
    pub failure: Option<Failure>,
}
