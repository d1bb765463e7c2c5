//! Log files, each behind a queue and a thread, so that their volume holds up nothing else.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tracing::warn;

use super::mode::{Mode, RECHECK, mode};
use super::volume;

/// What all files together may fall behind by, before ranks wait or output is dropped.
const BACKLOG_BYTES: usize = 16 << 20;
/// A file may queue this much in any case.
const OWN_BYTES: usize = 128 << 10;
const CHUNK_BYTES: usize = 64 << 10;
/// How long the exit of a stopped job waits for a file, even one that makes progress.
const AFTER_A_STOP: Duration = Duration::from_secs(1);

/// Each path has one queue, which keeps the output of successive attempts in order.
static FILES: Mutex<BTreeMap<PathBuf, Arc<Queue>>> = Mutex::new(BTreeMap::new());
static BACKLOG: AtomicUsize = AtomicUsize::new(0);

/// The file is closed once every handle to it is dropped and all is written.
pub struct LogFile(Arc<Queue>);

struct Queue {
    path: PathBuf,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    chunks: VecDeque<Chunk>,
    /// In the chunks, and in the one that is being written.
    unwritten_bytes: usize,
    handles: usize,
    has_thread: bool,
    /// How long the thread has had work. `None` while it has none.
    lag: Option<Lag>,
    dropped_bytes: usize,
    is_given_up: bool,
    /// How long ranks that were told to stop have waited for it.
    held_up_for: Duration,
}

enum Chunk {
    Output(Vec<u8>),
    /// This many bytes were dropped.
    Gap(usize),
}

#[derive(Clone, Copy)]
struct Lag {
    since: Instant,
    last_progress: Instant,
}

impl LogFile {
    /// Returns at once. The file's thread calls `first`, and then opens the file for appending.
    pub fn open(path: &Path, first: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        let new = || Queue { path: path.into(), state: Mutex::default(), changed: Condvar::new() };
        let queue = FILES.lock().entry(path.into()).or_insert_with(|| new().into()).clone();
        let mut state = queue.state.lock();
        if !state.has_thread {
            let queue = queue.clone();
            volume::spawn(move || {
                first();
                queue.serve();
            })?;
            state.has_thread = true;
            state.start_lag();
        }
        state.handles += 1;
        drop(state);
        Ok(Self(queue))
    }

    /// Once the backlog is full, this waits for a volume that still answers.
    pub(super) fn push(&self, bytes: &[u8], while_waiting: impl Fn()) {
        let Queue { path, state, changed } = &*self.0;
        let mut state = state.lock();
        while state.is_full() && state.is_worth_waiting_for() {
            while_waiting();
            let (started, is_ending) = (Instant::now(), mode() != Mode::Running);
            changed.wait_for(&mut state, RECHECK);
            let held_up_for = state.held_up_for + started.elapsed();
            state.held_up_for = if is_ending { held_up_for } else { Duration::ZERO };
        }
        if state.is_full() || state.is_given_up {
            if state.dropped_bytes == 0 {
                warn!("{} has fallen too far behind, and will have a gap", path.display());
            }
            state.leave_out(bytes.len());
        } else {
            state.append(bytes);
        }
        state.start_lag();
        changed.notify_all();
    }
}

impl Drop for LogFile {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.handles -= 1;
        state.start_lag();
        self.0.changed.notify_all();
    }
}

impl State {
    /// A file may hold as much as is still free, so one that hangs leaves room for the others.
    fn is_full(&self) -> bool {
        self.unwritten_bytes >= BACKLOG_BYTES.saturating_sub(BACKLOG.load(Relaxed)).max(OWN_BYTES)
    }

    fn is_worth_waiting_for(&self) -> bool {
        let answers = |lag: Lag| lag.last_progress.elapsed() < Mode::Running.timeout();
        // The limit is on the total wait, since a slow volume can cost the checkpoint too.
        let has_time = mode() == Mode::Running || self.held_up_for < Mode::Stopped.timeout();
        has_time && self.lag.is_some_and(answers)
    }

    fn start_lag(&mut self) {
        let now = Instant::now();
        self.lag.get_or_insert(Lag { since: now, last_progress: now });
    }

    fn append(&mut self, bytes: &[u8]) {
        match self.chunks.back_mut() {
            Some(Chunk::Output(last)) if last.len() + bytes.len() <= CHUNK_BYTES => {
                last.extend_from_slice(bytes)
            }
            _ => self.chunks.push_back(Chunk::Output(bytes.to_vec())),
        }
        self.unwritten_bytes += bytes.len();
        BACKLOG.fetch_add(bytes.len(), Relaxed);
    }

