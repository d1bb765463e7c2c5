//! Keeps a listing of the checkpoint folder up to date: by inotify, or else by reading it again.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::ops::Bound;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use nix::NixPath;
use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags as Mask, InitFlags, Inotify, WatchDescriptor};
use tracing::warn;

use crate::data::checkpoint::naming::Rules;
use crate::data::checkpoint::sight::Check;
use crate::data::fault::shown;
use crate::data::folders::{Moment, Time, moment, moment_of};
use crate::data::generation::Kind;
use crate::data::names::{Name, name_of, path_of};

const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
/// Reading the folder again takes at most one part in this many of the time.
const PAUSE_FACTOR: u32 = 200;
const MOST_VANISHED: usize = 10_000;

#[derive(Debug, Clone)]
pub struct Seen {
    pub kind: Kind,
    pub size: u64,
    pub time: Moment,
    pub mode: u32,
    pub owner: (u32, u32),
    pub is_log: bool,
    /// When it was first seen to be as it is.
    pub noticed: Instant,
    /// It has been written with its size and date left as they were, as `cp -p` may do.
    pub is_disguised: bool,
    /// Its check and what it points to, once they have been read.
    pub probed: Option<(Check, Option<Name>)>,
    status_changed: Moment,
}

pub struct Watch {
    root: PathBuf,
    rules: Rules,
    /// `None` on a volume that other machines write to, and where the kernel's limit is reached.
    inotify: Option<Inotify>,
    watched: HashMap<WatchDescriptor, PathBuf>,
    is_local: bool,
    /// The script has removed the folder itself, and no event will tell when it is back.
    is_blind: bool,
    began: Instant,
    scan_took: Duration,
    warned: HashSet<PathBuf>,
    pub seen: BTreeMap<Name, Seen>,
    /// With when. Other nodes may hold the rest of such a save.
    pub vanished: BTreeMap<Name, Instant>,
    /// The last change of anything but a log.
    pub stirred: Instant,
}

impl Watch {
    pub fn new(root: PathBuf, rules: Rules, is_local: bool) -> Self {
        let flags = InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC;
        let mut watch = Self {
            root,
            rules,
            inotify: is_local.then(|| Inotify::init(flags).ok()).flatten(),
            watched: HashMap::new(),
            is_local,
            is_blind: false,
            began: Instant::now(),
            scan_took: Duration::ZERO,
            warned: HashSet::new(),
            seen: BTreeMap::new(),
            vanished: BTreeMap::new(),
            stirred: Instant::now(),
        };
        watch.rescan();
        watch
    }

    /// It is readable when `catch_up` has something to do.
    pub fn events(&self) -> Option<OwnedFd> {
        self.inotify.as_ref()?.as_fd().try_clone_to_owned().ok()
    }

    /// When to call `catch_up` again, if no event will say so.
    pub fn pause(&self) -> Option<Duration> {
        let pause = (self.scan_took * PAUSE_FACTOR).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        (self.inotify.is_none() || self.is_blind).then_some(pause)
    }

    pub fn catch_up(&mut self) {
        let (mut touched, mut has_missed) =
            (BTreeMap::<PathBuf, Mask>::new(), self.pause().is_some());
        // A script that writes without pause must not keep this here.
        let batches = std::iter::from_fn(|| self.inotify.as_ref()?.read_events().ok()).take(1000);
        for event in Vec::from_iter(batches.flatten()) {
            let folder = self.watched.get(&event.wd);
            let is_root = folder.is_some_and(|folder| folder.as_os_str().is_empty());
            has_missed |= event.mask.contains(Mask::IN_Q_OVERFLOW)
                || (is_root && event.mask.intersects(Mask::IN_MOVE_SELF | Mask::IN_IGNORED));
            if let Some((folder, name)) = folder.zip(event.name) {
                *touched.entry(folder.join(name)).or_insert(event.mask) |= event.mask;
            } else if event.mask.contains(Mask::IN_IGNORED) {
                self.watched.remove(&event.wd);
            }
        }
        let moves = Mask::IN_CREATE | Mask::IN_DELETE | Mask::IN_MOVE;
        let parents = touched.iter().filter(|(_, mask)| mask.intersects(moves));
        let parents =
            BTreeSet::from_iter(parents.filter_map(|(path, _)| Some(path.parent()?.to_owned())));
        for (path, mask) in touched {
            let is_written = mask.intersects(Mask::IN_MODIFY | Mask::IN_CREATE | Mask::IN_MOVED_TO);
            if self.update(&path, is_written) && mask.intersects(moves) {
                self.scan(path);
            } else if mask.contains(Mask::IN_CLOSE_WRITE) && !self.is_passive(&path) {
                self.stirred = Instant::now();
            }
        }
        parents
            .iter()
            .filter(|it| it.file_name().is_some())
            .for_each(|it| _ = self.update(it, false));
        if has_missed {
            self.rescan();
        }
    }

