//! How an elastic job's members have changed.

use serde::{Deserialize, Serialize};

use super::time::Time;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Membership {
    pub min_nodes: u32,
    pub max_nodes: u32,
    /// The job can go on without this node, so its end need not be the job's.
    pub is_expendable: bool,
    /// Those that this node has heard of, oldest first.
    pub changes: Vec<Change>,
}

/// An attempt that has other members than the one before it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Change {
    pub time: Time,
    pub attempt: u32,
    /// Those that train.
    pub nodes: u32,
    /// The line in the log.
    pub summary: String,
}
