//! The supervisor's end of the pipe over which init passes on signals.

use std::io::{self, PipeReader, Read};
use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Received {
    pub signal: Signal,
    /// It came from the terminal, so every process in our group already has it.
    pub typed: bool,
}

pub struct Relay {
    pipe: PipeReader,
    /// The root of the job's process tree.
    pub init: Pid,
}

impl Relay {
    pub(super) fn new(pipe: PipeReader, init: Pid) -> Self {
        Self { pipe, init }
    }

    /// The next signal, or `None` once init is dead. Safe to cancel.
    pub async fn next(&self) -> Option<Received> {
        while !self.is_pending() {
            let watched = AsyncFd::with_interest(self.pipe.as_fd(), Interest::READABLE).ok()?;
            watched.readable().await.ok()?.retain_ready();
        }
        self.read().ok()
    }

    /// Whether `next` would return at once.
    pub fn is_pending(&self) -> bool {
        let mut watched = [PollFd::new(self.pipe.as_fd(), PollFlags::POLLIN)];
        poll(&mut watched, PollTimeout::ZERO).is_ok_and(|ready| ready > 0)
    }

    fn read(&self) -> io::Result<Received> {
        let mut record = [0; 2];
        (&self.pipe).read_exact(&mut record)?;
        Ok(Received { signal: Signal::try_from(i32::from(record[0]))?, typed: record[1] != 0 })
    }
}
