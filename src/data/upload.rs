//! Copies results to a store.

use std::cmp::Reverse;
use std::path::Path;

use futures::StreamExt;
use tracing::{info, warn};

use super::Output;
use super::fault::{Attempt, Fault, OnDisk, shown};
use super::limits::Limits;
use super::location::Location;
use super::session::Session;
use super::store::{self, Kind, Purpose, local};
use super::transfer::retry;
use crate::error::{Error, ErrorKind};
use crate::host::Facts;
use crate::secret::redact_url;

const FILES_AT_ONCE: usize = 16;

pub fn check(output: &Output) -> Result<(), Error> {
    match Location::parse(&output.url)? {
        Location::Http(_) | Location::Git { .. } => Err(store::read_only()),
        to @ Location::Local(_)
            if to.identity() == Location::Local(output.dir.clone()).identity() =>
        {
            Err(Error::settings("a folder cannot be uploaded to itself")
                .hint("give another URL, or drop the output"))
        }
        _ => Ok(()),
    }
}

/// Tries every output, even after one has failed: this may be the last chance to save them.
pub fn outputs(session: &Session, outputs: &[Output], facts: &Facts) -> Attempt<()> {
    let results = outputs.iter().map(|output| {
        let doing =
            format!("cannot upload {} to {}", output.dir.display(), redact_url(&output.url));
        folder(session, output, &facts.with_env(&output.env)).map_err(|fault| fault.context(doing))
    });
    results.fold(Ok(()), Result::and)
}

pub fn file(session: &Session, file: &Path, url: &str, facts: &Facts) -> Attempt<()> {
    let (limits, name) = (Limits::from(facts)?, redact_url(url));
    let store = store::open(&Location::parse(url)?, Purpose::Upload, facts, limits)?;
    let put = || store.put(file, Path::new(""), &session.progress);
    let result = session.block_on(retry(&name, &limits, &session.progress, put));
    result.map_err(|fault| fault.context(format!("cannot upload to {name}")))
}

fn folder(session: &Session, output: &Output, facts: &Facts) -> Attempt<()> {
    let (limits, name) = (Limits::from(facts)?, redact_url(&output.url));
    let location = Location::parse(&output.url)?;
    let store = store::open(&location, Purpose::Upload, facts, limits)?;
    if !output.dir.try_exists().reading(&output.dir)? {
        warn!("{} does not exist, so nothing is uploaded to {name}", output.dir.display());
        return Ok(());
    }
    let target = if let Location::Local(path) = &location { Some(path.as_path()) } else { None };
    let (root, mut files) = match output.dir.is_dir() {
        true => (&*output.dir, local::walk(&output.dir, target, local::Links::Follow)?),
        false => (output.dir.parent().unwrap_or(Path::new("")), vec![local::single(&output.dir)?]),
    };
    files.retain(|file| file.kind == Kind::File);
    // If the grace period runs out, the latest checkpoint should be what got through.
    files.sort_by_key(|file| Reverse(file.time.map(|time| (time.seconds, time.nanos))));
    let total = files.iter().filter_map(|file| file.size).sum();
    let report = session.progress.report(format!("uploading to {name}"), total);

    let (store, name, progress) = (&*store, &name, &session.progress);
    session.block_on(async {
        if retry(name, &limits, progress, || store.put_all(root, &files, progress)).await? {
            return Ok(());
        }
        let puts = futures::stream::iter(&files).map(|file| async move {
            let path = root.join(&file.name);
            let put =
                retry(name, &limits, progress, || store.put(&path, &file.name, progress)).await;
            put.map_err(|fault| fault.context(shown(&file.name)))
        });
        let (mut puts, mut result) =
            (puts.buffer_unordered(FILES_AT_ONCE.min(limits.connections)), Ok(()));
        while let Some(put) = puts.next().await {
            // A file that cannot be read should not cost the others; an outage would fail them all.
            let outage =
                matches!(&put, Err(Fault::Fatal(error)) if error.kind == ErrorKind::Infrastructure);
            result = result.and(put);
            if outage {
                break;
            }
        }
        result
    })?;
    let count = if files.len() == 1 { "1 file".into() } else { format!("{} files", files.len()) };
    info!("uploaded {} to {name}: {count}, {}", output.dir.display(), report.finish());
    Ok(())
}
