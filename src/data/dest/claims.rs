//! What running jobs use. A claim is a shared lock on one byte, so it ends with its process.
//!
//! A job marks a byte for each of its sources in the file of claims. It also marks the folder
//! itself, for those who reach it by another mount and so cannot see these books.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;

use nix::fcntl::{FcntlArg, fcntl};

use super::Dest;
use super::books::{Books, CLAIMS, LOCK, identity, same_volume};
use super::sources::Asked;
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault, OnDisk};
use crate::data::id::Id;
use crate::data::request::Stager;

/// Claims lie below this byte.
pub const END: i64 = 1 << 60;

pub struct Claims {
    file: Option<File>,
    /// The byte by which those who use these books mark a folder.
    badge: i64,
}

impl Claims {
    pub fn open(books: &Books) -> Self {
        let badge = byte(Id::of(identity(&books.path(LOCK))));
        Self { file: File::open(books.path(CLAIMS)).ok(), badge }
    }

    fn has(&self, id: Id) -> bool {
        self.file.as_ref().is_some_and(|file| marked(file, byte(id), 1).is_some())
    }

    /// Whether a job with other books uses the folder.
    fn has_stranger(&self, folder: &Path) -> bool {
        let others = [(0, self.badge), (self.badge + 1, END - self.badge)];
        folder.is_dir()
            && File::open(folder).is_ok_and(|folder| {
                others.iter().any(|&(start, length)| marked(&folder, start, length).is_some())
            })
    }
}

impl Dest {
    pub fn is_in_use(&self, source: Id) -> bool {
        let folder = self.record.origin(source).map(|origin| self.path.join(&origin.under));
        self.claims.has(source) || folder.is_some_and(|folder| self.claims.has_stranger(&folder))
    }

    pub fn is_used_by_own_job(&self, source: Id, asked: &Asked) -> bool {
        of_job(source, asked).is_some_and(|id| self.claims.has(id))
    }

    /// What these books do not list may be the data of a job with other books.
    pub(super) fn refuse_if_strangers_use(&self, path: &Path) -> Fallible<()> {
        let root = self.path.canonicalize().reading(&self.path)?;
        let outer = root.ancestors().skip(1).take_while(|outer| same_volume(&root, outer));
        let inner = path.ancestors().map(|inner| root.join(inner));
        match inner.chain(outer.map(Path::to_owned)).any(|at| self.claims.has_stranger(&at)) {
            true => Err(in_use(&self.path.join(path).display())),
            false => Ok(()),
        }
    }

    /// Holds a job's sources for as long as this process lives.
    pub fn claim(&self, asked: &Asked) {
        if !matches!(asked.stager, Stager::Job { .. }) {
            return;
        }
        // On a read-only volume there may be no such file, and then nothing can be taken away.
        let file = self.books.open_shared(CLAIMS).ok();
        for part in &asked.parts {
            for id in [Some(part.id), of_job(part.id, asked)].into_iter().flatten() {
                file.iter().for_each(|file| mark(file, byte(id), 1));
            }
            if let Ok(folder) = File::open(self.path.join(&part.under)) {
                mark(&folder, self.claims.badge, 1);
                std::mem::forget(folder);
            }
        }
        std::mem::forget(file);
    }
}

pub fn in_use(what: &dyn std::fmt::Display) -> Fault {
    Error::settings(format!(
        "a running job uses {what}, which would have to be removed or replaced"
    ))
    .hint("wait until that job has ended, or choose another destination")
    .into()
}

fn of_job(source: Id, asked: &Asked) -> Option<Id> {
    let Stager::Job { key: Some(key), .. } = asked.stager else { return None };
    Some(Id::of([&source.0.to_le_bytes(), key.as_bytes()]))
}

fn byte(id: Id) -> i64 {
    1 + (id.0 % (END as u128 - 1)) as i64
}

fn range(kind: libc::c_int, start: i64, length: i64) -> libc::flock {
    let (l_type, l_whence) = (kind as libc::c_short, libc::SEEK_SET as libc::c_short);
    libc::flock { l_type, l_whence, l_start: start, l_len: length, l_pid: 0 }
}

// The warning about a file system without locks is given where the books are locked.
pub fn mark(file: impl AsFd, start: i64, length: i64) {
    let _ = fcntl(file, FcntlArg::F_OFD_SETLK(&range(libc::F_RDLCK, start, length)));
}

pub fn unmark(file: impl AsFd) {
    let _ = fcntl(file, FcntlArg::F_OFD_SETLK(&range(libc::F_UNLCK, 0, 0)));
}

/// The length of a mark that somebody else has on these bytes.
pub fn marked(file: impl AsFd, start: i64, length: i64) -> Option<i64> {
    let mut found = range(libc::F_WRLCK, start, length);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut found)).ok()?;
    (libc::c_int::from(found.l_type) != libc::F_UNLCK).then_some(found.l_len)
}
