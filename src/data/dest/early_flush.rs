//! Lets the disk work on small files while more arrive, so that little is left for the flush at
//! the end. The kernel would wait half a minute.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cap_std::fs::Dir;

use crate::data::folders::is_local;

/// With so many, the flush at the end is of the whole file system too.
const FILES_A_FLUSH: usize = 2048;

pub struct EarlyFlush {
    /// A flush that is under way holds a clone.
    dir: Option<Arc<Dir>>,
    files: AtomicUsize,
}

impl EarlyFlush {
    /// `dir` must not be the handle that is flushed at the end, as each is told of a failure once.
    pub fn new(dir: &Dir, will_flush: bool) -> Self {
        // A network file system writes each file as it is closed.
        let dir = (will_flush && is_local(dir)).then(|| dir.try_clone().ok()).flatten();
        Self { dir: dir.map(Arc::new), files: AtomicUsize::new(0) }
    }

    pub fn add_file(&self) {
        let Some(dir) = &self.dir else { return };
        let is_due =
            self.files.fetch_add(1, Relaxed) >= FILES_A_FLUSH && Arc::strong_count(dir) == 1;
        if is_due && self.files.swap(0, Relaxed) >= FILES_A_FLUSH {
            let dir = dir.clone();
            // The flush at the end does what this leaves undone, and reports any failure.
            let thread = std::thread::Builder::new().name("data-flush".into());
            let _ = thread.spawn(move || nix::unistd::syncfs(&*dir));
        }
    }
}
