//! Staging data in and uploading results out. Knows nothing of clusters.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::host::Facts;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Unpack {
    /// One tar or zip, and the compressed tars in a folder
    #[default]
    Auto,
    /// Every archive
    Always,
    /// Nothing
    Never,
}

/// One node's share of a folder.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    pub index: u32,
    pub count: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Request {
    /// As the user wrote it, so it may hold a signature or a password.
    pub source: String,
    pub dest: PathBuf,
    pub unpack: Unpack,
    pub sha256: Option<String>,
    pub shard: Option<Shard>,
    /// Variables that apply to this source alone, such as `HADOOP_USER_NAME` or `AWS_REGION`.
    pub env: Vec<(String, String)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Output {
    pub dir: PathBuf,
    pub url: String,
}

/// What a finished request left in its destination.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Staged {
    /// Changes exactly when the staged content does.
    pub fingerprint: String,
}

/// Stages every request, on threads of its own. Dropping the future cancels the work.
pub async fn stage(_requests: &[Request], _facts: &Facts) -> Result<Vec<Staged>> {
    todo!()
}

/// Uploads every output, on threads of its own. Dropping the future cancels the work.
pub async fn upload(_outputs: &[Output], _facts: &Facts) -> Result<()> {
    todo!()
}
