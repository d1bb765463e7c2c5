//! Threads for work on the user's volumes, where any call may take minutes or never return.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};
use std::time::{Duration, Instant};

use nix::sys::signal::SigSet;

use super::console::{Stream, queue};
use super::mode::{Mode, mode};

/// How long the start of a job waits to hear whether a folder can be used.
pub const FIRST_ANSWER: Duration = Duration::from_secs(1);
/// After a stop the platform's clock is running, and no task gets longer.
const AFTER_A_STOP: Duration = Duration::from_secs(2);
/// The longest that the event loop blocks for a task.
const QUICK_ANSWER: Duration = Duration::from_millis(1);

static THREADS: AtomicUsize = AtomicUsize::new(0);

/// Whether a thread is still at work. One that waits for a volume may outlast even `exit`.
pub fn is_in_use() -> bool {
    THREADS.load(Relaxed) > 0
}

/// Work on a volume, which is abandoned if it takes too long.
pub struct Task<T>(io::Result<Receiver<T>>);

impl<T: Send + 'static> Task<T> {
    /// `work` has none of the process's descriptors. So it may log, but must not be given an open
    /// file, start a program or wake the runtime.
    pub fn start(work: impl FnOnce() -> T + Send + 'static) -> Self {
        let (sender, result) = sync_channel(1);
        // Whoever waited may have given up.
        Self(spawn(move || drop(sender.send(work()))).map(|()| result))
    }

    pub async fn within(self, limit: Duration) -> io::Result<T> {
        let (result, started) = (self.0?, Instant::now());
        // Most work ends at once, and the timer below would add a millisecond or two to each.
        if let Ok(value) = result.recv_timeout(QUICK_ANSWER) {
            return Ok(value);
        }
        loop {
            let is_stopped = mode() == Mode::Stopped;
            let limit = if is_stopped { limit.min(AFTER_A_STOP) } else { limit };
            match result.try_recv() {
                Ok(value) => return Ok(value),
                Err(TryRecvError::Empty) if started.elapsed() < limit => {}
                Err(_) => return Err(no_answer()),
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// Like `within`, for when the event loop is not running.
    pub fn block_for(self, limit: Duration) -> io::Result<T> {
        self.0?.recv_timeout(limit).map_err(|_| no_answer())
    }
}

fn no_answer() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "its volume did not answer in time")
}

/// Starts a thread under the rules of `Task::start`.
pub(super) fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    // The console's thread must start first, or it would inherit the empty table of descriptors.
    queue(Stream::Stderr).wake_writer();
    THREADS.fetch_add(1, Relaxed);
    let started = std::thread::Builder::new().name("volume".into()).spawn(|| {
        leave_descriptors();
        work();
        THREADS.fetch_sub(1, Relaxed);
    });
    started.map(drop).inspect_err(|_| _ = THREADS.fetch_sub(1, Relaxed))
}

/// Gives this thread an empty table of descriptors. Each program that trainit starts would
/// otherwise close its copy of the thread's files, and on NFS or FUSE that waits for the volume.
fn leave_descriptors() {
    // Signal handlers write to pipes, so they have to run on other threads.
    if SigSet::all().thread_block().is_ok() {
        // SAFETY: other threads keep their descriptors, and this one uses only those that it opens
        // later. Before Linux 5.9 the call fails, and the table stays shared.
        unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
    }
}
