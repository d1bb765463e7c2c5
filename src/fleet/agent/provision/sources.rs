//! Which of a host's sources have to be staged, and what the inventory records of them.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::work::Work;
use crate::base::digest::Digest;
use crate::base::error::{Error, Result};
use crate::data::{self, Request, Shard, Staged, Stager, Unpack};
use crate::fleet::agent::created::Created;
use crate::fleet::agent::folder::StateFile;
use crate::fleet::agent::inventory::Source;
use crate::fleet::agent::owners::{Owner, Owners};
use crate::fleet::agent::run_dir::RunDir;
use crate::fleet::protocol::{Occasion, Provision};
use crate::node::steps::setup;

/// A source that has to be staged.
struct Due<'a> {
    request: &'a Request,
    /// Its fingerprint, if it had arrived before.
    before: Option<String>,
    /// It is present, and is staged again only to find clashes with another in its destination.
    is_present: bool,
}

/// `requests` are the wanted ones, placed.
pub async fn stage(
    work: &mut Work<'_>,
    requests: &[Request],
    wanted: &Provision,
) -> Result<Vec<Staged>> {
    let occasion = wanted.occasion;
    let dropped = no_longer_named(work, requests);
    dropped.iter().try_for_each(|(_, dest)| refuse_if_in_use(work, dest))?;
    let places: BTreeSet<_> = requests.iter().map(|request| place(&request.dest)).collect();
    let changed: Vec<_> = places.into_iter().filter(|at| data::has_changed(at)).collect();
    changed.iter().try_for_each(|dest| refuse_if_in_use(work, dest))?;
    let due = due_sources(work, requests, &dropped, &changed, occasion);
    if !due.is_empty() {
        let batch: Vec<_> = due.iter().map(|due| durable(work, due.request, requests)).collect();
        note_start(work, &due, requests)?;
        let client = data::Client::new(&work.facts()?, wanted.limits);
        for (due, staged) in due.iter().zip(client.stage(&batch).await?) {
            note_arrival(work, due, staged, occasion);
        }
        dropped.iter().for_each(|(key, _)| _ = work.inventory.data.remove(key));
        work.inventory.save(work.folder)?;
    }
    let fingerprints = requests.iter().filter_map(|request| fingerprint(work, request));
    Ok(fingerprints.map(|fingerprint| Staged { fingerprint }).collect())
}

fn fingerprint(work: &Work, request: &Request) -> Option<String> {
    work.inventory.data.get(&key_of(request))?.fingerprint.clone()
}

/// The key and the place of each source that is in one of these destinations and is not
/// named any more. Staging the others removes its files.
fn no_longer_named(work: &Work, requests: &[Request]) -> Vec<(String, PathBuf)> {
    let keys: Vec<_> = requests.iter().map(key_of).collect();
    let places: Vec<_> = requests.iter().map(|request| place(&request.dest)).collect();
    let others = work.inventory.data.iter().filter(|(key, _)| !keys.contains(key));
    let present = others.filter(|(_, source)| source.fingerprint.is_some());
    let present = present.map(|(key, source)| (key.clone(), place(&source.dest)));
    present.filter(|(_, at)| places.contains(at)).collect()
}

/// A run's nodes stage nothing themselves, so only the fleet knows that they read this.
fn refuse_if_in_use(work: &Work, at: &Path) -> Result<()> {
    let reads_it = |owner: &Owner| {
        owner.uses.iter().flat_map(|uses| &uses.dests).any(|dest| place(dest) == at)
    };
    let Some(job) = Owners::running(work.folder, |owner| owner.is_none_or(reads_it))? else {
        return Ok(());
    };
    let message = format!("the running job `{job}` reads other data in {}", at.display());
    Err(Error::settings(message)
        .hint("wait for it or stop it, or give this job its own destination or `dir`"))
}

