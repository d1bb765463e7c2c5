//! Reads a child's stdout and stderr on one thread, so that neither can fill up and block it.

use std::io::{PipeReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Child;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// The pipes that are still open, each with its index: 0 for stdout and 1 for stderr.
pub struct Pipes(Vec<(usize, PipeReader)>);

impl Pipes {
    pub fn of(child: &mut Child) -> Self {
        let both = [child.stdout.take().map(OwnedFd::from), child.stderr.take().map(OwnedFd::from)];
        Self((0..).zip(both).filter_map(|(index, pipe)| Some((index, pipe?.into()))).collect())
    }

    pub fn are_closed(&self) -> bool {
        self.0.is_empty()
    }

    /// Waits for output and passes it to `take`. Returns whether any pipe was ready in time.
    pub fn read(&mut self, timeout: Duration, mut take: impl FnMut(usize, &[u8])) -> bool {
        let mut polled: Vec<_> =
            self.0.iter().map(|(_, pipe)| PollFd::new(pipe.as_fd(), PollFlags::POLLIN)).collect();
        let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
        // An interrupted wait counts as an empty one, and the caller comes round again.
        if polled.is_empty() || poll(&mut polled, timeout).unwrap_or(0) == 0 {
            return false;
        }
        let ready: Vec<_> = polled.iter().map(|pipe| pipe.any().unwrap_or(true)).collect();
        let (mut ready, mut buffer) = (ready.into_iter(), vec![0; 64 * 1024]);
        self.0.retain_mut(|(index, pipe)| {
            if ready.next() == Some(true) {
                let Ok(length @ 1..) = pipe.read(&mut buffer) else { return false };
                take(*index, &buffer[..length]);
            }
            true
        });
        true
    }
}
