//! How safe a job's work is. The leader tells every node.

use serde::{Deserialize, Serialize};

use crate::data::folders::Moment;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    /// What the job would go on from if it lost every node now.
    pub safe: Option<SafeSave>,
    /// Why something newer is not safe yet, if that has taken long or the store is failing.
    pub trouble: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SafeSave {
    /// `None` with no URL.
    pub generation: Option<u64>,
    /// The newest save in it, as a path below the folder. `None` if it holds nothing like a save.
    pub name: Option<String>,
    /// When it was found whole. Its age counts from here.
    pub saved: Moment,
    /// When it became safe. `None` if the job started from it.
    pub committed: Option<Moment>,
    /// Of the whole generation.
    pub bytes: u64,
    /// What had to be uploaded for it.
    pub sent_bytes: u64,
}
