//! What is to be uploaded, and by whom.

use std::path::PathBuf;
use std::time::SystemTime;

use super::folder::Baseline;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Output {
    pub dir: PathBuf,
    pub url: String,
    /// As for a `Request`.
    pub env: Vec<(String, String)>,
    /// Its place among the job's outputs, which is the same on every node.
    pub number: usize,
    pub reach: Reach,
    pub before: Baseline,
}

/// Which other nodes upload the same output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    NoOthers,
    OwnUrls,
    OneUrl,
}

/// Who uploads, and after what.
#[derive(Debug, Clone)]
pub struct UploadContext {
    /// Ends the names of this node's files that are kept beside another node's.
    pub node: String,
    /// The lowest takes a path. The leader's is 0.
    pub precedence: u32,
    pub succeeded: bool,
    /// When this node first started the command.
    pub launched: SystemTime,
    /// The job had run before this node joined it.
    pub came_late: bool,
}
