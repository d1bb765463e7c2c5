//! Shared locks on ranges of bytes. They work on a folder too, and end with their process.
//!
//! Errors are ignored: `lock` warns once of a file system that has no locks.

use std::os::fd::AsFd;

use nix::fcntl::{FcntlArg, fcntl};

fn range(kind: libc::c_int, start: i64, length: i64) -> libc::flock {
    let (l_type, l_whence) = (kind as libc::c_short, libc::SEEK_SET as libc::c_short);
    libc::flock { l_type, l_whence, l_start: start, l_len: length, l_pid: 0 }
}

pub fn take(file: impl AsFd, start: i64, length: i64) {
    let _ = fcntl(file, FcntlArg::F_OFD_SETLK(&range(libc::F_RDLCK, start, length)));
}

pub fn release(file: impl AsFd, start: i64, length: i64) {
    let _ = fcntl(file, FcntlArg::F_OFD_SETLK(&range(libc::F_UNLCK, start, length)));
}

pub fn release_all(file: impl AsFd) {
    release(file, 0, 0);
}

/// The length of a lock that somebody else has on these bytes.
pub fn held(file: impl AsFd, start: i64, length: i64) -> Option<i64> {
    let mut found = range(libc::F_WRLCK, start, length);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut found)).ok()?;
    (libc::c_int::from(found.l_type) != libc::F_UNLCK).then_some(found.l_len)
}
