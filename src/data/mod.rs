//! Staging data in and uploading results out. Knows nothing of clusters.
//!
//! A `Client` runs the operations, on what `transfer` provides. A `store` lists, reads and writes
//! objects, and `source` reads them across failures. `stage` brings each into a hidden work folder,
//! through `archive` if it is one; `dest` moves it into place and records it.

mod archive;
pub mod aws;
pub mod checkpoint;
mod client;
mod dest;
mod fault;
pub mod fetch;
mod folders;
mod format;
mod generation;
mod git;
mod id;
mod location;
mod names;
mod net;
mod notes;
mod probe;
mod request;
mod share;
mod source;
mod stage;
mod store;
mod target;
mod transfer;
mod upload;
mod vault;
mod xml;

use std::path::Path;

pub use self::client::Client;
pub use self::dest::{has_changed, is_destination, is_other_shard, setup_notes};
pub use self::folders::Moment;
use self::location::Location;
pub use self::net::http_client;
pub use self::notes::PeerEvent;
pub use self::request::{Removal, Request, Shard, Staged, Stager, Unpack, UnsafeEntries};
pub use self::share::{Route, SharingSetup};
pub use self::store::hub::placed;
pub use self::transfer::engine::let_cancelled_clear_up;
pub use self::transfer::limits::{DEFAULT_RETRY_TIMEOUT, LimitSettings};
pub use self::upload::{Baseline, Output, Peers, Reach, UploadContext, record_baselines};
use crate::base::error::Result;

/// Removes exactly what was staged into `dest`, git checkouts included, and the bookkeeping;
/// then `dest` itself, if that left it empty. Files that were changed are set aside. Blocks.
pub fn remove(dest: &Path) -> Result<Removal> {
    dest::remove(dest, git::reason_to_keep).map_err(fault::Fault::into_error)
}

/// Refuses a source that could never work, without asking any server.
pub fn check_url(url: &str) -> Result<()> {
    match Location::parse(url)? {
        Location::Local(path) if !path.exists() => Location::refuse_mistyped(url),
        _ => Ok(()),
    }
}

/// Refuses an output that could never be uploaded, without any I/O.
pub fn check_output(output: &Output) -> Result<()> {
    upload::check(output).map_err(|why| why.context(location::redact_mistyped(&output.url)))
}
