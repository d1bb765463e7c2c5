//! Bounded queues in front of stdout and stderr, so that a reader who stops reading cannot block
//! the supervisor, and writers never tear each other's lines.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Once};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::fstat;
use parking_lot::{Condvar, Mutex};

use super::mode::{Mode, RECHECK, mode};

/// Ranks wait for the reader once this much is queued.
const QUEUE_BYTES: usize = 512 << 10;
/// trainit's own messages never wait; beyond this they are dropped.
const MESSAGE_QUEUE_BYTES: usize = 4 << 20;
/// A reader's progress shows only when a write ends, so a slow reader gets small ones.
const WRITE_BYTES: usize = 64 << 10;
const SLOW_WRITE_BYTES: usize = 4 << 10;
const SLOW_WRITE: Duration = Duration::from_millis(20);

/// Until this is set, a running job drops no output, however long its reader takes.
static IS_EXITING: AtomicBool = AtomicBool::new(false);
static STDOUT: LazyLock<Queue> = LazyLock::new(|| Queue::new(Stream::Stdout));
static STDERR: LazyLock<Queue> = LazyLock::new(|| Queue::new(Stream::Stderr));

/// After `2>&1` two writers would tear each other's lines, so one serves both.
static MERGED: LazyLock<bool> =
    LazyLock::new(|| match (fstat(io::stdout()), fstat(io::stderr())) {
        (Ok(out), Ok(err)) => (out.st_dev, out.st_ino) == (err.st_dev, err.st_ino),
        _ => false,
    });

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }
}

pub(super) struct Queue {
    stream: Stream,
    state: Mutex<State>,
    changed: Condvar,
    writer: Once,
}

#[derive(Default)]
struct State {
    waiting: Vec<u8>,
    /// When the write now in progress began.
    writing_since: Option<Instant>,
    /// What is left of the batch that is being written.
    unwritten_bytes: usize,
    dropped_bytes: usize,
}

impl State {
    fn is_blocked_for(&self, time: Duration) -> bool {
        self.writing_since.is_some_and(|since| since.elapsed() >= time)
    }
}

pub(super) fn queue(stream: Stream) -> &'static Queue {
    if stream == Stream::Stdout && !*MERGED { &STDOUT } else { &STDERR }
}

impl Queue {
    fn new(stream: Stream) -> Self {
        Self { stream, state: Mutex::default(), changed: Condvar::new(), writer: Once::new() }
    }

    /// Waits for room, unless that would hold up a job that is stopping.
    pub(super) fn push(&'static self, lines: &[u8]) {
        let mut state = self.state.lock();
        while state.waiting.len() >= QUEUE_BYTES {
            let mode = mode();
            let may_drop = mode != Mode::Running || IS_EXITING.load(Relaxed);
            if may_drop && state.is_blocked_for(mode.timeout()) {
                state.dropped_bytes += lines.len();
                return;
            }
            self.changed.wait_for(&mut state, RECHECK);
        }
        state.waiting.extend_from_slice(lines);
        drop(state);
        self.wake_writer();
    }

    pub(super) fn push_without_waiting(&'static self, lines: &[u8]) {
        let mut state = self.state.lock();
        if state.waiting.len() < MESSAGE_QUEUE_BYTES {
            state.waiting.extend_from_slice(lines);
        } else {
            state.dropped_bytes += lines.len();
        }
        drop(state);
        self.wake_writer();
    }

    pub(super) fn wake_writer(&'static self) {
        self.writer.call_once(|| {
            let thread = std::thread::Builder::new().name("console".into());
            if let Err(error) = thread.spawn(|| self.write_forever()) {
                let _ = writeln!(io::stderr(), "trainit: error: cannot start logging: {error}");
            }
        });
        self.changed.notify_all();
    }

    fn write_forever(&self) {
        let (stdout, stderr) = (io::stdout(), io::stderr());
        let target = if self.stream == Stream::Stdout { stdout.as_fd() } else { stderr.as_fd() };
        let (mut batch, mut step) = (Vec::new(), SLOW_WRITE_BYTES);
        loop {
            let mut state = self.state.lock();
            state.writing_since = None;
            self.changed.wait_while(&mut state, |state| state.waiting.is_empty());
            batch.clear();
            std::mem::swap(&mut batch, &mut state.waiting);
            (state.writing_since, state.unwritten_bytes) = (Some(Instant::now()), batch.len());
            drop(state);
            self.changed.notify_all();
            let mut rest = &batch[..];
            while let Some(part) =
                rest.split_off(..step.min(rest.len())).filter(|part| !part.is_empty())
            {
                let refused = write_all(target, part);
                let mut state = self.state.lock();
                state.dropped_bytes += refused;
                let was_slow = state.is_blocked_for(SLOW_WRITE);
                step = if was_slow { SLOW_WRITE_BYTES } else { (step + 256).min(WRITE_BYTES) };
                (state.writing_since, state.unwritten_bytes) = (Some(Instant::now()), rest.len());
            }
        }
    }
}

/// Returns how many bytes could not be written.
fn write_all(target: BorrowedFd<'_>, mut bytes: &[u8]) -> usize {
    while !bytes.is_empty() {
        match nix::unistd::write(target, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::EINTR) => {}
            // Another process that shares the stream made it non-blocking.
            Err(Errno::EAGAIN) => {
                let _ = poll(&mut [PollFd::new(target, PollFlags::POLLOUT)], PollTimeout::NONE);
            }
            // The reader is gone. Training matters more than its log.
            Err(_) => break,
        }
    }
    bytes.len()
}

/// Whether a reader that still reads has more to come.
pub(super) fn holds_up_exit() -> bool {
    IS_EXITING.store(true, Relaxed);
    let limit = mode().timeout();
    [&STDOUT, &STDERR].iter().any(|queue| {
        let state = queue.state.lock();
        let has_work = state.writing_since.is_some() || !state.waiting.is_empty();
        has_work && !state.is_blocked_for(limit)
    })
}

pub(super) fn report_losses() {
    let mut stdout = STDOUT.state.lock();
    let dropped = std::mem::take(&mut stdout.dropped_bytes)
        + std::mem::take(&mut stdout.unwritten_bytes)
        + std::mem::take(&mut stdout.waiting).len()
        + std::mem::take(&mut STDERR.state.lock().dropped_bytes);
    drop(stdout);
    if dropped > 0 {
        tracing::warn!("dropped {dropped} bytes of output that nobody read");
    }
}
