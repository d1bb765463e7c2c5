//! What the coordinator asks of a sender, and what it answers. Nodes exchange these as JSON.

use serde::{Deserialize, Serialize};

pub use crate::data::folders::Moment;
pub use crate::data::names::{Name, name_of, path_of};

/// How much is known of the other nodes that upload.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Attendance {
    /// All take part.
    Whole,
    /// One was lost with its files; the rest take part.
    Reduced,
    /// The coordinator was lost, and each of the rest acts alone.
    Scattered,
    /// The job has no control channel, so each acts alone.
    Unreachable,
}

impl Attendance {
    pub fn is_apart(self) -> bool {
        matches!(self, Self::Scattered | Self::Unreachable)
    }
}

/// One node's folder for one output.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Offer {
    pub number: usize,
    pub dir: String,
    pub exists: bool,
    /// Without any signature. `None` if it is this node's own.
    pub url: Option<String>,
    pub node: String,
    pub precedence: u32,
    pub succeeded: bool,
    /// When a node that joined a running job started its command.
    pub came_at: Option<Moment>,
    /// As in its store's `Pace`.
    pub one_by_one: usize,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub name: Name,
    pub size: u64,
    pub time: Moment,
    /// This job wrote it; it was not staged or left by an earlier one.
    pub is_fresh: bool,
    /// The save that it names, if it is a file such as `latest`.
    pub points_to: Option<String>,
}

/// What the coordinator decides for all senders of one URL.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Policy {
    #[serde(rename = "company")]
    pub attendance: Attendance,
    /// Whether what is replaced has to be kept.
    pub keeps: bool,
    /// Tells this upload's folders from those of others.
    pub stamp: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Candidate {
    pub name: Name,
    pub to: Name,
    /// The job did not write it, and another node's copy takes its path.
    pub is_superseded: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Task {
    /// Put a token in the folder, by which other nodes can see that it is theirs too.
    LeaveToken,
    FindToken(Vec<String>),
    /// With `is_shared`, another sender lists the folder, and only what lies outside is wanted.
    List {
        terms: Policy,
        is_shared: bool,
    },
    ListStore,
    /// These files would tear a save that is whole in the store, and go elsewhere.
    Detour(Vec<Name>),
    /// Any stored file may be part of a whole save.
    ReplaceNothing,
    Hash(Vec<Name>),
    /// Compare each file with what the store has at the name that it is to get.
    Examine(Vec<Candidate>),
    /// Start to send files that are published later.
    SendAhead(Vec<Name>),
    /// Wait until those are sent.
    Settle,
    /// Remove these markers from the store, as the saves that they mark are about to be replaced.
    Withdraw(Vec<Name>),
    /// Each file, and whether it is a marker whose save lacks something.
    Publish(Vec<(Name, bool)>),
    Finish,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Comparison {
    Unchanged,
    /// It equals the stored copy, which another node's newer file is about to replace.
    Needless,
    New,
    Replaces,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Reply {
    Offers(Vec<Offer>),
    Token(Option<String>),
    Listed {
        files: Vec<Entry>,
        unread: Vec<Name>,
    },
    Stored(Option<Vec<Name>>),
    Hashes(Vec<Option<String>>),
    Standings(Vec<Comparison>),
    /// The files that did not reach their names.
    Missed(Vec<Name>),
    Done,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Ask {
    Offers,
    /// For the sender at this place among the node's offers.
    Do(usize, Task),
    #[serde(rename = "Adjourn")]
    End,
}