    pub fn rescan(&mut self) {
        let began = Instant::now();
        self.is_blind = !self.root.is_dir();
        self.scan(PathBuf::new());
        self.scan_took = began.elapsed();
    }

    /// Of any file but logs and the `excepted`. A file's date is exact, whereas it may be noticed late.
    pub fn last_write(&self, excepted: &[Name]) -> Instant {
        let data =
            self.seen.iter().filter(|(name, _)| !excepted.contains(name)).map(|(_, seen)| seen);
        let data = data.filter(|seen| !seen.is_log && seen.kind != Kind::Folder);
        let age =
            moment(SystemTime::now()).saturating_sub(data.map(|it| it.time).max().unwrap_or(0));
        let by_date = Instant::now().checked_sub(Duration::from_nanos(age.max(0) as u64));
        by_date.map_or(self.began, |by_date| by_date.min(self.stirred))
    }

    /// For a write through memory, which sends no event.
    pub fn look_again(&mut self, name: &str) {
        self.update(&path_of(name), false);
    }

    pub fn take_for_log(&mut self, name: &str) {
        self.rules.add_log(path_of(name));
        self.seen.get_mut(name).into_iter().for_each(|seen| seen.is_log = true);
    }

    fn is_passive(&self, path: &Path) -> bool {
        self.rules.is_ignored(path) || self.rules.is_log(path)
    }

    fn scan(&mut self, top: PathBuf) {
        let mut folders = vec![top.clone()];
        let mut missing = BTreeSet::from_iter(self.below(&name_of(&top)).cloned());
        while let Some(folder) = folders.pop() {
            // First the watch and then the listing, so that nothing falls between them.
            self.watch(&folder);
            let place = self.root.join(&folder);
            let entries = match fs::read_dir(&place)
                .and_then(Iterator::collect::<Result<Vec<_>, _>>)
            {
                Ok(entries) => entries,
                Err(error) if is_absence(&error) => continue,
                Err(error) => {
                    // What cannot be read has not been deleted.
                    self.below(&name_of(&folder)).for_each(|name| _ = missing.remove(name));
                    self.warn_once(&folder, &format!("cannot be read, so it is not kept: {error}"));
                    continue;
                }
            };
            for path in entries.iter().map(|entry| folder.join(entry.file_name())) {
                missing.remove(&name_of(&path));
                if self.update(&path, false) {
                    folders.push(path);
                }
            }
        }
        missing.iter().for_each(|name| self.remove(name));
    }

    fn watch(&mut self, folder: &Path) {
        let Some(inotify) = &self.inotify else { return };
        let changes = Mask::IN_CREATE | Mask::IN_DELETE | Mask::IN_MOVE | Mask::IN_MOVE_SELF;
        let writes = Mask::IN_MODIFY | Mask::IN_CLOSE_WRITE | Mask::IN_ATTRIB;
        let mask = changes | writes | Mask::IN_ONLYDIR | Mask::IN_DONT_FOLLOW;
        match inotify.add_watch(&self.root.join(folder), mask) {
            Ok(watch) => drop(self.watched.insert(watch, folder.to_owned())),
            Err(Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES) => {}
            Err(_) => (self.inotify, self.watched) = (None, HashMap::new()),
        }
    }

