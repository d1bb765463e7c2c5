//! The agent's end of the connection. Every wait here ends when the operator hangs up.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::base::error::{Context, Error, Result};
use crate::fleet::protocol::{self, Frame, MARK, Reply, Request, Sender, Stream};

const QUEUED_FRAMES: usize = 16;
const FIRST_PING: Duration = Duration::from_secs(60);
const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

type OnHangup = Arc<Mutex<Option<Box<dyn FnOnce() + Send>>>>;

pub struct Session {
    pub sender: Sender,
    pub hangup: CancellationToken,
    frames: Receiver<Frame<Request>>,
    on_hangup: OnHangup,
}

impl Session {
    /// `on_signal` gets the fields of each `Request::Signal`, on another thread.
    pub fn open(on_signal: impl Fn(&str, &str, bool) + Send + 'static) -> Result<Self> {
        let streams = || {
            let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
            let sender = Sender::new(File::from(io::stdout().as_fd().try_clone_to_owned()?));
            let greeting = format!("{MARK} agent {}\n", protocol::VERSION);
            sender.unframed(greeting.as_bytes()).map(|()| (input, sender))
        };
        let (input, sender) = streams().or_infrastructure("cannot talk to the operator")?;
        let (queue, frames) = sync_channel(QUEUED_FRAMES);
        let (hangup, on_hangup) = (CancellationToken::new(), OnHangup::default());
        let (notice, action) = (hangup.clone(), on_hangup.clone());
        std::thread::spawn(move || {
            let mut input = TimedInput { input, timeout: FIRST_PING };
            while let Ok(frame) = protocol::receive(&mut input) {
                match frame {
                    Frame::Message(Request::Ping(timeout)) => input.timeout = timeout,
                    Frame::Message(Request::Signal { job, id, kill }) => on_signal(&job, &id, kill),
                    // The receiver goes only when the agent exits.
                    frame => drop(queue.send(frame)),
                }
            }
            // This thread does it, because the main one may be stuck writing to a dead connection.
            run_once(&action);
            notice.cancel();
        });
        Ok(Self { sender, hangup, frames, on_hangup })
    }

    /// `None` once the operator is gone.
    pub fn next_request(&self) -> Option<Request> {
        // A request that failed early leaves its tar unread.
        self.frames.iter().find_map(|frame| match frame {
            Frame::Message(request) => Some(request),
            _ => None,
        })
    }

    pub fn reply(&self, reply: &Reply) {
        self.check(self.sender.message(reply));
    }

    pub fn output(&self, stream: Stream, bytes: &[u8]) {
        self.check(self.sender.output(stream, bytes));
    }

    fn check(&self, sent: io::Result<()>) {
        if sent.is_err() {
            self.hangup.cancel();
        }
    }

    pub fn receive_archive(&self, dest: &Path) -> Result<()> {
        let next = || match self.frames.recv() {
            Ok(Frame::Data(piece)) => Ok(piece),
            _ => Err(io::Error::other("the transfer was cut short")),
        };
        protocol::unpack(next, dest).or_infrastructure("cannot store the copied files")
    }

    pub fn on_hangup(&self, action: impl FnOnce() + Send + 'static) {
        *self.on_hangup.lock() = Some(Box::new(action));
    }

    pub fn wait_until(&self, mut condition: impl FnMut() -> bool) -> Result<()> {
        let since = Instant::now();
        while !condition() {
            self.pause(since)?;
        }
        Ok(())
    }

    /// The pause grows with the time that nothing has happened.
    pub fn pause(&self, idle_since: Instant) -> Result<()> {
        if self.hangup.is_cancelled() {
            return Err(hung_up());
        }
        std::thread::sleep((idle_since.elapsed() / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        Ok(())
    }
}

impl Drop for Session {
    /// The action may have been set after the hangup.
    fn drop(&mut self) {
        run_once(&self.on_hangup);
    }
}

pub fn hung_up() -> Error {
    Error::infrastructure("the operator has gone")
}

fn run_once(action: &OnHangup) {
    if let Some(action) = action.lock().take() {
        action();
    }
}

/// sshd may take hours to notice a connection that fell silent, so reads have a deadline.
struct TimedInput {
    input: File,
    timeout: Duration,
}

impl Read for TimedInput {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let timeout = self.timeout.try_into().unwrap_or(PollTimeout::MAX);
        match poll(&mut [PollFd::new(self.input.as_fd(), PollFlags::POLLIN)], timeout)? {
            0 => Err(io::ErrorKind::TimedOut.into()),
            _ => self.input.read(buffer),
        }
    }
}
