//! The agent's end of the connection. All that the agent waits for ends when the operator is gone.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::Folder;
use super::runs::RunDir;
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::outcome::Exit;
use crate::fleet::protocol::{self, CHUNK, EndedBy, Frame, MARK, Reply, Request, Sender, Stream};

const QUEUED_FRAMES: usize = 16;
const FIRST_PING: Duration = Duration::from_secs(60);
const LONGEST_NAP: Duration = Duration::from_millis(100);
/// From SIGTERM to SIGKILL for a command whose operator has gone.
const COMMAND_GRACE: Duration = Duration::from_secs(3);
/// How long output is still read after a command's exit, when a daemon it started holds the pipe.
const DRAIN: Duration = Duration::from_millis(200);
const TAIL_BYTES: usize = 4096;
const TAIL_LINES: usize = 10;

/// The attached run, and its id.
type Tether = Arc<Mutex<Option<(RunDir, String)>>>;

pub struct Session {
    pub sender: Sender,
    pub hangup: CancellationToken,
    frames: Receiver<Frame<Request>>,
    tether: Tether,
}

pub struct Ran {
    pub exit: Exit,
    pub stderr_tail: Vec<String>,
}

impl Session {
    pub fn open(folder: &Folder) -> Result<Self> {
        let streams = || {
            let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
            let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
            let greeting = format!("{MARK} agent {}\n", protocol::VERSION);
            io::Write::write_all(&mut output, greeting.as_bytes()).map(|()| (input, output))
        };
        let (input, output) = streams().or_infrastructure("cannot talk to the operator")?;
        let (queue, frames) = sync_channel(QUEUED_FRAMES);
        let (hangup, tether) = (CancellationToken::new(), Tether::default());
        let session = Self {
            sender: Sender::new(output),
            hangup: hangup.clone(),
            frames,
            tether: tether.clone(),
        };
        let folder = Folder { dir: folder.dir.clone(), state: folder.state.clone() };
        std::thread::spawn(move || {
            listen(Patient { input, patience: FIRST_PING }, &folder, &queue);
            // Here, because the main thread may be stuck writing to a dead connection.
            stop_tethered(&tether);
            hangup.cancel();
        });
        Ok(session)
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

    pub fn stop_on_hangup(&self, run: RunDir, id: String) {
        *self.tether.lock() = Some((run, id));
    }

    pub fn wait_until(&self, mut condition: impl FnMut() -> bool) -> Result<()> {
        let since = Instant::now();
        while !condition() {
            self.nap(since)?;
        }
        Ok(())
    }

    /// Sleeps the longer, the longer nothing has happened.
    pub fn nap(&self, idle_since: Instant) -> Result<()> {
        if self.hangup.is_cancelled() {
            return Err(gone());
        }
        std::thread::sleep((idle_since.elapsed() / 8).clamp(Duration::from_millis(2), LONGEST_NAP));
        Ok(())
    }

    /// Runs a command to its end and sends its output.
    pub fn run(&self, command: &mut Command) -> Result<Ran> {
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let mut child = command.spawn().map_err(|cause| {
            let kind = match cause.kind() {
                io::ErrorKind::NotFound => ErrorKind::CommandNotFound,
                _ => ErrorKind::NotExecutable,
            };
            Error::new(kind, format!("cannot run {}: {cause}", command.get_program().display()))
        })?;
        let stdout = child.stdout.take().map(|pipe| (Stream::Stdout, OwnedFd::from(pipe).into()));
        let stderr = child.stderr.take().map(|pipe| (Stream::Stderr, OwnedFd::from(pipe).into()));
        let mut pipes: Vec<(Stream, File)> = stdout.into_iter().chain(stderr).collect();
        let (mut tail, mut exited) = (Vec::new(), None);
        let mut active = Instant::now();
        loop {
            if self.hangup.is_cancelled() {
                end_group(&mut child);
                return Err(gone());
            }
            let relayed = self.relay(&mut pipes, &mut tail);
            if exited.is_none() {
                let status = child.try_wait().or_infrastructure("cannot wait for the command")?;
                exited = status.map(|status| (Exit::from(status), Instant::now()));
            }
            match exited {
                Some((exit, at)) if pipes.is_empty() || (at.elapsed() > DRAIN && !relayed) => {
                    return Ok(Ran { exit, stderr_tail: last_lines(&tail) });
                }
                Some((exit, at)) if at.elapsed() > 10 * DRAIN => {
                    return Ok(Ran { exit, stderr_tail: last_lines(&tail) });
                }
                // The next turn sees a hangup.
                _ if pipes.is_empty() => drop(self.nap(active)),
                _ => active = Instant::now(),
            }
        }
    }

    /// Waits briefly for output, and says whether there was any. Pipes that have ended are dropped.
    fn relay(&self, pipes: &mut Vec<(Stream, File)>, tail: &mut Vec<u8>) -> bool {
        let mut watched: Vec<_> =
            pipes.iter().map(|(_, pipe)| PollFd::new(pipe.as_fd(), PollFlags::POLLIN)).collect();
        if watched.is_empty() || poll(&mut watched, 100_u8).unwrap_or(0) == 0 {
            return false;
        }
        let ready: Vec<_> = watched.iter().map(|pipe| pipe.any().unwrap_or(true)).collect();
        let (mut ready, mut buffer) = (ready.into_iter(), vec![0; CHUNK]);
        pipes.retain_mut(|(stream, pipe)| {
            if ready.next() != Some(true) {
                return true;
            }
            let Ok(length @ 1..) = pipe.read(&mut buffer) else { return false };
            self.output(*stream, &buffer[..length]);
            if *stream == Stream::Stderr {
                tail.extend_from_slice(&buffer[..length]);
                tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
            }
            true
        });
        true
    }
}

impl Drop for Session {
    /// The run may have been started after the hangup.
    fn drop(&mut self) {
        stop_tethered(&self.tether);
    }
}

pub fn gone() -> Error {
    Error::infrastructure("the operator has gone")
}

fn stop_tethered(tether: &Tether) {
    if let Some((run, id)) = tether.lock().take()
        && run.spec_with_id(&id).is_ok()
    {
        run.ask_to_stop(EndedBy::LostConnection, false);
    }
}

fn listen(mut input: Patient, folder: &Folder, queue: &SyncSender<Frame<Request>>) {
    while let Ok(frame) = protocol::receive(&mut input) {
        match frame {
            Frame::Message(Request::Ping(patience)) => input.patience = patience,
            Frame::Message(Request::Signal { job, id, kill }) => {
                let run = RunDir::of(folder, &job);
                if run.spec_with_id(&id).is_ok() {
                    run.ask_to_stop(EndedBy::Operator, kill);
                }
            }
            // The receiver goes only when the agent exits.
            frame => drop(queue.send(frame)),
        }
    }
}

/// sshd may take hours to notice a connection that fell silent, so reads have a deadline.
struct Patient {
    input: File,
    patience: Duration,
}

impl Read for Patient {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let timeout = self.patience.try_into().unwrap_or(PollTimeout::MAX);
        match poll(&mut [PollFd::new(self.input.as_fd(), PollFlags::POLLIN)], timeout)? {
            0 => Err(io::ErrorKind::TimedOut.into()),
            _ => self.input.read(buffer),
        }
    }
}

/// Any of these may find the processes gone already.
fn end_group(child: &mut Child) {
    let group = Pid::from_raw(child.id() as i32);
    let _ = killpg(group, Signal::SIGTERM);
    let deadline = Instant::now() + COMMAND_GRACE;
    while matches!(child.try_wait(), Ok(None)) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(20));
    }
    let _ = killpg(group, Signal::SIGKILL);
}

fn last_lines(tail: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(tail);
    let lines: Vec<_> = text.lines().map(String::from).collect();
    lines[lines.len().saturating_sub(TAIL_LINES)..].to_vec()
}
