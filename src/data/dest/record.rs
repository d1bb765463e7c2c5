//! The record of sources and of completion, and the flush that lets it outlive a reboot.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::{fsync, syncfs};
use serde::{Deserialize, Serialize};

use super::books::{Books, LOCK, MANIFEST, RECORD, holds_data, identity};
use super::manifest::Entry;
use super::nesting::root_of;
use super::{Dest, is_destination};
use crate::base::error::Error;
use crate::data::fault::{Fallible, OnDisk};
use crate::data::id::Id;
use crate::os::host::boot_id;

const VERSION: u32 = 2;
/// The first version kept the shard in a file of its own.
pub const FIRST_SHARD: &str = "shard";
/// Up to here files are flushed one by one, so as not to wait for other programs' writes.
const FEW_FILES: usize = 64;
/// By then the kernel has written the data of its own accord, so the flush costs little.
const FLUSH_DELAY: Duration = Duration::from_secs(120);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    version: u32,
    /// Everything that the manifest lists was moved into place.
    pub complete: bool,
    /// The boot that wrote data which may not have reached the disk yet.
    pub unflushed_in_boot: Option<String>,
    /// The identities of the destination and of the lock file.
    pub folder: Option<String>,
    pub lock: Option<String>,
    /// By the id that the manifest uses.
    pub origins: BTreeMap<String, Origin>,
    /// The first version has only a name for each source.
    #[serde(skip_serializing)]
    sources: BTreeMap<String, String>,
}

/// A source that has files in the destination.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    pub name: String,
    /// Its own destination, where that lies inside this one.
    pub under: PathBuf,
    /// Who counts on it staying. One that only jobs have staged has none.
    pub keepers: BTreeSet<String>,
    pub shard: Option<String>,
    /// It has replaced other files, as an overlay.
    pub overlaid: bool,
    pub is_checkout: bool,
    /// New whenever any of its files are put in place.
    pub copy: Option<String>,
}

impl Origin {
    /// Nothing says who staged it, so it stays.
    pub fn of_unknown_keeper(name: &str) -> Self {
        Self { name: name.into(), keepers: ["unknown".into()].into(), ..Self::default() }
    }
}

impl Record {
    pub fn is_of_this_version(&self) -> bool {
        self.version == VERSION
    }

    pub fn is_trusted(&self) -> bool {
        self.complete && (self.unflushed_in_boot.is_none() || self.unflushed_in_boot == boot_id())
    }

    pub fn origin(&self, source: Id) -> Option<&Origin> {
        self.origins.get(&source.to_string())
    }

    pub fn name_of(&self, source: Id) -> &str {
        self.origin(source).map_or(NAMELESS, |origin| &origin.name)
    }

    pub fn origins(&self) -> impl Iterator<Item = (Id, &Origin)> {
        let id = |digits| u128::from_str_radix(digits, 16).ok().map(Id);
        self.origins.iter().filter_map(move |(digits, origin)| Some((id(digits)?, origin)))
    }
}

pub const NAMELESS: &str = "an earlier source";

impl Books {
    /// One that is missing or damaged vouches for nothing.
    pub(super) fn record(&self) -> Fallible<Record> {
        #[derive(Default, Deserialize)]
        struct Header {
            version: u32,
        }
        let text = self.read(RECORD).unwrap_or_default();
        if serde_json::from_slice::<Header>(&text).unwrap_or_default().version > VERSION {
            let message = format!("{} was written by a newer trainit", self.path(RECORD).display());
            return Err(Error::settings(message)
                .hint("upgrade trainit, or choose another destination")
                .into());
        }
        let mut record: Record = serde_json::from_slice(&text).unwrap_or_default();
        if record.version == 1 {
            record.complete = true;
            let shard = self.read(FIRST_SHARD).ok().and_then(|text| String::from_utf8(text).ok());
            let shard = shard.filter(|shard| !shard.is_empty());
            for (id, name) in std::mem::take(&mut record.sources) {
                let origin = Origin { shard: shard.clone(), ..Origin::of_unknown_keeper(&name) };
                record.origins.insert(id, origin);
            }
        }
        Ok(record)
    }

    /// Whether the folder that the record speaks of has been emptied or replaced. Where the books
    /// are new files too, both were copied together, as into an image.
    pub(super) fn has_outlived(&self, record: &Record, root: &Path) -> bool {
        let is_replaced =
            || record.folder != identity(root) && record.lock == identity(&self.path(LOCK));
        !holds_data(root) || (self.is_beside && record.lock.is_some() && is_replaced())
    }
}

impl Dest {
    pub(super) fn save_record(&mut self, flush: bool) -> Fallible<()> {
        self.record.version = VERSION;
        self.books.write_json(RECORD, &self.record, flush)?;
        if flush {
            // Not every file system can flush a folder.
            let _ = fsync(&self.books.dir);
        }
        Ok(())
    }

    /// Must precede any change to the staged files.
    pub(super) fn withdraw_record(&mut self) -> Fallible<()> {
        let was_complete = std::mem::take(&mut self.record.complete);
        self.save_record(was_complete)
    }

    pub(super) fn complete_record(&mut self) -> Fallible<()> {
        if self.flush {
            self.flush_data()?;
        }
        self.record.complete = true;
        self.record.unflushed_in_boot = boot_id().filter(|_| !self.flush);
        self.save_record(self.flush)
    }

    pub(super) fn flush_if_owed(&mut self) -> Fallible<()> {
        let is_owed = self.record.is_trusted() && self.record.unflushed_in_boot.is_some();
        if self.flush && is_owed && self.books.is_writable() {
            self.complete_record()
        } else {
            Ok(())
        }
    }

    pub fn flush_all(&self) -> Fallible<()> {
        syncfs(&self.dir).writing(&self.path)
    }

    fn flush_data(&self) -> Fallible<()> {
        let mut paths = BTreeSet::new();
        let mut manifest = self.books.list(MANIFEST)?;
        while let Some((_, entry, path)) = manifest.next_entry()? {
            if !matches!(entry, Entry::Covered { .. }) {
                let links = usize::from(matches!(entry, Entry::Link(_)));
                paths.extend(path.ancestors().skip(links).map(Path::to_owned));
            }
            if paths.len() > FEW_FILES {
                return self.flush_all();
            }
        }
        let manifest = self.books.path(MANIFEST);
        std::fs::File::open(&manifest).and_then(|file| file.sync_all()).writing(manifest)?;
        let flush = |path: &PathBuf| self.dir.open(Path::new(".").join(path))?.sync_all();
        match paths.iter().try_for_each(flush) {
            // A file may have a mode that keeps even its owner from opening it.
            Err(error)
                if matches!(
                    error.raw_os_error(),
                    Some(libc::EACCES | libc::EINVAL | libc::ENOENT)
                ) =>
            {
                self.flush_all()
            }
            result => result.writing(&self.path),
        }
    }
}

/// A job does not wait for the disk, but if it lasts, its data is flushed and then trusted for good.
pub fn flush_later(dests: Vec<PathBuf>) {
    let flush = |path: &PathBuf| -> Fallible<()> {
        if !is_destination(path) {
            return Ok(());
        }
        let (root, _) = root_of(&path.canonicalize().reading(path)?, &[]);
        Dest::lock(&root, true, Duration::ZERO, || Ok(()))?.flush_if_owed()
    };
    tokio::spawn(async move {
        tokio::time::sleep(FLUSH_DELAY).await;
        // At worst the data is fetched again after a reboot.
        let _ = std::thread::Builder::new()
            .spawn(move || dests.iter().for_each(|path| drop(flush(path))));
    });
}
