//! The operator's end of a session with one host's agent.

use std::io;
use std::path::Path;
use std::process::ChildStdin;
use std::sync::atomic::Ordering;
use std::sync::mpsc;
use std::time::Duration;

use super::client::Client;
use super::diagnosis::{Stage, with_disk_hint};
use crate::base::error::{Context, Error};
use crate::base::outcome::{Failure, Outcome};
use crate::fleet::console::Console;
use crate::fleet::protocol::{self, Frame, Reply, Request, Sender, Tar};

const PINGS_PER_TIMEOUT: u32 = 3;

pub struct Link {
    pub sender: Sender,
    /// Whether this session had to copy the binary.
    pub uploaded: bool,
    pub console: Console,
    client: Client,
    /// Dropping it ends the pings.
    _alive: mpsc::Sender<()>,
}

impl Link {
    pub fn new(
        client: Client,
        input: ChildStdin,
        host: &str,
        timeout: Duration,
        uploaded: bool,
    ) -> Self {
        client.in_session.store(true, Ordering::Relaxed);
        let sender = Sender::new(input);
        let (_alive, gone) = mpsc::channel();
        let pinger = sender.clone();
        std::thread::spawn(move || {
            while pinger.message(&Request::Ping(2 * timeout)).is_ok()
                && gone.recv_timeout(timeout / PINGS_PER_TIMEOUT)
                    == Err(mpsc::RecvTimeoutError::Timeout)
            {}
        });
        Self { sender, uploaded, console: Console::of(host), client, _alive }
    }

    pub fn ask(&mut self, request: &Request) -> Result<Reply, Failure> {
        self.send(request)?;
        self.reply()
    }

    pub fn send(&mut self, request: &Request) -> Outcome {
        match self.sender.message(request) {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                Err(Error::settings(format!("cannot send the job to the host: {error}")).into())
            }
            sent => sent.map_err(|_| self.lost()),
        }
    }

    /// The next reply. Output that comes first is shown.
    pub fn reply(&mut self) -> Result<Reply, Failure> {
        let reply = loop {
            match protocol::receive(&mut self.client.output) {
                Ok(Frame::Output(stream, bytes)) => self.console.show(stream, &bytes),
                Ok(Frame::Message(Reply::Failed(failure))) => break Err(with_disk_hint(failure)),
                Ok(Frame::Message(reply)) => break Ok(reply),
                Ok(Frame::Data(_)) | Err(_) => break Err(self.lost()),
            }
        };
        if !matches!(reply, Ok(Reply::Launched(_))) {
            self.console.finish();
        }
        reply
    }

    pub fn send_archive(&mut self, fill: impl FnOnce(&mut Tar) -> io::Result<()>) -> Outcome {
        self.sender.archive(fill).map_err(|error| match error.kind() {
            io::ErrorKind::BrokenPipe => self.lost(),
            _ => Error::infrastructure(format!("cannot copy files to the host: {error}")).into(),
        })
    }

    pub fn receive_archive(&mut self, dest: &Path) -> Outcome {
        let mut failure = None;
        let next = || {
            failure = Some(match protocol::receive(&mut self.client.output) {
                Ok(Frame::Data(piece)) => return Ok(piece),
                Ok(Frame::Message(Reply::Failed(failure))) => with_disk_hint(failure),
                _ => self.lost(),
            });
            Err(io::ErrorKind::UnexpectedEof.into())
        };
        let unpacked = protocol::unpack(next, dest);
        let doing = format!("cannot write to {}", dest.display());
        failure.map_or_else(|| Ok(unpacked.or_infrastructure(doing)?), Err)
    }

    fn lost(&mut self) -> Failure {
        self.client.failure(Stage::Session).into()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.console.finish();
    }
}
