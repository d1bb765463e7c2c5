//! The order of staging: list, lock, see what is there already, download the rest, publish.

mod download;
mod ranges;
mod room;
mod together;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytesize::ByteSize;
use indexmap::IndexMap;
use tracing::{info, warn};

use self::together::Others;
use super::dest::{self, Asked, Dest, Part, Wanted, Work, nested, root_of};
use super::fault::{Fallible, Fault, OnDisk};
use super::git;
use super::id::Id;
use super::location::Location;
use super::request::{Request, Staged};
use super::share::Sharing;
use super::source::{Item, Source};
use super::store::Kind;
use super::transfer::Session;
use crate::base::secret::redact_url;

/// How often a source may be found to have changed under the transfer.
const LISTINGS: u32 = 3;

pub fn run(
    session: &Session,
    requests: &[Request],
    sharing: Option<&Arc<Sharing>>,
) -> Fallible<Vec<Staged>> {
    let session = &session.with_agreement(sharing.map(|it| it.clone() as _));
    let others = Others::new(sharing.map(Arc::as_ref));
    let list = |request: &Request| -> Fallible<Option<Arc<Source>>> {
        let location = Location::parse(&request.source)?;
        if matches!(location, Location::Git { .. }) {
            return Ok(None);
        }
        let listed = Source::list(session, request, &location);
        listed.map(Some).map_err(|fault| fault.context(redact_url(&request.source)))
    };
    // A mistake in the last source should not wait for the download of the first.
    let mut sources = requests.iter().map(list).collect::<Fallible<Vec<_>>>()?;
    let mut staged = vec![Staged { fingerprint: String::new() }; requests.len()];
    for asked in group(requests)? {
        let flush = asked.parts.iter().any(|part| part.request.flush);
        let patience = session.with_env(&asked.parts[0].request.env)?.limits.retry_timeout;
        let mut dest = dest::open(&asked.path, flush, patience, || session.check())?;
        dest::merge_inner(&mut dest, &asked)?;
        let (listed, checkouts): (Vec<_>, Vec<_>) =
            asked.parts.iter().cloned().partition(|part| sources[part.index].is_some());
        git::refuse_several(&checkouts)?;
        dest::refuse_other_shards(&dest, &asked)?;
        dest::refuse_to_replace_fetched_checkout(&dest, &asked)?;
        let mut unnamed = dest::unnamed(&dest, &asked)?;
        dest::remove_from_outer(&dest, &asked, &mut unnamed)?;
        // Files go only once their successors have arrived, unless git needs their places.
        dest::remove_unnamed(&mut dest, &mut unnamed, !checkouts.is_empty(), git::reason_to_keep)?;
        dest.record_parts(&asked, &checkouts)?;
        for part in &checkouts {
            let session = session.with_env(&part.request.env)?;
            staged[part.index] = git::stage(&session, &dest, &asked, part)
                .map_err(|fault| fault.context(redact_url(&part.request.source)))?;
        }
        for listing in 1..=LISTINGS {
            let these: Vec<_> =
                listed.iter().filter_map(|part| sources[part.index].take()).collect();
            match bring(session, &mut dest, &asked, &these, &unnamed, &others) {
                Ok(fingerprints) => {
                    for (part, content) in listed.iter().zip(fingerprints) {
                        staged[part.index] = Staged::new(content, dest.copy_of(part.id));
                    }
                    break;
                }
                Err(Fault::Changed) if listing < LISTINGS => {
                    warn!("{} changed while it was read; starting again", names(&these));
                }
                Err(Fault::Changed) => {
                    return Err(Fault::Changed.into_error().context(names(&these)).into());
                }
                Err(fault) if listing < LISTINGS && others.are_suspected() => {
                    warn!("{fault}; fetching it again without other nodes");
                }
                Err(fault) => return Err(fault),
            }
            drop(these);
            for part in &listed {
                sources[part.index] = list(part.request)?;
            }
        }
        for part in checkouts.iter().filter(|_| !listed.is_empty()) {
            let session = session.with_env(&part.request.env)?;
            git::restore_missing(&session, &dest, part)?;
        }
        dest.mark_in_use(&asked);
    }
    Ok(staged)
}

