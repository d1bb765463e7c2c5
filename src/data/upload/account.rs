//! Tells the user what became of one folder's files.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use tracing::{info, warn};

use super::Output;
use super::shipping::Shipping;
use super::talk::{Name, path_of};
use crate::base::secret::redact_url;
use crate::data::fault::{Fallible, Fault, shown};
use crate::data::transfer::progress::Report;

/// How many files one message names.
const NAMED: usize = 10;

pub fn failing(output: &Output) -> String {
    format!("cannot upload {} to {}", output.dir.display(), redact_url(&output.url))
}

pub struct Account<'a> {
    output: &'a Output,
    shipping: &'a Shipping,
    books: RefCell<Books>,
}

#[derive(Default)]
struct Books {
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

impl<'a> Account<'a> {
    pub fn new(output: &'a Output, shipping: &'a Shipping) -> Self {
        Self { output, shipping, books: RefCell::default() }
    }

    /// A second pass goes on with the first one's figures, and tries its failures again.
    pub fn open(&self, bytes: u64, is_shared: bool) {
        let books = &mut *self.books.borrow_mut();
        let doing = format!("uploading to {}", self.shipping.name);
        books.report.get_or_insert_with(|| self.shipping.progress.report(doing, bytes));
        books.is_shared = is_shared;
        books.failed.clear();
    }

    pub fn sent(&self, name: &Name, to: &Path) {
        let books = &mut *self.books.borrow_mut();
        books.unchanged.remove(name);
        books.sent.insert(name.clone());
        if to.file_name() != path_of(name).file_name()
            && to.extension() != Some("unconfirmed".as_ref())
        {
            books.beside.insert(to.to_owned());
        }
    }

    pub fn unchanged(&self, name: &Name, bytes: u64) {
        let books = &mut *self.books.borrow_mut();
        if !books.sent.contains(name) && books.unchanged.insert(name.clone()) {
            books.unchanged_bytes += bytes;
            self.shipping.progress.add(bytes);
        }
    }

    pub fn set_aside(&self, folder: &Path) {
        self.books.borrow_mut().replaced_in.insert(folder.to_owned());
    }

    pub fn detoured(&self, folder: &Path) {
        self.books.borrow_mut().detours.insert(folder.to_owned());
    }

    pub fn unconfirmed(&self, marker: &Path) {
        self.books.borrow_mut().unconfirmed.insert(marker.to_owned());
    }

    pub fn not_withdrawn(&self, marker: &Path, fault: &Fault) {
        let (marker, url) = (shown(marker), &self.shipping.name);
        warn!("the old {marker} stays in {url} while its save is replaced: {fault}");
    }

    pub fn failed(&self, name: &Path, fault: Fault) {
        self.books.borrow_mut().failed.insert(name.to_owned(), fault);
    }

    pub fn close(&self) {
        let (books, url) = (&mut *self.books.borrow_mut(), &self.shipping.name);
        let Some(report) = books.report.take() else { return };
        self.shipping.progress.undo(books.unchanged_bytes);
        let (dir, sent, figures) = (self.output.dir.display(), books.sent.len(), report.finish());
        let files = if sent == 1 { "file" } else { "files" };
        match books.unchanged.len() {
            0 if sent == 0 && books.is_shared => {
                info!("{dir} is shared, and another node uploaded it")
            }
            0 if sent == 0 && !books.failed.is_empty() => {}
            0 => info!("uploaded {dir} to {url}: {sent} {files}, {figures}"),
            same => info!("uploaded {dir} to {url}: {sent} {files}, {figures}, {same} unchanged"),
        }
        if !books.beside.is_empty() {
            info!("other bytes hold the same path, so this node's are in {}", list(&books.beside));
        }
        if !books.replaced_in.is_empty() {
            info!("the copies that were replaced are in {} in {url}", list(&books.replaced_in));
        }
        if !books.detours.is_empty() {
            let folders = list(&books.detours);
            warn!(
                "what lies in {url} could not safely be replaced, so some files went to {folders} there"
            );
        }
        if !books.unconfirmed.is_empty() {
            warn!(
                "a part of the save may be missing, so {} got the ending `.unconfirmed` in {url}; \
                 if the save is whole, take the ending off",
                list(&books.unconfirmed)
            );
        }
    }

    pub fn result(&self) -> Fallible<()> {
        let failed = std::mem::take(&mut self.books.borrow_mut().failed);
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
