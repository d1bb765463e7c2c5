//! Which sources running jobs use.
//!
//! A job locks one byte of a state file for each of its sources. It also locks one of the folder
//! itself, for those who reach the folder by another mount and so have other state files.

use std::fmt::Display;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::asked::Asked;
use super::range_lock::{self, held, take};
use super::state::{LOCK, StateFiles, USAGE, identity};
use crate::base::error::Error;
use crate::data::fault::Fault;
use crate::data::id::Id;
use crate::data::request::Request;

/// All these locks lie below this byte.
pub const END: i64 = 1 << 60;

static CLAIMS: Mutex<Vec<Claim>> = Mutex::new(Vec::new());

/// A byte that this process has locked for a source.
struct Claim {
    dest: PathBuf,
    source: String,
    file: Arc<File>,
    byte: i64,
}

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
    pub fn add(&self, state: &StateFiles, asked: &Asked, root: &Path) {
        // On a read-only volume there may be no such file, and then nothing can be taken away.
        let usage = state.open_shared(USAGE).ok().map(Arc::new);
        for part in &asked.parts {
            let claim = |file: Arc<File>, byte| {
                take(&file, byte, 1);
                let (dest, source) = (part.request.dest.clone(), part.request.source.clone());
                CLAIMS.lock().push(Claim { dest, source, file, byte });
            };
            for id in [part.id].into_iter().chain(asked.id_in_job(part.id)) {
                usage.iter().for_each(|file| claim(file.clone(), byte(id)));
            }
            if let Ok(folder) = File::open(root.join(&part.under)) {
                claim(Arc::new(folder), self.own_byte);
            }
        }
    }
}

/// Lets others, and this process, replace what it has staged for these requests.
pub fn release(requests: &[Request]) {
    let is_one = |claim: &mut Claim| {
        requests.iter().any(|it| it.dest == claim.dest && it.source == claim.source)
    };
    // Closing is not enough: other sources, or a child between fork and exec, may share the file.
    CLAIMS.lock().extract_if(.., is_one).for_each(|it| range_lock::release(it.file, it.byte, 1));
}

pub fn in_use(what: impl Display) -> Fault {
    let message = format!("a running job uses {what}, which would have to be removed or replaced");
    let hint = "wait until that job has ended, or choose another destination";
    Error::settings(message).hint(hint).into()
}

fn byte(id: Id) -> i64 {
    1 + (id.0 % (END as u128 - 1)) as i64
}