fn due_sources<'a>(
    work: &Work,
    requests: &'a [Request],
    dropped: &[(String, PathBuf)],
    changed: &[PathBuf],
    occasion: Occasion,
) -> Vec<Due<'a>> {
    let is_needed = |request: &Request| {
        occasion == Occasion::Update
            || fingerprint(work, request).is_none()
            || !has_files(&request.dest)
            || (changed.contains(&place(&request.dest)) && !request.is_checkout())
    };
    let needed = requests.iter().filter(|r| is_needed(r)).map(|r| place(&r.dest));
    let busy: Vec<_> = needed.chain(dropped.iter().map(|(_, at)| at.clone())).collect();
    let due = |request: &'a Request| {
        let is_present = !is_needed(request);
        let is_due =
            !is_present || (!request.is_checkout() && busy.contains(&place(&request.dest)));
        is_due.then(|| Due { request, before: fingerprint(work, request), is_present })
    };
    requests.iter().filter_map(due).collect()
}

/// The inventory lists the data as present even after a reboot, so it is flushed and claimed.
fn durable(work: &Work, request: &Request, all: &[Request]) -> Request {
    let mut finished = work.inventory.data.values().filter(|source| source.fingerprint.is_some());
    // A host may change its own shard, as when the job gains a host, but not under a running job.
    let is_ours_to_change = finished.any(|source| place(&source.dest) == place(&request.dest))
        && RunDir::running(work.folder).next().is_none();
    let others = all.iter().map(|other| (other.dest.clone(), other.source.clone())).collect();
    let stager = Stager::Fleet { name: work.scope(), others };
    Request { flush: true, claims_for_good: !is_ours_to_change, stager, ..request.clone() }
}

/// Records the sources first, so that `delete` also finds what an interrupted download left.
fn note_start(work: &mut Work, due: &[Due], requests: &[Request]) -> Result<()> {
    let keys: Vec<_> = requests.iter().map(key_of).collect();
    let mut created = Created::load(work.folder)?;
    for Due { request, .. } in due.iter().filter(|due| !due.is_present) {
        let dest = request.dest.clone();
        created.expect_folder(&Path::new(".").join(&dest));
        let is_here = |source: &Source| place(&source.dest) == place(&dest);
        if !work.inventory.data.values().any(is_here) && data::is_destination(&dest) {
            work.inventory.shared.insert(dest.clone());
        }
        // What another source once left there may now be replaced.
        let others = work.inventory.data.iter_mut().filter(|(key, _)| !keys.contains(key));
        others.filter(|(_, s)| is_here(s)).for_each(|(_, s)| s.fingerprint = None);
        work.inventory.data.insert(key_of(request), Source { dest, fingerprint: None });
    }
    created.save(work.folder)?;
    work.inventory.save(work.folder)
}

fn note_arrival(work: &mut Work, due: &Due, Staged { fingerprint }: Staged, occasion: Occasion) {
    let dest = due.request.dest.clone();
    if due.before.as_ref() != Some(&fingerprint) {
        let verb = match due.before {
            None => "fetched",
            Some(_) if occasion != Occasion::Update && !due.is_present => "restored",
            Some(_) => "updated",
        };
        work.changes.push(format!("{verb} {}", dest.display()));
    }
    let source = Source { dest, fingerprint: Some(fingerprint) };
    work.inventory.data.insert(key_of(due.request), source);
}

/// A path that is the same for every spelling of the folder.
pub fn place(dest: &Path) -> PathBuf {
    dest.canonicalize().or_else(|_| std::path::absolute(dest)).unwrap_or_else(|_| dest.to_owned())
}

fn has_files(dest: &Path) -> bool {
    let mut entries = std::fs::read_dir(dest).into_iter().flatten().flatten();
    entries.any(|entry| !setup::is_incidental(entry.file_name().as_bytes()))
}

/// Hosts store it, so a change to any of this text makes users fetch their data again.
fn key_of(Request { source, dest, unpack, sha256, shard, .. }: &Request) -> String {
    let unpack = match unpack {
        Unpack::Auto => "Auto",
        Unpack::Always => "Always",
        Unpack::Never => "Never",
    };
    let sha256 = sha256.as_ref().map_or("None".into(), |hex| format!("Some(\"{hex}\")"));
    let shard = shard.map_or("None".into(), |Shard { index, count }| {
        format!("Some(Shard {{ index: {index}, count: {count} }})")
    });
    let options = format!("{unpack} {sha256} {shard}");
    Digest::of([source.as_bytes(), dest.as_os_str().as_bytes(), options.as_bytes()])
}
