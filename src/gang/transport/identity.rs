//! What two nodes compare to know that they are of one job.

use crate::base::secret::Secret;

pub struct Identity {
    pub job_id: Option<String>,
    /// The settings that all nodes must share, in words. It is only compared and shown.
    pub shape: String,
    /// The command's program and script; empty where they cannot be told.
    pub program: Vec<String>,
    pub token: Option<Secret>,
    pub trust_network: bool,
}
