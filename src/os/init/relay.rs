//! The supervisor's end of the pipe over which init passes on signals.

use std::io::{self, PipeReader};

use nix::errno::Errno;
use nix::sys::signal::Signal;
use tokio::net::unix::pipe;

use super::tree::Family;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Received {
    pub signal: Signal,
    /// It came from the terminal, so every process in our group already has it.
    pub typed: bool,
}

/// Whether the signal asks a job to end.
pub fn is_stop(signal: Signal) -> bool {
    matches!(signal, Signal::SIGTERM | Signal::SIGINT | Signal::SIGHUP | Signal::SIGQUIT)
}

pub struct Relay {
    pipe: pipe::Receiver,
    pub family: Family,
}

impl Relay {
    pub fn new(pipe: PipeReader, family: Family) -> io::Result<Self> {
        Ok(Self { pipe: pipe::Receiver::from_owned_fd(pipe.into())?, family })
    }

    /// Returns at the next request to end, or when init is dead.
    pub async fn next_stop(&self) {
        while self.next().await.is_some_and(|received| !is_stop(received.signal)) {}
    }

    /// The next signal, or `None` once init is dead. Safe to cancel.
    pub async fn next(&self) -> Option<Received> {
        let mut record = [0; 2];
        // Read before waiting: the runtime does not yet know of a signal that came during start-up.
        loop {
            match nix::unistd::read(&self.pipe, &mut record) {
                Ok(2) => break,
                Err(Errno::EAGAIN | Errno::EINTR) => self.pipe.readable().await.ok()?,
                _ => return None,
            }
            // This only clears the runtime's note that the pipe is readable.
            let _ = self.pipe.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
        }
        let signal = Signal::try_from(i32::from(record[0])).ok()?;
        Some(Received { signal, typed: record[1] != 0 })
    }
}
