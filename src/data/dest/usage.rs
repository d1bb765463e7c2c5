//! Which sources running jobs use.
//!
//! A job locks one byte of a state file for each of its sources. It also locks one of the folder
//! itself, for those who reach the folder by another mount and so have other state files.

use std::fmt::Display;
use std::fs::File;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::range_lock::{held, release_all, take};
use super::state::{LOCK, StateFiles, USAGE, identity};
use crate::base::error::Error;
use crate::data::fault::Fault;
use crate::data::id::Id;
use crate::data::request::Request;

/// All these locks lie below this byte.
pub const END: i64 = 1 << 60;

/// The files that hold this process's locks, each with the destination and source that it is for.
static CLAIMS: Mutex<Vec<(PathBuf, String, File)>> = Mutex::new(Vec::new());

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

    /// The locks last until `release`, or until this process ends.
    pub fn add(&self, state: &StateFiles, request: &Request, ids: &[Id], folder: &Path) {
        // On a read-only volume there may be no such file, and then nothing can be taken away.
        let usage = state.open_shared(USAGE).ok();
        usage.iter().for_each(|file| ids.iter().for_each(|&id| take(file, byte(id), 1)));
        let folder = File::open(folder).ok();
        folder.iter().for_each(|folder| take(folder, self.own_byte, 1));
        let claim = |file| (request.dest.clone(), request.source.clone(), file);
        CLAIMS.lock().extend(usage.into_iter().chain(folder).map(claim));
    }
}

/// Lets others, and this process, replace what it has staged for these requests.
pub fn release(requests: &[Request]) {
    let is_one = |dest: &PathBuf, source: &String| {
        requests.iter().any(|request| request.dest == *dest && request.source == *source)
    };
    let mut claims = CLAIMS.lock();
    // A child between fork and exec may hold the file a moment longer.
    claims
        .extract_if(.., |(dest, source, _)| is_one(dest, source))
        .for_each(|it| release_all(it.2));
}

pub fn in_use(what: impl Display) -> Fault {
    let message = format!("a running job uses {what}, which would have to be removed or replaced");
    let hint = "wait until that job has ended, or choose another destination";
    Error::settings(message).hint(hint).into()
}

fn byte(id: Id) -> i64 {
    1 + (id.0 % (END as u128 - 1)) as i64
}
