//! Which sources running jobs use.
//!
//! A job locks one byte of a state file for each of its sources. It also locks one of the folder
//! itself, for those who reach the folder by another mount and so have other state files.

use std::fmt::Display;
use std::fs::File;
use std::path::{Path, PathBuf};

use super::range_lock::{held, take};
use super::state::{LOCK, StateFiles, USAGE, identity};
use crate::base::error::Error;
use crate::data::fault::Fault;
use crate::data::id::Id;

/// All these locks lie below this byte.
pub const END: i64 = 1 << 60;

pub struct Usage {
    file: Option<File>,
    /// The byte of a folder that the users of these state files lock.
    own_byte: i64,
}

impl Usage {
    pub fn open(state: &StateFiles) -> Self {
        let own_byte = byte(Id::of(identity(&state.path(LOCK))));
        Self { file: File::open(state.path(USAGE)).ok(), own_byte }
    }

    pub fn has(&self, id: Id) -> bool {
        self.file.as_ref().is_some_and(|file| held(file, byte(id), 1).is_some())
    }

    /// Whether a job with other state files uses the folder.
    pub fn has_outsider(&self, folder: &Path) -> bool {
        let others = [(0, self.own_byte), (self.own_byte + 1, END - self.own_byte)];
        folder.is_dir()
            && File::open(folder).is_ok_and(|folder| {
                others.iter().any(|&(start, length)| held(&folder, start, length).is_some())
            })
    }

    /// The locks last until this process ends, as the files are never closed.
    pub fn add(&self, state: &StateFiles, ids: impl Iterator<Item = Id>, folders: &[PathBuf]) {
        // On a read-only volume there may be no such file, and then nothing can be taken away.
        if let Ok(file) = state.open_shared(USAGE) {
            ids.for_each(|id| take(&file, byte(id), 1));
            std::mem::forget(file);
        }
        for folder in folders.iter().flat_map(File::open) {
            take(&folder, self.own_byte, 1);
            std::mem::forget(folder);
        }
    }
}

pub fn in_use(what: impl Display) -> Fault {
    let message = format!("a running job uses {what}, which would have to be removed or replaced");
    let hint = "wait until that job has ended, or choose another destination";
    Error::settings(message).hint(hint).into()
}

fn byte(id: Id) -> i64 {
    1 + (id.0 % (END as u128 - 1)) as i64
}