    fn leave_out(&mut self, bytes: usize) {
        match self.chunks.back_mut() {
            Some(Chunk::Gap(gap)) => *gap += bytes,
            _ => self.chunks.push_back(Chunk::Gap(bytes)),
        }
        self.dropped_bytes += bytes;
    }

    /// Takes bytes out of the backlog, unless `give_up` has done so.
    fn release(&mut self, bytes: usize, were_written: bool) {
        let bytes = bytes.min(self.unwritten_bytes);
        self.unwritten_bytes -= bytes;
        BACKLOG.fetch_sub(bytes, Relaxed);
        self.dropped_bytes += if were_written { 0 } else { bytes };
        self.lag.iter_mut().for_each(|lag| lag.last_progress = Instant::now());
    }

    fn give_up(&mut self) {
        self.is_given_up = true;
        self.chunks.clear();
        self.release(self.unwritten_bytes, false);
    }
}

impl Queue {
    fn serve(&self) {
        let mut state = self.state.lock();
        // A restart may bring a new handle while the file is being closed.
        loop {
            MutexGuard::unlocked(&mut state, || self.write_until_unused());
            if state.handles == 0 && state.chunks.is_empty() {
                (state.has_thread, state.lag) = (false, None);
                return;
            }
        }
    }

    fn write_until_unused(&self) {
        let mut file = self.check(self.create());
        // A pipe shows no progress until it has taken the whole of a write.
        let is_plain = file.iter().flat_map(File::metadata).all(|file| file.is_file());
        let step = if is_plain { CHUNK_BYTES } else { libc::PIPE_BUF };
        let mut write = |bytes: &[u8]| {
            file =
                file.take().and_then(|mut file| self.check(file.write_all(bytes).map(|()| file)));
            file.is_some()
        };
        while let Some(chunk) = self.next_chunk() {
            match chunk {
                Chunk::Gap(bytes) => {
                    write(format!("\ntrainit: dropped {bytes} bytes of output here\n").as_bytes());
                }
                Chunk::Output(output) => output.chunks(step).for_each(|part| {
                    let was_written = write(part);
                    self.state.lock().release(part.len(), was_written);
                    self.changed.notify_all();
                }),
            }
        }
        // A network file system may report a full disk only now.
        self.check(file.map_or(Ok(()), nix::unistd::close).map_err(io::Error::from));
    }

    fn create(&self) -> io::Result<File> {
        self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
        File::options().append(true).create(true).open(&self.path)
    }

    fn next_chunk(&self) -> Option<Chunk> {
        let mut state = self.state.lock();
        while state.chunks.is_empty() && state.handles > 0 {
            state.lag = None;
            self.changed.wait(&mut state);
        }
        state.chunks.pop_front()
    }

    /// Training matters more than its log.
    fn check<T>(&self, result: io::Result<T>) -> Option<T> {
        result.inspect_err(|error| warn!("{} is incomplete: {error}", self.path.display())).ok()
    }
}

pub(super) fn are_behind() -> bool {
    FILES.lock().values().any(|queue| queue.state.lock().lag.is_some())
}

/// Whether an exit that has waited since `ended` should wait on. This gives up on slow files.
pub(super) fn hold_up_exit(ended: Instant) -> bool {
    let is_too_slow = |lag: Lag| match mode() {
        Mode::Stopped => lag.since.max(ended).elapsed() >= AFTER_A_STOP,
        mode => lag.last_progress.max(ended).elapsed() >= mode.timeout(),
    };
    let mut holds_up = false;
    for queue in FILES.lock().values() {
        let mut state = queue.state.lock();
        match state.lag.filter(|_| !state.is_given_up) {
            Some(lag) if is_too_slow(lag) => state.give_up(),
            lag => holds_up |= lag.is_some(),
        }
    }
    holds_up
}

pub(super) fn report_losses() {
    let files = FILES.lock();
    let take = |queue: &Queue| std::mem::take(&mut queue.state.lock().dropped_bytes);
    let losses = files.iter().map(|(path, queue)| (path, take(queue)));
    let losses: Vec<_> = losses.filter(|&(_, bytes)| bytes > 0).collect();
    let Some(((first, _), rest)) = losses.split_first() else { return };
    let others = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
    let bytes: usize = losses.iter().map(|(_, bytes)| bytes).sum();
    warn!("dropped {bytes} bytes of output that {}{others} did not take", first.display());
}
