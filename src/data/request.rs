//! What is to be staged, and what came of it.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::names::is_hub_cache_folder;

/// Starts a source that is a git repository.
pub const GIT_PREFIX: &str = "git+";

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

/// What becomes of devices, and of names and links that lead out of the destination.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum UnsafeEntries {
    /// Fail
    #[default]
    Refuse,
    /// Drop a leading / and every .. from names; skip devices and such links with a warning
    Skip,
    /// Create symbolic links wherever they point, but never write through one; refuse the rest
    KeepLinks,
}

/// One node's share of a folder.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    pub index: u32,
    pub count: u32,
}

/// Who stages a source. That decides how long its files stay, and whether it removes others.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stager {
    /// Its files stay for good, and it removes no other source's.
    #[default]
    Fetch,
    /// It claims its sources until this process ends, and removes those of earlier jobs.
    Job {
        /// The same on all nodes of a job that has several.
        key: Option<String>,
        /// The destination and the source of what only its other roles stage.
        others: Vec<(PathBuf, String)>,
    },
    /// A host of a fleet. Its files stay until it names their source no more.
    Fleet {
        name: String,
        /// The destination and the source of all that it names, in this batch or not.
        others: Vec<(PathBuf, String)>,
    },
}

impl Stager {
    pub(super) fn others(&self) -> &[(PathBuf, String)] {
        match self {
            Self::Fetch => &[],
            Self::Job { others, .. } | Self::Fleet { others, .. } => others,
        }
    }

    pub(super) fn others_mut(&mut self) -> &mut [(PathBuf, String)] {
        match self {
            Self::Fetch => &mut [],
            Self::Job { others, .. } | Self::Fleet { others, .. } => others,
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    /// As the user wrote it, so it may hold a signature or a password.
    pub source: String,
    pub dest: PathBuf,
    pub unpack: Unpack,
    pub sha256: Option<String>,
    pub shard: Option<Shard>,
    /// Its files replace those of the sources before it, and of its own earlier archives.
    pub overlay: bool,
    /// Variables that apply to this source alone, such as `HADOOP_USER_NAME` or `AWS_REGION`.
    pub env: Vec<(String, String)>,
    pub unsafe_entries: UnsafeEntries,
    /// Wait until the data is on the disk, so that it is trusted after a reboot too.
    pub flush: bool,
    /// The shard is for a reader that outlives this process, so no other may replace it.
    pub claims_for_good: bool,
    /// The same for all requests that are staged together.
    pub stager: Stager,
}

impl Request {
    pub fn is_checkout(&self) -> bool {
        self.source.trim_start().starts_with(GIT_PREFIX)
    }

    pub(super) fn is_for_hub_cache(&self) -> bool {
        let scheme = self.source.trim_start().split_once("://").unwrap_or_default().0;
        scheme.eq_ignore_ascii_case("hf") && is_hub_cache_folder(&self.dest)
    }
}

/// What a finished request left in its destination.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Staged {
    /// Changes when the content does, and when files are put back, which undoes what set-up steps
    /// did to them.
    pub fingerprint: String,
}

impl Staged {
    pub(super) fn new(content: impl ToString, copy: Option<&str>) -> Self {
        Self { fingerprint: content.to_string() + copy.unwrap_or_default() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Removal {
    Done,
    /// The destination is in use, is a checkout that may hold the user's work, or is in the hub's
    /// cache. Its files stay.
    Kept {
        reason: String,
    },
}
