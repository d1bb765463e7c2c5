//! Reaches folders below a root by handle, one name at a time, never through a link.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use cap_std::fs::{Dir, MetadataExt};
use libc::{BTRFS_SUPER_MAGIC as BTRFS, EXT4_SUPER_MAGIC as EXT, F2FS_SUPER_MAGIC as F2FS};
use libc::{OVERLAYFS_SUPER_MAGIC as OVERLAY, TMPFS_MAGIC as TMPFS, XFS_SUPER_MAGIC as XFS};
use nix::errno::Errno;
use nix::fcntl::{OFlag, openat, renameat};
use nix::sys::stat::{Mode, UtimensatFlags, futimens, mkdirat, utimensat};
use nix::sys::time::TimeSpec;

const WRITEBACK_STEP: u64 = 8 << 20;

/// Nanoseconds since 1970.
pub type Moment = i64;

pub fn moment(time: SystemTime) -> Moment {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since.as_nanos().try_into().unwrap_or(Moment::MAX)
}

pub fn moment_of(time: Time) -> Moment {
    time.seconds.saturating_mul(1_000_000_000).saturating_add(time.nanos.into())
}

/// A modification time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Time {
    pub seconds: i64,
    pub nanos: u32,
}

// Some mounts let a user write files but not set their times, so failures are ignored.
impl Time {
    pub fn from_millis(millis: i64) -> Self {
        Self { seconds: millis.div_euclid(1000), nanos: millis.rem_euclid(1000) as u32 * 1_000_000 }
    }

    pub fn from_moment(moment: Moment) -> Self {
        const SECOND: i64 = 1_000_000_000;
        Self { seconds: moment.div_euclid(SECOND), nanos: moment.rem_euclid(SECOND) as u32 }
    }

    pub fn stamp(self, file: impl AsFd) {
        let _ = futimens(file, &TimeSpec::UTIME_OMIT, &self.spec());
    }

    pub fn stamp_name(self, dir: &Dir, name: &OsStr) {
        let flags = UtimensatFlags::NoFollowSymlink;
        let _ = utimensat(dir, name, &TimeSpec::UTIME_OMIT, &self.spec(), flags);
    }

    fn spec(self) -> TimeSpec {
        TimeSpec::new(self.seconds, self.nanos.into())
    }
}

/// How staged files are written.
#[derive(Debug, Clone, Copy)]
pub struct WriteOptions {
    pub umask: u32,
    pub is_root: bool,
    /// The files will be flushed before they are recorded.
    pub flush: bool,
}

impl WriteOptions {
    /// The mode that GNU tar would give, less setuid and setgid: for root it ignores the umask.
    pub fn mode(self, mode: u32) -> u32 {
        if self.is_root { mode & 0o1777 } else { mode & 0o777 & !self.umask }
    }

    /// Where a flush will follow, lets the disk start on a large file while the rest arrives.
    pub fn wrote(self, file: &File, range: Range<u64>) {
        let [start, end] = [range.start, range.end].map(|at| (at - at % WRITEBACK_STEP) as i64);
        if self.flush && start < end {
            let (file, flags) = (file.as_raw_fd(), libc::SYNC_FILE_RANGE_WRITE);
            // SAFETY: the descriptor is open, and the call touches no memory. It is only a hint.
            unsafe { libc::sync_file_range(file, start, end - start, flags) };
        }
    }

    /// Creates a file that must not exist yet. Without a mode it gets the usual one.
    pub fn create(self, dir: &Dir, name: &OsStr, mode: Option<u32>) -> io::Result<File> {
        let mode = mode.map_or(0o666 & !self.umask, |mode| self.mode(mode));
        let flags = OFlag::O_RDWR | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        let file = File::from(openat(dir, name, flags, Mode::from_bits_truncate(mode))?);
        if mode & self.umask != 0 {
            set_mode(&file, mode);
        }
        Ok(file)
    }
}

pub fn set_mode(file: impl AsFd, mode: u32) {
    // Mounts without Unix modes refuse this, as do folders of another owner.
    let _ = nix::sys::stat::fchmod(file, Mode::from_bits_truncate(mode));
}

/// A handle that can be flushed, which one opened only as a path cannot.
pub fn open(path: &Path) -> io::Result<Dir> {
    File::open(path.join(".")).map(Dir::from_std_file)
}

/// Whether the file system is of a kind that only one host mounts at a time.
pub fn is_local(dir: &Dir) -> bool {
    const ZFS: u32 = 0x2FC1_2FC1;
    let local = [EXT, XFS, BTRFS, F2FS, TMPFS, OVERLAY].map(|kind| kind as u32);
    let kind = nix::sys::statfs::fstatfs(dir).map(|about| about.filesystem_type().0 as u32);
    kind.is_ok_and(|kind| kind == ZFS || local.contains(&kind))
}