    /// Returns whether it is a folder.
    fn update(&mut self, path: &Path, is_written: bool) -> bool {
        if self.rules.is_ignored(path) {
            return false;
        }
        let (name, place) = (name_of(path), self.root.join(path));
        let found = match self.status(&place) {
            Ok(found) => found,
            Err(error) if is_absence(&error) => {
                self.note_vanished(&name);
                self.remove(&name);
                return false;
            }
            Err(_) => return false,
        };
        let kind = match found.file_type() {
            kind if kind.is_dir() => Kind::Folder,
            kind if kind.is_file() => Kind::File,
            kind if kind.is_symlink() => {
                Kind::Link(name_of(&fs::read_link(&place).unwrap_or_default()))
            }
            _ => {
                self.remove(&name);
                return false;
            }
        };
        let is_folder = kind == Kind::Folder;
        let size = if kind == Kind::File { found.len() } else { 0 };
        let time = moment_of(Time { seconds: found.mtime(), nanos: found.mtime_nsec() as u32 });
        let status_changed =
            moment_of(Time { seconds: found.ctime(), nanos: found.ctime_nsec() as u32 });
        let old = self.seen.get_mut(&name);
        let is_log = old.as_ref().map_or_else(|| self.rules.is_log(path), |old| old.is_log);
        let (mut is_disguised, mut was_folder) = (false, false);
        if let Some(old) = old {
            let looks_the_same = (&old.kind, old.size, old.time) == (&kind, size, time);
            is_disguised =
                looks_the_same && is_written && !is_folder && old.status_changed != status_changed;
            if looks_the_same && !is_disguised {
                (old.mode, old.owner) = (found.mode() & 0o777, (found.uid(), found.gid()));
                return is_folder;
            }
            was_folder = old.kind == Kind::Folder;
        }
        if was_folder && !is_folder {
            self.remove(&name);
        }
        if !is_log && (!is_folder || !was_folder) {
            self.stirred = Instant::now();
        }
        if matches!(kind, Kind::Link(_)) && !is_log && self.leads_outside(&place) {
            self.warn_once(
                path,
                "is kept as a link only, as it leads out of the checkpoint folder",
            );
        }
        let (mode, owner, noticed) =
            (found.mode() & 0o777, (found.uid(), found.gid()), Instant::now());
        self.vanished.remove(&name);
        let seen = Seen {
            kind,
            size,
            time,
            mode,
            owner,
            is_log,
            noticed,
            is_disguised,
            probed: None,
            status_changed,
        };
        self.seen.insert(name, seen);
        is_folder
    }

    fn status(&self, path: &Path) -> std::io::Result<Metadata> {
        if !self.is_local {
            // NFS would answer from a cache that is up to a minute old.
            let _ = path.with_nix_path(|path| {
                let flags = libc::AT_SYMLINK_NOFOLLOW | libc::AT_STATX_FORCE_SYNC;
                let mut found = std::mem::MaybeUninit::<libc::statx>::uninit();
                let (wanted, found) = (libc::STATX_BASIC_STATS, found.as_mut_ptr());
                // SAFETY: the path ends in NUL, and the buffer is of the right type and never read.
                unsafe { libc::statx(libc::AT_FDCWD, path.as_ptr(), flags, wanted, found) }
            });
        }
        fs::symlink_metadata(path)
    }

    fn leads_outside(&self, link: &Path) -> bool {
        link.canonicalize().is_ok_and(|target| !target.starts_with(&self.root))
    }

    fn below(&self, folder: &str) -> impl Iterator<Item = &Name> + use<'_> {
        // `0` follows the slash.
        let (start, end) = match folder {
            "" => (Bound::Unbounded, Bound::Unbounded),
            _ => (Bound::Included(format!("{folder}/")), Bound::Excluded(format!("{folder}0"))),
        };
        self.seen.range((start, end)).map(|(name, _)| name)
    }

    fn remove(&mut self, name: &str) {
        let Some(seen) = self.seen.remove(name) else { return };
        if !seen.is_log {
            self.stirred = Instant::now();
        }
        self.note_vanished(name);
        if seen.kind == Kind::Folder {
            Vec::from_iter(self.below(name).cloned())
                .iter()
                .for_each(|it| drop(self.seen.remove(it)));
        }
    }

    fn note_vanished(&mut self, name: &str) {
        let last = crate::data::checkpoint::naming::last_name(name);
        if self.vanished.len() < MOST_VANISHED && last.contains(|c: char| c.is_ascii_digit()) {
            self.vanished.insert(name.to_owned(), Instant::now());
        }
    }

    fn warn_once(&mut self, path: &Path, what: &str) {
        if self.warned.len() < 10 && self.warned.insert(path.to_owned()) {
            warn!("checkpoint: {} {what}", shown(&self.root.join(path)));
        }
    }
}

fn is_absence(error: &std::io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}
