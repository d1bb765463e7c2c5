//! What nodes tell the hub about themselves, for `trainit status`. Its JSON is released.

use serde::{Deserialize, Serialize};

use crate::base::cluster::Role;
use crate::base::outcome::Exit;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MemberStatus {
    pub host: String,
    pub role: Role,
    pub index: u32,
    /// It waits for a place in an elastic job.
    pub spare: bool,
    /// Why it is not there, if it is not.
    pub absent: Option<String>,
    /// The age of `state`.
    pub seconds_since_heard: Option<u64>,
    pub state: Option<NodeStatus>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeStatus {
    pub phase: String,
    pub seconds_in_phase: Option<u64>,
    pub transfer: Option<Transfer>,
    /// `None` before any output, and when output does not pass through trainit.
    pub seconds_since_output: Option<u64>,
    pub processes: Vec<ProcessStatus>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Transfer {
    pub done_bytes: u64,
    pub total_bytes: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ProcessStatus {
    pub name: String,
    pub rank: Option<u32>,
    pub pid: i32,
    pub exit: Option<Exit>,
    pub seconds_since_output: Option<u64>,
}
