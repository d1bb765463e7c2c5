//! Tells of each name that appears or vanishes below a folder, for moments that no request shows.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify, WatchDescriptor};

/// Dropping it ends the watch.
pub struct Tripwire {
    _alive: Arc<()>,
}

impl Tripwire {
    pub fn start(root: &Path, changed: impl Fn() + Send + 'static) -> Self {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).unwrap();
        let mut folders = HashMap::new();
        watch(&inotify, root, &mut folders);
        let alive = Arc::new(());
        let owner = Arc::downgrade(&alive);
        std::thread::spawn(move || {
            while owner.strong_count() > 0 {
                let _ = poll(&mut [PollFd::new(inotify.as_fd(), PollFlags::POLLIN)], 500u16);
                for event in inotify.read_events().unwrap_or_default() {
                    let Some(name) = event.name.filter(|_| owner.strong_count() > 0) else {
                        continue;
                    };
                    changed();
                    if event.mask.contains(Flags::IN_ISDIR) {
                        watch(&inotify, &folders[&event.wd].join(name), &mut folders);
                    }
                }
            }
        });
        Self { _alive: alive }
    }
}

fn watch(inotify: &Inotify, root: &Path, folders: &mut HashMap<WatchDescriptor, PathBuf>) {
    let changes = Flags::IN_CREATE | Flags::IN_DELETE | Flags::IN_MOVED_TO | Flags::IN_ONLYDIR;
    for entry in walkdir::WalkDir::new(root).into_iter().flatten() {
        if let Ok(descriptor) = inotify.add_watch(entry.path(), changes) {
            folders.insert(descriptor, entry.into_path());
        }
    }
}
