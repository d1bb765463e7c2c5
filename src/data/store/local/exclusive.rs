//! Gives a file a name only if that is free, and so that it outlasts a crash.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::NixPath;
use nix::errno::Errno;

/// Returns false if a file or a folder is in the way. The file may keep the name `from` too.
pub fn publish(from: &Path, to: &Path) -> io::Result<bool> {
    let folder = to.parent().unwrap_or(to);
    let in_the_way = [ErrorKind::AlreadyExists, ErrorKind::NotADirectory];
    match make_folder(folder).and_then(|()| link(from, to)) {
        // Over NFS, a link whose answer was lost fails as it is asked for again.
        Err(error) if in_the_way.contains(&error.kind()) && !is_same_file(from, to) => Ok(false),
        Err(error) if !in_the_way.contains(&error.kind()) => Err(error),
        _ => flush(folder).map(|()| true),
    }
}

/// Flushes the name of each folder that it makes.
pub fn make_folder(folder: &Path) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else { return Ok(()) };
    make_folder(parent)?;
    match fs::create_dir(folder) {
        Err(error) if !folder.is_dir() => Err(error),
        _ => flush(parent),
    }
}

fn flush(folder: &Path) -> io::Result<()> {
    match File::open(Path::new(".").join(folder)).and_then(|folder| folder.sync_all()) {
        // Not every mount can flush a folder, and not every folder above the URL can be opened.
        Err(error) if is_unsupported(&error) || error.kind() == ErrorKind::PermissionDenied => {
            Ok(())
        }
        result => result,
    }
}

fn link(from: &Path, to: &Path) -> io::Result<()> {
    let result = match fs::hard_link(from, to) {
        Err(error) if is_unsupported(&error) => rename_without_replacing(from, to),
        result => return result,
    };
    match result {
        Err(error) if !is_unsupported(&error) => Err(error),
        // A mounted bucket has neither, so looking first is all that can be done.
        Err(_) if to.symlink_metadata().is_ok() => Err(ErrorKind::AlreadyExists.into()),
        Err(_) => fs::rename(from, to),
        Ok(()) => Ok(()),
    }
}

fn rename_without_replacing(from: &Path, to: &Path) -> io::Result<()> {
    let (here, flags) = (libc::AT_FDCWD, libc::RENAME_NOREPLACE);
    let result = from.with_nix_path(|from| {
        to.with_nix_path(|to| {
            // SAFETY: both paths end in a NUL and outlive the call, which only reads them.
            Errno::result(unsafe {
                libc::syscall(libc::SYS_renameat2, here, from.as_ptr(), here, to.as_ptr(), flags)
            })
        })
    });
    Ok(result??.map(drop)?)
}

fn is_unsupported(error: &io::Error) -> bool {
    let codes = [libc::EPERM, libc::ENOSYS, libc::EOPNOTSUPP, libc::EINVAL, libc::EXDEV];
    error.raw_os_error().is_some_and(|code| codes.contains(&code))
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.symlink_metadata().ok().map(|it| (it.dev(), it.ino()));
    identity(one).is_some_and(|own| identity(other) == Some(own))
}
