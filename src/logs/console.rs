//! Bounded queues in front of stdout and stderr, so that a reader who stops reading cannot block
//! the supervisor, and writers never tear each other's lines.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Condvar, LazyLock, Mutex, Once, PoisonError};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::fstat;

use super::{Stream, lock};

/// Ranks wait for the reader once this much is queued.
const QUEUE_BYTES: usize = 512 << 10;
/// trainit's own messages never wait; beyond this they are dropped.
const MESSAGE_QUEUE_BYTES: usize = 4 << 20;
/// While a job is stopping, a reader that takes nothing for this long loses output.
const PATIENCE_WHEN_STOPPING: Duration = Duration::from_millis(500);
/// The same once a job has ended by itself.
const PATIENCE_AT_EXIT: Duration = Duration::from_secs(30);
/// The unit in which a reader's progress is noticed.
const WRITE_BYTES: usize = 64 << 10;

static STOPPING: AtomicBool = AtomicBool::new(false);
static OPEN_PUMPS: AtomicUsize = AtomicUsize::new(0);
static STDOUT: Queue = Queue::new(Stream::Stdout);
static STDERR: Queue = Queue::new(Stream::Stderr);

/// After `2>&1` two writers would tear each other's lines, so one serves both.
static MERGED: LazyLock<bool> =
    LazyLock::new(|| match (fstat(io::stdout()), fstat(io::stderr())) {
        (Ok(out), Ok(err)) => (out.st_dev, out.st_ino) == (err.st_dev, err.st_ino),
        _ => false,
    });

pub(super) struct Queue {
    stream: Stream,
    state: Mutex<State>,
    changed: Condvar,
    writer: Once,
}

struct State {
    waiting: Vec<u8>,
    /// When the write now in progress began.
    writing_since: Option<Instant>,
    dropped_bytes: usize,
}

impl State {
    fn is_blocked_for(&self, patience: Duration) -> bool {
        self.writing_since.is_some_and(|since| since.elapsed() >= patience)
    }
}

pub(super) fn queue(stream: Stream) -> &'static Queue {
    if stream == Stream::Stdout && !*MERGED { &STDOUT } else { &STDERR }
}

impl Queue {
    const fn new(stream: Stream) -> Self {
        let state = State { waiting: Vec::new(), writing_since: None, dropped_bytes: 0 };
        Self { stream, state: Mutex::new(state), changed: Condvar::new(), writer: Once::new() }
    }

    /// Waits for room, unless that would hold up a job that is stopping.
    pub(super) fn push(&'static self, lines: &[u8]) {
        let mut state = lock(&self.state);
        while state.waiting.len() >= QUEUE_BYTES {
            if STOPPING.load(Relaxed) && state.is_blocked_for(PATIENCE_WHEN_STOPPING) {
                state.dropped_bytes += lines.len();
                return;
            }
            let woken = self.changed.wait_timeout(state, PATIENCE_WHEN_STOPPING / 5);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        state.waiting.extend_from_slice(lines);
        drop(state);
        self.wake_writer();
    }

    pub(super) fn push_without_waiting(&'static self, lines: &[u8]) {
        let mut state = lock(&self.state);
        if state.waiting.len() < MESSAGE_QUEUE_BYTES {
            state.waiting.extend_from_slice(lines);
        }
        drop(state);
        self.wake_writer();
    }

    fn wake_writer(&'static self) {
        self.writer.call_once(|| {
            if let Err(error) = std::thread::Builder::new().spawn(|| self.write_forever()) {
                let _ = writeln!(io::stderr(), "trainit: error: cannot start logging: {error}");
            }
        });
        self.changed.notify_all();
    }

    fn write_forever(&self) {
        let (stdout, stderr) = (io::stdout(), io::stderr());
        let target = if self.stream == Stream::Stdout { stdout.as_fd() } else { stderr.as_fd() };
        let mut batch = Vec::new();
        loop {
            let mut state = lock(&self.state);
            state.writing_since = None;
            let woken = self.changed.wait_while(state, |state| state.waiting.is_empty());
            state = woken.unwrap_or_else(PoisonError::into_inner);
            batch.clear();
            std::mem::swap(&mut batch, &mut state.waiting);
            state.writing_since = Some(Instant::now());
            drop(state);
            self.changed.notify_all();
            for part in batch.chunks(WRITE_BYTES) {
                write_all(target, part);
                lock(&self.state).writing_since = Some(Instant::now());
            }
        }
    }
}

fn write_all(target: BorrowedFd<'_>, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        match nix::unistd::write(target, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::EINTR) => {}
            // Another process that shares the stream made it non-blocking.
            Err(Errno::EAGAIN) => {
                let _ = poll(&mut [PollFd::new(target, PollFlags::POLLOUT)], PollTimeout::NONE);
            }
            // The reader is gone. Training matters more than its log.
            Err(_) => return,
        }
    }
}

/// Keeps `flush` waiting for as long as it lives.
pub(super) struct OpenPump(());

impl OpenPump {
    pub(super) fn new() -> Self {
        OPEN_PUMPS.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for OpenPump {
    fn drop(&mut self) {
        OPEN_PUMPS.fetch_sub(1, Relaxed);
    }
}

/// Whether output is dropped, rather than ranks held up, when nobody reads it.
pub fn stop_waiting_for_readers(stopping: bool) {
    STOPPING.store(stopping, Relaxed);
}

/// Waits until all output is written, for as long as its readers keep reading.
pub async fn flush() {
    /// Only a process outside the job can still hold a pipe open.
    const OPEN_PIPE_DEADLINE: Duration = Duration::from_millis(500);
    let started = Instant::now();
    loop {
        let patience =
            if STOPPING.load(Relaxed) { PATIENCE_WHEN_STOPPING } else { PATIENCE_AT_EXIT };
        let pumping = OPEN_PUMPS.load(Relaxed) > 0 && started.elapsed() < OPEN_PIPE_DEADLINE;
        let busy = [&STDOUT, &STDERR].iter().any(|queue| {
            let state = lock(&queue.state);
            let has_work = state.writing_since.is_some() || !state.waiting.is_empty();
            has_work && !state.is_blocked_for(patience)
        });
        if !pumping && !busy {
            let dropped = std::mem::take(&mut lock(&STDOUT.state).dropped_bytes)
                + std::mem::take(&mut lock(&STDERR.state).dropped_bytes);
            if dropped == 0 {
                return;
            }
            tracing::warn!("dropped {dropped} bytes of output that nobody read during the stop");
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}
