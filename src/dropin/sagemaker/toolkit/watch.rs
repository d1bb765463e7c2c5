//! Reports each file under a folder when it is finished: closed after writing, or moved in.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags as Event, InitFlags, Inotify, WatchDescriptor};

pub struct Watcher {
    pub root: PathBuf,
    /// Readable when `finished` may have files.
    pub inotify: Inotify,
    folders: HashMap<WatchDescriptor, PathBuf>,
    /// How each file looked when it was last reported.
    reported: HashMap<PathBuf, Version>,
}

/// Inode, size and time of the last change.
type Version = (u64, u64, i64, i64);

impl Watcher {
    /// It reports nothing until the first `scan`.
    pub fn new(root: PathBuf) -> nix::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
        Ok(Self { root, inotify, folders: HashMap::new(), reported: HashMap::new() })
    }

    /// Every file that differs from its last report, by its path under the root.
    pub fn scan(&mut self) -> Vec<PathBuf> {
        self.scan_folder(PathBuf::new())
    }

    /// The files finished since the last call. It does not block.
    pub fn finished(&mut self) -> Vec<PathBuf> {
        let mut files = Vec::new();
        for event in self.inotify.read_events().unwrap_or_default() {
            if event.mask.contains(Event::IN_Q_OVERFLOW) {
                files.extend(self.scan());
            } else if event.mask.contains(Event::IN_IGNORED) {
                self.folders.remove(&event.wd);
            } else if let Some((folder, name)) = self.folders.get(&event.wd).zip(event.name) {
                let path = folder.join(name);
                if event.mask.contains(Event::IN_ISDIR) {
                    files.extend(self.scan_folder(path));
                } else if !event.mask.contains(Event::IN_CREATE) {
                    // Timestamps are too coarse to rule out a change that an event announces.
                    self.reported.remove(&path);
                    files.extend(self.if_changed(path));
                }
            }
        }
        files
    }

    /// Each folder is watched before it is listed, so no file slips in between.
    fn scan_folder(&mut self, top: PathBuf) -> Vec<PathBuf> {
        let events = Event::IN_CLOSE_WRITE | Event::IN_MOVED_TO | Event::IN_CREATE;
        let (mut files, mut pending) = (Vec::new(), vec![top]);
        while let Some(folder) = pending.pop() {
            let absolute = self.root.join(&folder);
            match self.inotify.add_watch(&absolute, events) {
                Ok(watch) => drop(self.folders.insert(watch, folder.clone())),
                // The program has removed it again.
                Err(Errno::ENOENT) => continue,
                Err(cause) => tracing::warn!(
                    "cannot watch {}, so it is uploaded only at the end: {cause}",
                    absolute.display()
                ),
            }
            for entry in std::fs::read_dir(absolute).into_iter().flatten().flatten() {
                let path = folder.join(entry.file_name());
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    pending.push(path);
                } else {
                    files.extend(self.if_changed(path));
                }
            }
        }
        files
    }

    /// Links and pipes are never reported.
    fn if_changed(&mut self, path: PathBuf) -> Option<PathBuf> {
        let file = self.root.join(&path).symlink_metadata().ok().filter(|file| file.is_file())?;
        let version = (file.ino(), file.size(), file.ctime(), file.ctime_nsec());
        (self.reported.insert(path.clone(), version) != Some(version)).then_some(path)
    }
}
