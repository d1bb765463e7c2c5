//! Carries one output stream of one process to the console and its file, on a thread of its own.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::fcntl::{SpliceFFlags, tee};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;

use super::console::{Stream, queue};
use super::files::LogFile;
use super::lines::{Splitter, Style, for_each_line};
use super::mode::wait_up_to;

const READ_BYTES: usize = 64 << 10;
const TAIL_BYTES: usize = 8 << 10;
const TAIL_LINES: usize = 20;
/// How long a failure report waits for a dead process's last lines to be logged before it.
const TAIL_DEADLINE: Duration = Duration::from_millis(100);

/// The streams that have not ended, which the exit waits for.
static OPEN: Mutex<Vec<Arc<Pipe>>> = Mutex::new(Vec::new());

/// Sees every line of a stream, without its ending.
pub type Observer = Arc<dyn Fn(&[u8]) + Send + Sync>;

/// When a process, or any process of a node, last wrote anything.
#[derive(Clone, Default)]
pub struct Activity {
    last: Arc<Mutex<Option<Instant>>>,
    whole: Option<Box<Activity>>,
}

impl Activity {
    /// A new one, whose output also counts as output of `self`.
    pub fn part(&self) -> Self {
        Self { last: Arc::default(), whole: Some(Box::new(self.clone())) }
    }

    pub fn since_output(&self) -> Option<Duration> {
        self.last.lock().map(|last| last.elapsed())
    }

    fn touch(&self) {
        *self.last.lock() = Some(Instant::now());
        self.whole.iter().for_each(|whole| whole.touch());
    }
}

pub struct Pump {
    pub stream: Stream,
    pub style: Style,
    /// Gets the bytes unchanged.
    pub file: Option<LogFile>,
    pub activity: Activity,
    pub observer: Option<Observer>,
}

/// The end of what a stream has carried.
#[derive(Clone)]
pub struct Tail(Arc<Pipe>);

struct Pipe {
    reader: PipeReader,
    tail: Mutex<Vec<u8>>,
}

impl Pump {
    /// Returns the pipe for the process to write to.
    pub fn start(self) -> io::Result<(PipeWriter, Tail)> {
        let (reader, writer) = io::pipe()?;
        let pipe = Arc::new(Pipe { reader, tail: Mutex::default() });
        let tail = Tail(pipe.clone());
        // The lock keeps the thread from removing its pipe before that is added.
        let mut open = OPEN.lock();
        std::thread::Builder::new().spawn(move || {
            self.carry(&pipe);
            OPEN.lock().retain(|other| !Arc::ptr_eq(other, &pipe));
        })?;
        open.push(tail.0.clone());
        Ok((writer, tail))
    }

    fn carry(mut self, pipe: &Pipe) {
        let file = self.file.take();
        let (mut buffer, mut out) = (vec![0; READ_BYTES], Vec::new());
        let mut splitter = Splitter::default();
        let mut show = |lines: &[u8], after_return| self.show(lines, after_return, &mut out);
        let mut show_unfinished_at: Option<Instant> = None;
        let mut is_in_a_line = false;
        loop {
            let timeout = show_unfinished_at.map(|at| at.saturating_duration_since(Instant::now()));
            if pipe.wait(timeout).is_empty() {
                splitter.flush(&mut show);
                show_unfinished_at = None;
                continue;
            }
            let bytes = match pipe.read(&mut buffer) {
                Ok(length @ 1..) => &buffer[..length],
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                _ => break,
            };
            self.activity.touch();
            is_in_a_line = !bytes.ends_with(b"\n");
            if let Some(file) = &file {
                // A rank that waits for its log file has not stalled.
                file.push(bytes, || self.activity.touch());
            }
            if matches!(self.style, Style::Raw) {
                queue(self.stream).push(bytes);
            }
            splitter.feed(bytes, |lines, after_return| {
                show_unfinished_at = None;
                show(lines, after_return);
            });
            // Counted from the line's first byte, so that a trickle of dots shows too.
            show_unfinished_at = splitter
                .timeout()
                .map(|timeout| show_unfinished_at.unwrap_or(Instant::now() + timeout));
        }
        if is_in_a_line && matches!(self.style, Style::Plain) {
            // Another process's line would otherwise go on where this one ends.
            splitter.feed(b"\n", &mut show);
        }
        splitter.flush(show);
    }

    fn show(&self, lines: &[u8], after_return: bool, out: &mut Vec<u8>) {
        if let Some(observer) = &self.observer {
            for_each_line(lines, after_return, |line| observer(line));
        }
        out.clear();
        self.style.render(lines, after_return, out);
        if !out.is_empty() {
            queue(self.stream).push(out);
        }
    }
}

/// Whether a pump has yet to reach the end of its stream. A stream that still has a writer may
/// never end, so it counts only if `counts_endless`.
pub(super) fn any_has_more(counts_endless: bool) -> bool {
    OPEN.lock().iter().any(|pipe| counts_endless || pipe.has(PollFlags::POLLHUP))
}

impl Pipe {
    /// No flags means that the time ran out.
    fn wait(&self, timeout: Option<Duration>) -> PollFlags {
        let timeout = timeout.and_then(|time| time.try_into().ok()).unwrap_or(PollTimeout::NONE);
        let mut watched = [PollFd::new(self.reader.as_fd(), PollFlags::POLLIN)];
        while poll(&mut watched, timeout) == Err(nix::Error::EINTR) {}
        watched[0].revents().unwrap_or(PollFlags::POLLERR)
    }

    fn has(&self, event: PollFlags) -> bool {
        self.wait(Some(Duration::ZERO)).contains(event)
    }

    /// Reads under the lock, so that whatever has left the pipe is in the tail.
    fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut tail = self.tail.lock();
        let length = (&self.reader).read(buffer)?;
        tail.extend_from_slice(&buffer[length.saturating_sub(TAIL_BYTES)..length]);
        let excess = tail.len().saturating_sub(TAIL_BYTES);
        tail.drain(..excess);
        Ok(length)
    }

    /// The tail, followed by what a pump that waits for a slow reader has left in the pipe.
    fn last_bytes(&self) -> Vec<u8> {
        let tail = self.tail.lock();
        let mut bytes = [&tail[..], &self.peek().unwrap_or_default()].concat();
        bytes.split_off(bytes.len().saturating_sub(TAIL_BYTES))
    }

    /// Copies the pipe's content and leaves it there.
    fn peek(&self) -> io::Result<Vec<u8>> {
        let (mut copy, writer) = io::pipe()?;
        let mut bytes = vec![0; READ_BYTES];
        let length = tee(&self.reader, &writer, bytes.len(), SpliceFFlags::SPLICE_F_NONBLOCK)?;
        bytes.truncate(length);
        copy.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}

impl Tail {
    /// The last lines, including those still in the pipe.
    pub async fn lines(&self) -> Vec<String> {
        wait_up_to(TAIL_DEADLINE, || self.0.has(PollFlags::POLLIN)).await;
        let text = String::from_utf8_lossy(&self.0.last_bytes()).into_owned();
        // Of a line that was redrawn, only its last state says anything.
        let shown = text.lines().filter_map(|line| line.rsplit('\r').find(|part| !part.is_empty()));
        let mut lines: Vec<String> = shown.rev().take(TAIL_LINES).map(String::from).collect();
        lines.reverse();
        lines
    }
}
