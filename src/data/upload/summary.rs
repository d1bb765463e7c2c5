//! Tells the user what became of one folder's files.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use tracing::{info, warn};

use super::messages::{Name, path_of};
use super::output::Output;
use super::target::Target;
use crate::base::secret::redact_url;
use crate::data::fault::{Fallible, Fault, shown};
use crate::data::transfer::Report;

/// How many files one message names.
const NAMED: usize = 10;

pub fn failing(output: &Output) -> String {
    format!("cannot upload {} to {}", output.dir.display(), redact_url(&output.url))
}

pub struct Summary<'a> {
    output: &'a Output,
    target: &'a Target,
    record: RefCell<Record>,
}

#[derive(Default)]
struct Record {
    report: Option<Report>,
    is_shared: bool,
    sent: HashSet<Name>,
    unchanged: HashSet<Name>,
    unchanged_bytes: u64,
    beside: BTreeSet<PathBuf>,
    unconfirmed: BTreeSet<PathBuf>,
    replaced_in: BTreeSet<PathBuf>,
    detours: BTreeSet<PathBuf>,
    failed: BTreeMap<PathBuf, Fault>,
}

impl<'a> Summary<'a> {
    pub fn new(output: &'a Output, target: &'a Target) -> Self {
        Self { output, target, record: RefCell::default() }
    }

    /// A second pass goes on with the first one's figures, and tries its failures again.
    pub fn open(&self, bytes: u64, is_shared: bool) {
        let record = &mut *self.record.borrow_mut();
        let doing = format!("uploading to {}", self.target.name);
        record.report.get_or_insert_with(|| self.target.session.progress.report(doing, bytes));
        record.is_shared = is_shared;
        record.failed.clear();
    }

    pub fn sent(&self, name: &Name, to: &Path) {
        let record = &mut *self.record.borrow_mut();
        record.unchanged.remove(name);
        record.sent.insert(name.clone());
        if to.file_name() != path_of(name).file_name()
            && to.extension() != Some("unconfirmed".as_ref())
        {
            record.beside.insert(to.to_owned());
        }
    }

    pub fn unchanged(&self, name: &Name, bytes: u64) {
        let record = &mut *self.record.borrow_mut();
        if !record.sent.contains(name) && record.unchanged.insert(name.clone()) {
            record.unchanged_bytes += bytes;
            self.target.session.progress.add(bytes);
        }
    }

    pub fn set_aside(&self, folder: &Path) {
        self.record.borrow_mut().replaced_in.insert(folder.to_owned());
    }

    pub fn detoured(&self, folder: &Path) {
        self.record.borrow_mut().detours.insert(folder.to_owned());
    }

    pub fn unconfirmed(&self, marker: &Path) {
        self.record.borrow_mut().unconfirmed.insert(marker.to_owned());
    }

    pub fn failed(&self, name: &Path, fault: Fault) {
        self.record.borrow_mut().failed.insert(name.to_owned(), fault);
    }

    pub fn close(&self) {
        let (record, url) = (&mut *self.record.borrow_mut(), &self.target.name);
        let Some(report) = record.report.take() else { return };
        self.target.session.progress.undo(record.unchanged_bytes);
        let (dir, sent, figures) = (self.output.dir.display(), record.sent.len(), report.finish());
        let files = if sent == 1 { "file" } else { "files" };
        match record.unchanged.len() {
            0 if sent == 0 && record.is_shared => {
                info!("{dir} is shared, and another node uploaded it")
            }
            0 if sent == 0 && !record.failed.is_empty() => {}
            0 => info!("uploaded {dir} to {url}: {sent} {files}, {figures}"),
            same => info!("uploaded {dir} to {url}: {sent} {files}, {figures}, {same} unchanged"),
        }
        if !record.beside.is_empty() {
            info!("other bytes hold the same path, so this node's are in {}", list(&record.beside));
        }
        if !record.replaced_in.is_empty() {
            info!("the copies that were replaced are in {} in {url}", list(&record.replaced_in));
        }
        if !record.detours.is_empty() {
            let folders = list(&record.detours);
            warn!(
                "what lies in {url} could not safely be replaced, so some files went to {folders} there"
            );
        }
        if !record.unconfirmed.is_empty() {
            warn!(
                "a part of the save may be missing, so {} got the ending `.unconfirmed` in {url}; \
                 if the save is whole, take the ending off",
                list(&record.unconfirmed)
            );
        }
    }

    pub fn result(&self) -> Fallible<()> {
        let failed = std::mem::take(&mut self.record.borrow_mut().failed);
        let (untried, tried): (BTreeMap<_, _>, BTreeMap<_, _>) =
            failed.into_iter().partition(|(_, fault)| matches!(fault, Fault::Cancelled));
        let names = list(tried.keys().chain(untried.keys()));
        let mut tried = tried.into_iter().map(|(name, fault)| (name, fault.into_error()));
        let Some((_, first)) = tried.next() else { return Ok(()) };
        tried.for_each(|(name, error)| warn!("cannot upload {}: {}", shown(&name), error.message));
        Err(first.context(names).context(failing(self.output)).into())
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