/// Puts together the requests for each destination and for those inside it.
fn group(requests: &[Request]) -> Fallible<Vec<Asked<'_>>> {
    let make = |dest: &Path| std::fs::create_dir_all(dest).and_then(|()| dest.canonicalize());
    let places = requests.iter().map(|request| make(&request.dest).writing(&request.dest));
    let mut places = places.collect::<Fallible<Vec<_>>>()?;
    let others = requests.iter().take(1).flat_map(|request| request.stager.others());
    // A destination that does not exist holds nothing to spare.
    let others = others.filter_map(|(dest, source)| Some((dest.canonicalize().ok()?, source)));
    let others: Vec<_> = others.collect();
    places.extend(others.iter().map(|(place, _)| place.clone()));
    let local = requests.iter().filter_map(|request| Location::parse(&request.source).ok());
    let local: Vec<_> = local.filter_map(|at| at.path()?.canonicalize().ok()).collect();

    let mut groups = IndexMap::<PathBuf, Asked>::new();
    for (index, request) in requests.iter().enumerate() {
        let (root, under) = root_of(&places[index], &places);
        let asked = groups.entry(root.clone()).or_insert_with(|| {
            let spelt = requests.iter().zip(&places).find(|&(_, place)| *place == root);
            let others = others.iter().filter_map(|(place, source)| {
                Part::id_of(source, place.strip_prefix(&root).ok()?).ok()
            });
            let (stager, others) = (&request.stager, others.collect());
            let path = spelt.map_or(&root, |(request, _)| &request.dest).clone();
            let inputs = local.iter().filter_map(|path| path.strip_prefix(&root).ok());
            let inputs = inputs.map(Path::to_owned).collect();
            Asked { path, stager, parts: Vec::new(), others, inputs }
        });
        asked.parts.push(Part { id: Part::id_of(&request.source, &under)?, request, index, under });
    }
    Ok(groups.into_values().collect())
}

fn names(sources: &[Arc<Source>]) -> String {
    sources.iter().map(|source| source.name.as_str()).collect::<Vec<_>>().join(" or ")
}

/// Makes the destination hold these sources, and returns a fingerprint for each.
fn bring(
    session: &Session,
    dest: &mut Dest,
    asked: &Asked,
    sources: &[Arc<Source>],
    unnamed: &HashSet<Id>,
    others: &Others,
) -> Fallible<Vec<Id>> {
    if sources.is_empty() {
        return Ok(Vec::new());
    }
    let (mut wanted, mut fingerprints) = (Wanted::new(), Vec::new());
    for source in sources {
        let items: Vec<_> = source.items().collect();
        fingerprints.push(Id::of(items.iter().map(|item| item.id.0.to_le_bytes())));
        for mut item in items {
            item.id = nested(item.id, &asked.part_of(&item).under);
            wanted.insert(item.id, item);
        }
    }
    let survey = dest::survey(dest, asked, &wanted, unnamed)?;
    if survey.is_current() {
        dest::keep(dest, asked)?;
        let names = names(sources).replace(" or ", " and ");
        info!("{} is up to date with {names}", dest.path.display());
        return Ok(fingerprints);
    }

    let work = Arc::new(Work::open(dest, &wanted)?);
    let download = |source: &Arc<Source>| {
        let is_its_file =
            |item: &&Item| Arc::ptr_eq(&item.source, source) && item.object().kind == Kind::File;
        let count = wanted.values().filter(is_its_file).count();
        let missing = survey.missing().map(|(_, item)| item).filter(is_its_file);
        let missing: Vec<_> = missing.filter(|item| !work.has(item)).cloned().collect();
        let (fetched, reused) = (missing.len(), count - missing.len());
        let total = missing.iter().fold(0, |sum: u64, item| sum.saturating_add(item.size()));
        let report = session.progress.report(format!("fetching {}", source.name), total);
        let objects = Vec::from_iter(missing.iter().map(Item::object));
        let expected = session.block_on(source.retry(|| source.store.expect(&objects)));
        expected.map_err(|fault| fault.context(&source.name))?;
        let from_others = others.download(session, &work, missing)?;
        session.block_on(source.retry(|| source.store.confirm_all(&source.objects)))?;
        let reused = if reused > 0 { format!(", {reused} reused") } else { String::new() };
        let files = if fetched == 1 { "file" } else { "files" };
        let shared = match from_others {
            0 => String::new(),
            bytes => format!(", {} of it from other nodes", ByteSize(bytes)),
        };
        info!("fetched {}: {fetched} {files}, {}{shared}{reused}", source.name, report.finish());
        Ok(())
    };
    let published = room::foresee(&dest.path, &work, survey.missing().map(|(_, item)| item))
        .and_then(|()| sources.iter().try_for_each(download))
        .and_then(|()| dest::publish(dest, &survey, &work));
    // A stop must be prompt; the next run clears up.
    if !matches!(published, Ok(()) | Err(Fault::Cancelled)) {
        dest::discard_unfinished(dest, &wanted);
    }
    published.map(|()| fingerprints)
}
