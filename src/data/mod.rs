//! Staging data in and uploading results out. Knows nothing of clusters.
//!
//! A `store` lists and reads objects. `download` brings each into a hidden work folder, through
//! `archive` if it is one. `dest` decides what is needed, moves it into place and records it.

mod archive;
pub mod aws;
mod buffers;
mod child;
mod dest;
mod download;
mod encoding;
mod fault;
pub mod fetch;
mod folders;
mod git;
mod input;
pub mod limits;
mod location;
mod markers;
mod net;
mod probe;
mod progress;
mod ranges;
mod session;
mod shards;
mod source;
mod stage;
mod store;
mod transfer;
mod upload;
mod xml;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use self::dest::{has_changed, is_destination, setup_notes};
pub use self::net::http_client;
pub use self::probe::Extent;
pub use self::progress::progress;
pub use self::session::let_cancelled_clear_up;
pub use self::upload::{Mail, Occasion, Output, Party, Reach, Stock};
use crate::base::error::Result;
use crate::os::host::Facts;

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

/// Who stages a source. That decides how long its files stay, and whether those of others go.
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
    fn others(&self) -> &[(PathBuf, String)] {
        match self {
            Self::Fetch => &[],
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
        matches!(location::Location::parse(&self.source), Ok(location::Location::Git { .. }))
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
    fn new(content: impl ToString, copy: Option<&str>) -> Self {
        Self { fingerprint: content.to_string() + copy.unwrap_or_default() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Removal {
    Done,
    /// The destination is in use, or is a checkout that may hold the user's work, and stays whole.
    Kept {
        reason: String,
    },
}

/// Stages every request, on threads of its own. Dropping the future cancels the work.
pub async fn stage(requests: &[Request], facts: &Facts) -> Result<Vec<Staged>> {
    if requests.is_empty() {
        return Ok(Vec::new());
    }
    let dests = requests.iter().map(|request| request.dest.clone()).collect();
    let (requests, facts) = (requests.to_vec(), facts.clone());
    let staged = session::detach(move |session| stage::run(session, &requests, &facts)).await?;
    dest::flush_later(dests);
    Ok(staged)
}

/// Checks that a source can be read, and writes nothing. A git repository has no extent.
pub async fn probe(request: &Request, facts: &Facts) -> Result<Option<Extent>> {
    let (request, facts) = (request.clone(), facts.with_env(&request.env));
    let name = crate::base::secret::redact_url(&request.source);
    let probed = session::detach(move |session| probe::run(session, &request, &facts)).await;
    probed.map_err(|error| error.context(name))
}

/// Checks that every output's URL can be written, by writing there.
pub async fn try_outputs(outputs: &[Output], facts: &Facts) -> Result<()> {
    if outputs.is_empty() {
        return Ok(());
    }
    let (outputs, facts) = (outputs.to_vec(), facts.clone());
    session::detach(move |session| upload::try_writing(session, &outputs, &facts)).await
}

/// Notes what each output's folder holds, so that the upload can tell what the job wrote.
pub async fn take_stock(outputs: &mut [Output]) {
    for output in outputs {
        let asked = output.clone();
        let stock = tokio::task::spawn_blocking(move || upload::take_stock(&asked));
        output.before = stock.await.unwrap_or_default();
    }
}

/// Uploads every output together with the other nodes, on threads of its own. Dropping the future
/// cancels the work.
pub async fn upload(
    outputs: &[Output],
    facts: &Facts,
    occasion: Occasion,
    party: Party,
) -> Result<()> {
    let (outputs, facts) = (outputs.to_vec(), facts.clone());
    session::detach(move |session| upload::outputs(session, &outputs, &facts, &occasion, party))
        .await
}

/// Uploads one file, quietly, to exactly `url`. `env` is laid over the variables in `facts`.
pub async fn upload_file(
    file: &Path,
    url: &str,
    env: &[(String, String)],
    facts: &Facts,
) -> Result<()> {
    let (file, url, facts) = (file.to_owned(), url.to_owned(), facts.with_env(env));
    session::detach(move |session| upload::file(session, &file, &url, &facts)).await
}

/// Removes exactly what was staged into `dest`, git checkouts included, and the bookkeeping;
/// then `dest` itself, if that left it empty. Files that were changed are set aside. Blocks.
pub fn remove(dest: &Path) -> Result<Removal> {
    dest::remove(dest).map_err(fault::Fault::into_error)
}

/// Refuses a source that could never work, without asking any server.
pub fn check_url(url: &str) -> Result<()> {
    match location::Location::parse(url)? {
        location::Location::Local(path) if !path.exists() => {
            location::Location::refuse_mistyped(url)
        }
        _ => Ok(()),
    }
}

/// Refuses an output that could never be uploaded, without any I/O.
pub fn check_output(output: &Output) -> Result<()> {
    upload::check(output).map_err(|why| why.context(location::redact_mistyped(&output.url)))
}
