//! Which of a host's sources have to be staged, and the ledger's account of them.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::Work;
use crate::base::digest::Digest;
use crate::base::error::{Error, Result};
use crate::data::{self, Request, Staged, Stager};
use crate::fleet::agent::ledger::{Made, Source};
use crate::fleet::agent::owners::{Owner, Owners};
use crate::fleet::agent::runs::RunDir;
use crate::fleet::protocol::Occasion;
use crate::node::steps::setup;
use crate::os::host::Facts;

/// A source that is to be asked.
struct Due<'a> {
    request: &'a Request,
    /// Its fingerprint, if it had arrived before.
    before: Option<String>,
    /// It is there, and is staged again only with another in its destination, to find clashes.
    is_company: bool,
}

impl Work<'_> {
    pub(super) async fn stage(
        &mut self,
        requests: &[Request],
        occasion: Occasion,
    ) -> Result<Vec<Staged>> {
        let dropped = self.dropped(requests);
        dropped.iter().try_for_each(|(_, dest)| self.refuse_if_in_use(dest))?;
        let places: BTreeSet<_> = requests.iter().map(|request| place(&request.dest)).collect();
        let changed: Vec<_> = places.into_iter().filter(|at| data::has_changed(at)).collect();
        changed.iter().try_for_each(|dest| self.refuse_if_in_use(dest))?;
        let due = self.due(requests, &dropped, &changed, occasion);
        if !due.is_empty() {
            let batch: Vec<_> = due.iter().map(|due| self.lasting(due.request, requests)).collect();
            self.announce(&due, requests)?;
            let facts = Facts::probe().with_env(&self.variables()?);
            for (due, staged) in due.iter().zip(data::stage(&batch, &facts).await?) {
                self.note_arrival(due, staged, occasion);
            }
            dropped.iter().for_each(|(key, _)| _ = self.ledger.data.remove(key));
            self.ledger.save(self.folder)?;
        }
        let fingerprints = requests.iter().filter_map(|request| self.fingerprint(request));
        Ok(fingerprints.map(|fingerprint| Staged { fingerprint }).collect())
    }

    fn fingerprint(&self, request: &Request) -> Option<String> {
        self.ledger.data.get(&key_of(request))?.fingerprint.clone()
    }

    /// The key and the place of each source that is in one of these destinations and is not
    /// named any more. Staging the others removes its files.
    fn dropped(&self, requests: &[Request]) -> Vec<(String, PathBuf)> {
        let keys: Vec<_> = requests.iter().map(key_of).collect();
        let places: Vec<_> = requests.iter().map(|request| place(&request.dest)).collect();
        let others = self.ledger.data.iter().filter(|(key, _)| !keys.contains(key));
        let present = others.filter(|(_, source)| source.fingerprint.is_some());
        let present = present.map(|(key, source)| (key.clone(), place(&source.dest)));
        present.filter(|(_, at)| places.contains(at)).collect()
    }

    /// A run's nodes stage nothing themselves, so only the fleet knows that they read this.
    fn refuse_if_in_use(&self, at: &Path) -> Result<()> {
        let reads_it = |owner: &Owner| {
            owner.uses.iter().flat_map(|uses| &uses.dests).any(|dest| place(dest) == at)
        };
        let Some(job) = Owners::running(self.folder, |owner| owner.is_none_or(reads_it))? else {
            return Ok(());
        };
        let message = format!("the running job `{job}` reads other data in {}", at.display());
        Err(Error::settings(message)
            .hint("wait for it or stop it, or give this job its own destination or `dir`"))
    }

    fn due<'a>(
        &self,
        requests: &'a [Request],
        dropped: &[(String, PathBuf)],
        changed: &[PathBuf],
        occasion: Occasion,
    ) -> Vec<Due<'a>> {
        let is_needed = |request: &Request| {
            occasion == Occasion::Update
                || self.fingerprint(request).is_none()
                || !has_files(&request.dest)
                || (changed.contains(&place(&request.dest)) && !request.is_checkout())
        };
        let needed = requests.iter().filter(|r| is_needed(r)).map(|r| place(&r.dest));
        let busy: Vec<_> = needed.chain(dropped.iter().map(|(_, at)| at.clone())).collect();
        let due = |request: &'a Request| {
            let is_company = !is_needed(request);
            let is_due =
                !is_company || (!request.is_checkout() && busy.contains(&place(&request.dest)));
            is_due.then(|| Due { request, before: self.fingerprint(request), is_company })
        };
        requests.iter().filter_map(due).collect()
    }

    /// The ledger will vouch for it after a reboot too, and to jobs that start much later.
    fn lasting(&self, request: &Request, all: &[Request]) -> Request {
        let mut finished = self.ledger.data.values().filter(|source| source.fingerprint.is_some());
        // A host may change its own shard, as when the job gains a host, but not under a running job.
        let is_ours_to_change = finished.any(|source| place(&source.dest) == place(&request.dest))
            && RunDir::running(self.folder).next().is_none();
        let others = all.iter().map(|other| (other.dest.clone(), other.source.clone())).collect();
        let stager = Stager::Fleet { name: self.scope(), others };
        Request { flush: true, claims_for_good: !is_ours_to_change, stager, ..request.clone() }
    }

    /// Before the work, so that `delete` also finds what an interrupted one left.
    fn announce(&mut self, due: &[Due], requests: &[Request]) -> Result<()> {
        let keys: Vec<_> = requests.iter().map(key_of).collect();
        let mut made = Made::load(self.folder)?;
        for Due { request, .. } in due.iter().filter(|due| !due.is_company) {
            let dest = request.dest.clone();
            made.expect_folder(&Path::new(".").join(&dest));
            let is_here = |source: &Source| place(&source.dest) == place(&dest);
            if !self.ledger.data.values().any(is_here) && data::is_destination(&dest) {
                self.ledger.shared.insert(dest.clone());
            }
            // What another source once left there may now be replaced.
            let others = self.ledger.data.iter_mut().filter(|(key, _)| !keys.contains(key));
            others.filter(|(_, s)| is_here(s)).for_each(|(_, s)| s.fingerprint = None);
            self.ledger.data.insert(key_of(request), Source { dest, fingerprint: None });
        }
        made.save(self.folder)?;
        self.ledger.save(self.folder)
    }

    fn note_arrival(&mut self, due: &Due, Staged { fingerprint }: Staged, occasion: Occasion) {
        let dest = due.request.dest.clone();
        if due.before.as_ref() != Some(&fingerprint) {
            let verb = match due.before {
                None => "fetched",
                Some(_) if occasion != Occasion::Update && !due.is_company => "restored",
                Some(_) => "updated",
            };
            self.changes.push(format!("{verb} {}", dest.display()));
        }
        self.ledger
            .data
            .insert(key_of(due.request), Source { dest, fingerprint: Some(fingerprint) });
    }
}

/// The same for every spelling of a folder.
pub fn place(dest: &Path) -> PathBuf {
    dest.canonicalize().or_else(|_| std::path::absolute(dest)).unwrap_or_else(|_| dest.to_owned())
}

fn has_files(dest: &Path) -> bool {
    let mut entries = std::fs::read_dir(dest).into_iter().flatten().flatten();
    entries.any(|entry| !setup::is_incidental(entry.file_name().as_bytes()))
}

fn key_of(request: &Request) -> String {
    let Request { source, dest, unpack, sha256, shard, .. } = request;
    let options = format!("{unpack:?} {sha256:?} {shard:?}");
    Digest::of([source.as_bytes(), dest.as_os_str().as_bytes(), options.as_bytes()])
}
