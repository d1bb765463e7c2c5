//! Staging data in and uploading results out. Knows nothing of clusters.
//!
//! A `store` lists and reads objects. `download` brings each into a hidden work folder, through
//! `archive` if it is one. `dest` decides what is needed, moves it into place and records it.

mod archive;
pub mod aws;
mod dest;
mod fault;
pub mod fetch;
mod folders;
mod format;
mod git;
mod id;
mod location;
mod names;
mod net;
mod probe;
mod request;
mod source;
mod stage;
mod store;
mod transfer;
mod upload;
mod xml;

use std::path::Path;

pub use self::dest::{has_changed, is_destination, setup_notes};
pub use self::net::http_client;
pub use self::probe::Extent;
pub use self::request::{Removal, Request, Shard, Staged, Stager, Unpack, UnsafeEntries};
pub use self::transfer::limits;
pub use self::transfer::progress::progress;
use self::transfer::session;
pub use self::transfer::session::let_cancelled_clear_up;
pub use self::upload::{Mail, Occasion, Output, Party, Reach, Stock};
use crate::base::error::Result;
use crate::os::host::Facts;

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
    dest::remove(dest, git::reason_to_keep).map_err(fault::Fault::into_error)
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
