//! A locked destination: what its record says, who uses it, and when it is flushed.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cap_std::fs::Dir;
use nix::sys::stat::fstat;
use nix::unistd::{fsync, syncfs};

use super::asked::{Asked, Part};
use super::checkout;
use super::lock::Lock;
use super::manifest::Entry;
use super::record::{Sources, StagedSource, StagingRecord, VERSION};
use super::state::{MANIFEST, RECORD, StateFiles};
use super::usage::Usage;
use crate::base::secret::redact_url;
use crate::data::fault::{Fallible, OnDisk};
use crate::data::folders::{Folders, Time, set_mode};
use crate::data::id::Id;
use crate::data::request::Stager;
use crate::os::host::boot_id;

/// Up to here files are flushed one by one, so as not to wait for other programs' writes.
const FEW_FILES: usize = 64;

/// A destination that this process alone may change.
pub struct Dest<'a> {
    /// As the user spelt it.
    pub path: PathBuf,
    /// Whether data must be on the disk before it is recorded.
    pub flush: bool,
    pub(super) dir: Dir,
    pub(super) state: StateFiles,
    pub(super) record: StagingRecord,
    pub(super) usage: Usage,
    /// How long to wait for a lock whose holder shows no sign of life.
    pub(super) timeout: Duration,
    /// Fails once the work is cancelled.
    pub(super) check: Box<dyn Fn() -> Fallible<()> + 'a>,
    pub(super) _lock: Lock,
}

impl Dest<'_> {
    /// What lies at `path` now.
    pub(super) fn entry_at(&self, folders: &mut Folders, path: &Path) -> Fallible<Option<Entry>> {
        Entry::at(folders, path).reading(self.path.join(path))
    }

    pub(super) fn has_checkout(&self, under: &Path) -> bool {
        checkout::is_ours(&self.path.join(under))
    }

    pub(super) fn is_in_hub_cache(&self, source: Id) -> bool {
        self.record.source(source).is_some_and(|staged| staged.is_in_hub_cache)
    }

    pub fn copy_of(&self, source: Id) -> Option<&str> {
        self.record.source(source)?.copy.as_deref()
    }

    pub fn is_in_use(&self, source: Id) -> bool {
        let folder = self.record.source(source).map(|staged| self.path.join(&staged.under));
        self.usage.has(source) || folder.is_some_and(|folder| self.usage.has_outsider(&folder))
    }

    pub fn is_used_by_own_job(&self, source: Id, asked: &Asked) -> bool {
        asked.id_in_job(source).is_some_and(|id| self.usage.has(id))
    }

    /// Protects a job's sources for as long as this process lives, or until it releases them.
    pub fn mark_in_use(&self, asked: &Asked) {
        if let Stager::Job { .. } = asked.stager {
            self.usage.add(&self.state, asked, &self.path);
        }
    }

    /// The record's sources, with these parts among them.
    pub(super) fn sources_with(&self, asked: &Asked, parts: &[Part]) -> Sources {
        let mut sources = self.record.sources.clone();
        for part in parts {
            let is_checkout = part.request.is_checkout();
            let staged = sources.entry(part.id.to_string()).or_insert_with(|| {
                match is_checkout && self.has_checkout(&part.under) {
                    true => StagedSource::kept_by_unknown(""),
                    false => StagedSource::default(),
                }
            });
            staged.name = redact_url(part.request.source.trim());
            (staged.under, staged.shard) = (part.under.clone(), part.shard());
            staged.is_checkout = is_checkout;
            staged.is_in_hub_cache |= part.request.is_for_hub_cache();
            staged.overlaid &= part.request.overlay;
            staged.kept_by.extend(asked.kept_by());
        }
        sources
    }

    /// Records who has staged these parts.
    pub fn record_parts(&mut self, asked: &Asked, parts: &[Part]) -> Fallible<()> {
        let sources = self.sources_with(asked, parts);
        if sources == self.record.sources || !self.state.is_writable() {
            return Ok(());
        }
        self.record.sources = sources;
        self.save_record(self.record.complete)
    }

    pub(super) fn save_record(&mut self, flush: bool) -> Fallible<()> {
        self.record.version = VERSION;
        self.state.write_json(RECORD, &self.record, flush)?;
        if flush {
            // Not every file system can flush a folder.
            let _ = fsync(&self.state.dir);
        }
        Ok(())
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
        let is_due = self.flush && is_owed && self.state.is_writable();
        if is_due { self.complete_record() } else { Ok(()) }
    }

    pub fn flush_all(&self) -> Fallible<()> {
        syncfs(&self.dir).writing(&self.path)
    }

    fn flush_data(&self) -> Fallible<()> {
        let (mut paths, mut manifest) = (BTreeSet::new(), self.state.manifest()?);
        while let Some((_, entry, path)) = manifest.next_entry()? {
            if !entry.is_covered() {
                let links = usize::from(matches!(entry, Entry::Link(_)));
                paths.extend(path.ancestors().skip(links).map(Path::to_owned));
            }
            if paths.len() > FEW_FILES {
                return self.flush_all();
            }
        }
        self.state.flush(MANIFEST)?;
        let flush = |path: &PathBuf| self.dir.open(Path::new(".").join(path))?.sync_all();
        let flushed = paths.iter().try_for_each(flush);
        match flushed.as_ref().map_err(std::io::Error::raw_os_error) {
            // A file may have a mode that keeps even its owner from opening it.
            Err(Some(libc::EACCES | libc::EINVAL | libc::ENOENT)) => self.flush_all(),
            _ => flushed.writing(&self.path),
        }
    }

    /// Sets the folders' modes and times, once nothing more is put into them.
    pub(super) fn finish_folders(&self) -> Fallible<()> {
        let (mut manifest, mut folders) = (self.state.manifest()?, Folders::new(&self.dir));
        let mut finish = |path: &Path, mode, time: Time| {
            if let Ok(folder) = folders.find(path) {
                // Most have it already, and looking is cheaper than setting.
                if !fstat(folder).is_ok_and(|found| found.st_mode & 0o7777 == mode) {
                    set_mode(folder, mode);
                }
                time.stamp(folder);
            }
        };
        let mut closed = Vec::new();
        while let Some((path, mode, time)) = manifest.next_folder()? {
            match mode & 0o500 {
                0o500 => finish(&path, mode, time),
                _ => closed.push((path, mode, time)),
            }
        }
        // A folder that its owner cannot enter comes after those inside it.
        closed.sort_by(|a, b| b.0.cmp(&a.0));
        closed.into_iter().for_each(|(path, mode, time)| finish(&path, mode, time));
        Ok(())
    }
}
