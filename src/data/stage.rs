//! The order of staging: list, lock, see what is there already, download the rest, publish.

use std::path::PathBuf;
use std::sync::Arc;

use indexmap::IndexMap;
use tracing::{info, warn};

use super::dest::Dest;
use super::fault::{Attempt, Fault, OnDisk};
use super::limits::Limits;
use super::location::Location;
use super::session::Session;
use super::source::{Id, Item, Source};
use super::store::Kind;
use super::transfer::retry;
use super::{Request, Staged, download, git};
use crate::host::Facts;
use crate::secret::redact_url;

/// How often a source may be found to have changed under the transfer.
const LISTINGS: u32 = 3;

pub fn run(session: &Session, requests: &[Request], facts: &Facts) -> Attempt<Vec<Staged>> {
    let list = |request: &Request| -> Attempt<Option<Arc<Source>>> {
        let location = Location::parse(&request.source)?;
        if matches!(location, Location::Git { .. }) {
            return Ok(None);
        }
        let listed = Source::list(session, request, &location, &facts.with_env(&request.env));
        listed.map(Some).map_err(|fault| fault.context(redact_url(&request.source)))
    };
    // A mistake in the last source should not wait for the download of the first.
    let mut sources = requests.iter().map(list).collect::<Attempt<Vec<_>>>()?;
    let mut by_dest = IndexMap::<PathBuf, Vec<usize>>::new();
    for (index, request) in requests.iter().enumerate() {
        std::fs::create_dir_all(&request.dest).writing(&request.dest)?;
        by_dest.entry(request.dest.canonicalize().writing(&request.dest)?).or_default().push(index);
    }

    let mut staged = vec![Staged { fingerprint: String::new() }; requests.len()];
    for indices in by_dest.into_values() {
        let first = &requests[indices[0]];
        let flush = indices.iter().any(|&index| requests[index].flush);
        let limits = Limits::from(&facts.with_env(&first.env))?;
        let dest = Dest::lock(session, &first.dest, flush, limits.retry_timeout)?;
        let (listed, checkouts): (Vec<_>, Vec<_>) =
            indices.into_iter().partition(|&index| sources[index].is_some());
        git::refuse_several(checkouts.len(), &first.dest)?;
        for index in checkouts {
            let request = &requests[index];
            staged[index].fingerprint =
                git::stage(session, &dest, request, &facts.with_env(&request.env))
                    .map_err(|fault| fault.context(redact_url(&request.source)))?;
        }
        for listing in 1..=LISTINGS {
            let these: Vec<_> = listed.iter().filter_map(|&index| sources[index].take()).collect();
            match bring(session, &dest, &these) {
                Ok(fingerprints) => {
                    for (&index, fingerprint) in listed.iter().zip(fingerprints) {
                        staged[index].fingerprint = fingerprint.to_string();
                    }
                    break;
                }
                Err(Fault::Changed) if listing < LISTINGS => {
                    warn!("{} changed while it was read; starting again", names(&these));
                }
                Err(Fault::Changed) => {
                    return Err(Fault::Changed.into_error().context(names(&these)).into());
                }
                Err(fault) => return Err(fault),
            }
            drop(these);
            for &index in &listed {
                sources[index] = list(&requests[index])?;
            }
        }
    }
    Ok(staged)
}

fn names(sources: &[Arc<Source>]) -> String {
    sources.iter().map(|source| source.name.as_str()).collect::<Vec<_>>().join(" or ")
}

/// Makes the destination hold these sources, and returns a fingerprint for each.
fn bring(session: &Session, dest: &Dest, sources: &[Arc<Source>]) -> Attempt<Vec<Id>> {
    if sources.is_empty() {
        return Ok(Vec::new());
    }
    let (mut wanted, mut fingerprints) = (IndexMap::<Id, Item>::new(), Vec::new());
    for source in sources {
        let items: Vec<_> = source.items().collect();
        fingerprints.push(Id::of(items.iter().map(|item| item.id.0.to_le_bytes())));
        wanted.extend(items.into_iter().map(|item| (item.id, item)));
    }
    dest.claim_shards(sources)?;
    let survey = dest.survey(session, sources, &wanted)?;
    if survey.is_current() {
        dest.keep(&survey)?;
        info!(
            "{} is up to date with {}",
            dest.path.display(),
            names(sources).replace(" or ", " and ")
        );
        return Ok(fingerprints);
    }

    let work = Arc::new(dest.work(&wanted)?);
    let downloaded = sources.iter().try_for_each(|source| {
        let files = wanted.values().enumerate().filter(|(_, item)| {
            Arc::ptr_eq(&item.source, source) && item.object().kind == Kind::File
        });
        let count = files.clone().count();
        let missing = files.filter(|&(index, item)| !survey.has(index) && !work.has(item));
        let missing: Vec<_> = missing.map(|(_, item)| item.clone()).collect();
        let (fetched, reused) = (missing.len(), count - missing.len());
        let total = missing.iter().fold(0, |sum: u64, item| sum.saturating_add(item.size()));
        let report = session.progress.report(format!("fetching {}", source.name), total);
        session.block_on(source.expect(&missing, &session.progress))?;
        download::run(session, &work, missing)?;
        let confirm = || source.store.confirm_all(&source.objects);
        session.block_on(retry(&source.name, &source.limits, &session.progress, confirm))?;
        let reused = if reused > 0 { format!(", {reused} reused") } else { String::new() };
        let files = if fetched == 1 { "file" } else { "files" };
        info!("fetched {}: {fetched} {files}, {}{reused}", source.name, report.finish());
        Ok(())
    });
    match downloaded {
        Ok(()) => dest.publish(session, &work, &survey, sources, &wanted)?,
        // A stop must be prompt; the next run clears up.
        Err(Fault::Cancelled) => return Err(Fault::Cancelled),
        Err(fault) => {
            dest.discard_unfinished(&wanted);
            return Err(fault);
        }
    }
    Ok(fingerprints)
}
