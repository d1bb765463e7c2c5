//! Tells the user what became of one folder's files.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use tracing::{info, warn};

use super::messages::{Name, path_of};
use super::output::Output;
use crate::base::secret::redact_url;
use crate::data::fault::{Fallible, Fault, shown};
use crate::data::target::Target;
use crate::data::transfer::Report;

/// How many files one message names.
const NAMED: usize = 10;

pub fn failing(output: &Output) -> String {
    format!("cannot upload {} to {}", output.dir.display(), redact_url(&output.url))
}

#[derive(Default)]
pub struct Summary {
    report: Option<Report>,
    is_shared: bool,
    sent: HashSet<Name>,
    unchanged: HashSet<Name>,
    unchanged_bytes: u64,
    beside: BTreeSet<PathBuf>,
    pub unconfirmed: BTreeSet<PathBuf>,
    pub replaced_in: BTreeSet<PathBuf>,
    pub detours: BTreeSet<PathBuf>,
    pub failed: BTreeMap<PathBuf, Fault>,
}

impl Summary {
    /// A second pass goes on with the first one's figures, and tries its failures again.
    pub fn open(&mut self, target: &Target, bytes: u64, is_shared: bool) {
        let doing = format!("uploading to {}", target.name);
        self.report.get_or_insert_with(|| target.session.progress.report(doing, bytes));
        self.is_shared = is_shared;
        self.failed.clear();
    }

    pub fn sent(&mut self, name: &Name, to: &Path) {
        self.unchanged.remove(name);
        self.sent.insert(name.clone());
        if to.file_name() != path_of(name).file_name()
            && to.extension() != Some("unconfirmed".as_ref())
        {
            self.beside.insert(to.to_owned());
        }
    }

    pub fn unchanged(&mut self, target: &Target, name: &Name, bytes: u64) {
        if !self.sent.contains(name) && self.unchanged.insert(name.clone()) {
            self.unchanged_bytes += bytes;
            target.session.progress.add(bytes);
        }
    }

    pub fn close(&mut self, output: &Output, target: &Target) {
        let url = &target.name;
        let Some(report) = self.report.take() else { return };
        target.session.progress.undo(self.unchanged_bytes);
        let (dir, sent, figures) = (output.dir.display(), self.sent.len(), report.finish());
        let files = if sent == 1 { "file" } else { "files" };
        match self.unchanged.len() {
            0 if sent == 0 && self.is_shared => {
                info!("{dir} is shared, and another node uploaded it")
            }
            0 if sent == 0 && !self.failed.is_empty() => {}
            0 => info!("uploaded {dir} to {url}: {sent} {files}, {figures}"),
            same => info!("uploaded {dir} to {url}: {sent} {files}, {figures}, {same} unchanged"),
        }
        if !self.beside.is_empty() {
            info!("other bytes hold the same path, so this node's are in {}", list(&self.beside));
        }
        if !self.replaced_in.is_empty() {
            info!("the copies that were replaced are in {} in {url}", list(&self.replaced_in));
        }
        if !self.detours.is_empty() {
            let folders = list(&self.detours);
            warn!(
                "what lies in {url} could not safely be replaced, so some files went to {folders} there"
            );
        }
        if !self.unconfirmed.is_empty() {
            warn!(
                "a part of the save may be missing, so {} got the ending `.unconfirmed` in {url}; \
                 if the save is whole, take the ending off",
                list(&self.unconfirmed)
            );
        }
    }

    pub fn result(self, output: &Output) -> Fallible<()> {
        let (untried, tried): (BTreeMap<_, _>, BTreeMap<_, _>) =
            self.failed.into_iter().partition(|(_, fault)| matches!(fault, Fault::Cancelled));
        let names = list(tried.keys().chain(untried.keys()));
        let mut tried = tried.into_iter().map(|(name, fault)| (name, fault.into_error()));
        let Some((_, first)) = tried.next() else { return Ok(()) };
        tried.for_each(|(name, error)| warn!("cannot upload {}: {}", shown(&name), error.message));
        Err(first.context(names).context(failing(output)).into())
    }
}

fn list<'p>(names: impl IntoIterator<Item = &'p PathBuf>) -> String {
    let mut names = names.into_iter();
    let shown =
        |name: &PathBuf| shown(if name.as_os_str().is_empty() { Path::new(".") } else { name });
    let first = Vec::from_iter(names.by_ref().take(NAMED).map(shown)).join(", ");
    match names.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
