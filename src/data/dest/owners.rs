//! Who asked for each source, so that a job whose URL has changed does not train on both versions.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use serde::{Deserialize, Serialize};

use super::lock::open_shared;
use super::{Dest, READERS};
use crate::data::source::{Id, Source};

/// The ids of each owner's sources.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owners(BTreeMap<String, BTreeSet<String>>);

impl Owners {
    pub fn wants(&self, source: Id) -> bool {
        self.0.values().any(|sources| sources.contains(&source.to_string()))
    }
}

impl Dest {
    /// The owners once these sources are staged.
    pub(super) fn owners_with(&self, mut owners: Owners, sources: &[Arc<Source>]) -> Owners {
        let Some(owner) = sources.iter().find_map(|source| source.request.owner.as_ref()) else {
            return owners;
        };
        let own = owners.0.entry(owner.clone()).or_default();
        if self.read_alone_as(owner) {
            own.clear();
        }
        own.extend(sources.iter().map(|source| source.id.to_string()));
        owners
    }

    /// Notes, until this process ends, that it reads the owner's files. Says whether no other does:
    /// two jobs side by side have the same owner, and must not take away each other's files.
    fn read_alone_as(&self, owner: &str) -> bool {
        let Ok(file) = open_shared(&self.dir, READERS) else { return false };
        // SAFETY: all zeroes is a valid `flock`.
        let mut byte: libc::flock = unsafe { std::mem::zeroed() };
        (byte.l_start, byte.l_len) = ((Id::of([owner]).0 >> 97) as libc::off_t, 1);
        let mut lock = |kind: i32| {
            byte.l_type = kind as i16;
            fcntl(&file, FcntlArg::F_SETLK(&byte))
        };
        // A file system with no locks gives another error, and the owner's word stands.
        let is_alone = !matches!(lock(libc::F_WRLCK), Err(Errno::EAGAIN | Errno::EACCES));
        let _ = lock(libc::F_RDLCK);
        // Closing any descriptor of the file would give up the lock.
        std::mem::forget(file);
        is_alone
    }
}
