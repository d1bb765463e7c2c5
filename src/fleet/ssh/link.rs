//! One ssh session with a host, from the login to the agent's last reply.

use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Child, ChildStderr, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::askpass::Askpass;
use super::diagnosis::{Stage, diagnose, with_disk_hint};
use crate::base::error::{Context, Error, Result};
use crate::base::outcome::{Failure, Outcome};
use crate::fleet::console::Console;
use crate::fleet::interrupt::{self, Registered};
use crate::fleet::protocol::{self, Frame, MARK, Reply, Request, Sender, Stream, Tar};

const PINGS_PER_TIMEOUT: u32 = 3;
/// A jump host's ssh or a shared connection's master may keep stderr open after ssh has ended.
const STDERR_WAIT: Duration = Duration::from_secs(1);

pub struct Link {
    pub sender: Sender,
    /// Whether this session had to copy the binary.
    pub uploaded: bool,
    pub console: Console,
    ssh: Child,
    output: BufReader<ChildStdout>,
    said: mpsc::Receiver<String>,
    /// Set once the agent runs. From then on stderr carries the agent's own log, which is shown.
    in_session: Arc<AtomicBool>,
    on_interrupt: Option<Registered>,
    /// Dropping it ends the pings.
    alive: Option<mpsc::Sender<()>>,
}

impl Link {
    pub fn spawn(mut ssh: Command, host: &str) -> Result<Self> {
        ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut ssh = ssh.spawn().or_infrastructure("cannot run ssh")?;
        let pipes = (ssh.stdin.take(), ssh.stdout.take(), ssh.stderr.take());
        let (Some(input), Some(output), Some(errors)) = pipes else {
            unreachable!("all three are pipes");
        };
        let pid = Pid::from_raw(ssh.id() as i32);
        let on_interrupt = Some(interrupt::undo(move || end(pid)));
        let (uploaded, in_session, alive) = (false, Arc::<AtomicBool>::default(), None);
        let said = listen(errors, Console::of(host), in_session.clone());
        let (sender, output, console) =
            (Sender::new(input), BufReader::new(output), Console::of(host));
        Ok(Self { sender, uploaded, console, ssh, output, said, in_session, on_interrupt, alive })
    }

    /// Sends the bytes, and returns the next marked line without its mark. Time in which the
    /// operator types does not count.
    pub fn handshake(
        &mut self,
        bytes: &[u8],
        stage: Stage,
        allowance: Duration,
        askpass: &Askpass,
    ) -> Result<String> {
        // A write fails only if ssh has ended, which the next read explains.
        let is_sent = self.sender.unframed(bytes).is_ok();
        let stage = if stage == Stage::Upload && is_sent { Stage::Start } else { stage };
        let mut deadline = Instant::now() + allowance;
        let mut line = Vec::new();
        loop {
            if askpass.is_asking() {
                deadline = Instant::now() + allowance;
            } else if Instant::now() > deadline {
                let waited = humantime::format_duration(allowance);
                let error =
                    Error::infrastructure(format!("the login gave no shell within {waited}"));
                return Err(error
                    .hint("check the user's login scripts and `dir`, or raise --connect-timeout"));
            }
            if self.output.buffer().is_empty() && !self.is_readable() {
                continue;
            }
            let mut byte = [0];
            if self.output.read_exact(&mut byte).is_err() {
                return Err(self.diagnose(stage));
            }
            if byte != *b"\n" {
                line.extend(byte);
            } else if let Some((_, words)) = String::from_utf8_lossy(&line).split_once(MARK) {
                return Ok(words.trim().to_owned());
            } else {
                line.clear();
            }
        }
    }

    fn is_readable(&self) -> bool {
        let mut output = [PollFd::new(self.output.get_ref().as_fd(), PollFlags::POLLIN)];
        poll(&mut output, 250_u16).is_ok_and(|ready| ready > 0)
    }

    /// Call it once the agent runs.
    pub fn start_pings(&mut self, timeout: Duration) {
        self.in_session.store(true, Ordering::Relaxed);
        let (sender, (alive, gone)) = (self.sender.clone(), mpsc::channel());
        self.alive = Some(alive);
        std::thread::spawn(move || {
            while sender.message(&Request::Ping(2 * timeout)).is_ok()
                && gone.recv_timeout(timeout / PINGS_PER_TIMEOUT)
                    == Err(mpsc::RecvTimeoutError::Timeout)
            {}
        });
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
            match protocol::receive(&mut self.output) {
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
            failure = Some(match protocol::receive(&mut self.output) {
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

    fn lost(&self) -> Failure {
        self.diagnose(Stage::Session).into()
    }

    fn diagnose(&self, stage: Stage) -> Error {
        let deadline = Instant::now() + STDERR_WAIT;
        let next = || self.said.recv_timeout(deadline.checked_duration_since(Instant::now())?).ok();
        diagnose(stage, &std::iter::from_fn(next).collect::<Vec<_>>())
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.console.finish();
        // The last reply has arrived, or nobody wants it, so ssh need not close cleanly.
        end(Pid::from_raw(self.ssh.id() as i32));
        self.on_interrupt = None;
        let _ = self.ssh.wait();
    }
}

/// It may have ended already. A jump host's ssh ends by itself when its input closes.
fn end(ssh: Pid) {
    let _ = kill(ssh, Signal::SIGKILL);
}

/// Yields what ssh says, for a diagnosis, and shows what the agent logs.
fn listen(
    errors: ChildStderr,
    mut console: Console,
    in_session: Arc<AtomicBool>,
) -> mpsc::Receiver<String> {
    let (keep, said) = mpsc::channel();
    std::thread::spawn(move || {
        for line in BufReader::new(errors).split(b'\n').map_while(Result::ok) {
            let line = String::from_utf8_lossy(&line).trim().to_owned();
            if line.starts_with("Warning: Permanently added") {
                tracing::warn!("{}", line.trim_start_matches("Warning: "));
            } else if line.starts_with("trainit") && in_session.load(Ordering::Relaxed) {
                console.show(Stream::Stderr, format!("{line}\n").as_bytes());
            } else if !line.is_empty() && keep.send(line).is_err() {
                break;
            }
        }
    });
    said
}
