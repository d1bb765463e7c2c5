//! The record of completion, and the flush that lets it outlive a reboot.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::{fsync, syncfs};
use serde::{Deserialize, Serialize};

use super::manifest::{Entry, Reader};
use super::{Dest, MANIFEST, RECORD, remove_if_present};
use crate::data::fault::{Attempt, OnDisk};
use crate::error::Error;
use crate::host::boot_id;

const VERSION: u32 = 1;
/// Up to here files are flushed one by one, so as not to wait for other programs' writes.
const FEW_FILES: usize = 64;
/// By then the kernel has written the data of its own accord, so the flush costs little.
const FLUSH_DELAY: Duration = Duration::from_secs(120);

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    version: u32,
    /// The boot that wrote data which may not have reached the disk yet.
    pub unflushed_in_boot: Option<String>,
    /// The name of each source, by the id that the manifest uses.
    pub sources: BTreeMap<String, String>,
}

impl Dest {
    /// The record, if there is one that can be trusted.
    pub(super) fn record(&self) -> Attempt<Option<Record>> {
        let text = self.dir.read(RECORD).unwrap_or_default();
        let Ok(record) = serde_json::from_slice::<Record>(&text) else { return Ok(None) };
        if record.version > VERSION {
            let message = format!("{} was staged by a newer trainit", self.path.display());
            return Err(Error::settings(message)
                .hint("upgrade trainit, or choose another destination")
                .into());
        }
        let on_disk = record.unflushed_in_boot.is_none() || record.unflushed_in_boot == boot_id();
        Ok(Some(record).filter(|record| record.version == VERSION && on_disk))
    }

    /// Must precede any change to the staged files.
    pub(super) fn withdraw_record(&self) -> Attempt<()> {
        if self.dir.exists(RECORD) {
            remove_if_present(&self.dir, RECORD).writing(&self.path)?;
            // Not every file system can flush a folder.
            let _ = fsync(&self.dir);
        }
        Ok(())
    }

    pub(super) fn write_record(&self, sources: BTreeMap<String, String>) -> Attempt<()> {
        if self.flush {
            self.flush_data()?;
        }
        let unflushed_in_boot = boot_id().filter(|_| !self.flush);
        self.write_json(RECORD, &Record { version: VERSION, unflushed_in_boot, sources })?;
        if self.flush {
            let _ = fsync(&self.dir);
        }
        Ok(())
    }

    pub fn flush_all(&self) -> Attempt<()> {
        syncfs(&self.dir).writing(&self.path)
    }

    fn flush_data(&self) -> Attempt<()> {
        let mut paths = BTreeSet::from([PathBuf::from(MANIFEST)]);
        let mut manifest = Reader::open(&self.dir, MANIFEST)?;
        while let Some((_, entry, path)) = manifest.next_entry()? {
            let links = usize::from(entry == Entry::Link);
            paths.extend(path.ancestors().skip(links).map(Path::to_owned));
            if paths.len() > FEW_FILES {
                return self.flush_all();
            }
        }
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
    let flush = |path: &PathBuf| -> Attempt<()> {
        let dest = Dest::try_lock(path, Duration::ZERO)?;
        let unflushed = dest.record()?.filter(|record| record.unflushed_in_boot.is_some());
        unflushed.map_or(Ok(()), |record| dest.write_record(record.sources))
    };
    tokio::spawn(async move {
        tokio::time::sleep(FLUSH_DELAY).await;
        // At worst the data is fetched again after a reboot.
        let _ = std::thread::Builder::new()
            .spawn(move || dests.iter().for_each(|path| drop(flush(path))));
    });
}
