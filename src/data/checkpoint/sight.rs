//! What nodes see in their folders that is not yet known to be whole.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::naming::TEMPORARY;
use crate::data::generation::{Entry, Kind};
use crate::data::names::Name;

/// What a file's own format says of it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Check {
    #[default]
    Unknown,
    Intact,
    CutShort,
}

/// A new or rewritten file, link or folder.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Change {
    /// It has no id yet.
    pub entry: Entry,
    pub check: Check,
    pub is_open: bool,
    /// How long it is known to have stayed as it is.
    pub still: Duration,
    /// By its date and its node's clock, so that it orders files across nodes.
    pub age: Duration,
}

impl Change {
    /// Folders and logs hold nothing up, and prove nothing.
    pub fn is_data(&self) -> bool {
        self.entry.kind != Kind::Folder && !self.entry.is_log
    }

    pub fn is_temporary(&self) -> bool {
        TEMPORARY.matches(&self.entry.name)
    }
}

/// Of one folder, or of all together.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Sight {
    pub changes: Vec<Change>,
    /// What was whole and is gone, by node.
    pub deleted: Vec<(u32, Name)>,
    /// What has gone lately, whether or not it was ever whole.
    pub vanished: Vec<Name>,
    /// How long nothing but logs has changed.
    pub still: Duration,
    /// Every node that took part in the attempt has been heard.
    pub is_of_all: bool,
}

impl Sight {
    pub fn of_none_yet() -> Self {
        Self { still: Duration::MAX, is_of_all: true, ..Self::default() }
    }

    pub fn add(&mut self, other: Self) {
        self.changes.extend(other.changes);
        self.deleted.extend(other.deleted);
        self.vanished.extend(other.vanished);
        self.still = self.still.min(other.still);
    }
}

/// How the attempt's processes on one node are.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ranks {
    /// Or they have ended well.
    #[default]
    Running,
    /// One has failed or is being killed, so a save may have been cut off.
    Broken,
    Stopped(Stopped),
}

/// How a stop has ended a node's processes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stopped {
    pub any_handled: bool,
    pub all_handled: bool,
    /// One ended with a code that may mean that its handler failed.
    pub is_odd: bool,
    /// A save may have been under way when the signal came.
    pub was_saving: bool,
    /// The folder changed well after the signal.
    pub went_on: bool,
    /// A file was open when the signal came, and nothing has been written since.
    pub is_cut_off: bool,
}