/// For reading. `None` also if a link, a pipe or a folder has taken its place.
pub fn open_file(folder: impl AsFd, name: &Path) -> Option<File> {
    let flags = OFlag::O_RDONLY | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
    let file = File::from(openat(folder, name, flags, Mode::empty()).ok()?);
    file.metadata().ok()?.is_file().then_some(file)
}

pub fn names_in(dir: &Dir) -> impl Iterator<Item = OsString> + use<> {
    dir.entries().into_iter().flatten().map_while(|entry| Some(entry.ok()?.file_name()))
}

pub fn open_folder(parent: &Dir, name: &OsStr) -> io::Result<Dir> {
    let flags = OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    Ok(Dir::from_std_file(openat(parent, name, flags, Mode::empty())?.into()))
}

pub fn make_folder(parent: &Dir, name: &OsStr) -> io::Result<Dir> {
    match mkdirat(parent, name, Mode::from_bits_truncate(0o777)) {
        Ok(()) | Err(Errno::EEXIST) => open_folder(parent, name),
        Err(errno) => Err(errno.into()),
    }
}

/// Replaces a file or link, if there is one of the new name.
pub fn move_file(from: &Dir, old: &OsStr, to: &Dir, new: &OsStr) -> io::Result<()> {
    match renameat(from, old, to, new) {
        Err(Errno::EXDEV) => {}
        result => return Ok(result?),
    }
    // Another volume is mounted inside the destination.
    let found = from.symlink_metadata(old)?;
    // A link of that name must not be written through; any other obstacle fails the copy.
    let _ = to.remove_file(new);
    if found.is_symlink() {
        to.symlink_contents(from.read_link_contents(old)?, new)?;
    } else if found.is_file() {
        from.copy(old, to, new)?;
        to.open(new).and_then(|copy| copy.sync_all())?;
    } else {
        return Err(Errno::EXDEV.into());
    }
    Time { seconds: found.mtime(), nanos: found.mtime_nsec() as u32 }.stamp_name(to, new);
    from.remove_file(old)
}

/// A file that cannot be read equals no other, so it is never given up for one.
pub fn same_bytes(a: io::Result<impl Read>, b: io::Result<impl Read>) -> bool {
    let (Ok(mut a), Ok(mut b)) = (a, b) else { return false };
    let next = |file: &mut dyn Read, chunk: &mut Vec<u8>| {
        chunk.clear();
        file.take(1 << 20).read_to_end(chunk).is_ok()
    };
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    while next(&mut a, &mut ours) && next(&mut b, &mut theirs) && ours == theirs {
        if ours.is_empty() {
            return true;
        }
    }
    false
}

/// Keeps the handles on the way to the last folder, since the next is usually its neighbour.
/// Paths must consist of plain names.
pub struct Folders<'a> {
    root: &'a Dir,
    open: Vec<(OsString, Dir)>,
}

impl<'a> Folders<'a> {
    pub fn new(root: &'a Dir) -> Self {
        Self { root, open: Vec::new() }
    }

    pub fn find(&mut self, path: &Path) -> io::Result<&Dir> {
        self.walk(path, open_folder)
    }

    pub fn make(&mut self, path: &Path) -> io::Result<&Dir> {
        self.walk(path, |parent, name| {
            open_folder(parent, name).or_else(|_| make_folder(parent, name))
        })
    }

    /// The same for a folder that probably does not exist, which saves looking for it.
    pub fn make_new(&mut self, path: &Path) -> io::Result<()> {
        self.make_parent(path)?;
        self.walk(path, make_folder).map(drop)
    }

    pub fn find_parent<'p>(&mut self, path: &'p Path) -> io::Result<(&Dir, &'p OsStr)> {
        let (parent, name) = split(path)?;
        Ok((self.find(parent)?, name))
    }

    pub fn make_parent<'p>(&mut self, path: &'p Path) -> io::Result<(&Dir, &'p OsStr)> {
        let (parent, name) = split(path)?;
        Ok((self.make(parent)?, name))
    }

    fn walk(&mut self, path: &Path, step: fn(&Dir, &OsStr) -> io::Result<Dir>) -> io::Result<&Dir> {
        let shared =
            self.open.iter().zip(path).take_while(|((open, _), name)| open == name).count();
        self.open.truncate(shared);
        for name in path.iter().skip(shared) {
            if name == ".." || name == "/" {
                return Err(Errno::EXDEV.into());
            }
            let folder = step(self.innermost(), name)?;
            self.open.push((name.to_owned(), folder));
        }
        Ok(self.innermost())
    }

    fn innermost(&self) -> &Dir {
        self.open.last().map_or(self.root, |(_, folder)| folder)
    }
}

fn split(path: &Path) -> io::Result<(&Path, &OsStr)> {
    path.parent().zip(path.file_name()).ok_or_else(|| Errno::EISDIR.into())
}

/// Runs `create`, and again after clearing the way if the name is taken.
pub fn replacing<T>(dir: &Dir, name: &OsStr, create: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match create() {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            dir.remove_file(name).or_else(|_| dir.remove_dir(name))?;
            create()
        }
        result => result,
    }
}
