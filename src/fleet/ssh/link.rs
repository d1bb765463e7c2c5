//! One ssh session, from the login to the agent's last reply.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::diagnosis::{Stage, diagnose};
use super::{Ssh, Target, Visit};
use crate::base::error::{Context, Error, Result};
use crate::base::outcome::Failure;
use crate::fleet::agent;
use crate::fleet::console::Console;
use crate::fleet::interrupt::{self, Registered};
use crate::fleet::protocol::{self, Frame, MARK, Reply, Request, Sender, Stream};

/// A jump host's ssh or a shared connection's master may keep stderr open after ssh has ended.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// How many times the connection timeout the whole login may take, login scripts included.
const LOGIN_ALLOWANCE: u32 = 2;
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
    pub(super) fn open(
        command: Command,
        target: &Target,
        visit: Visit,
        ssh: &Ssh,
    ) -> Result<Option<Self>> {
        let (mut client, mut input) = Client::spawn(command, &target.name)?;
        let mode = if visit == Visit::Create { "create" } else { "visit" };
        // Here and below, a write fails only if ssh has ended, which the next read explains.
        let _ = writeln!(input, "{}\n{} {mode}", target.dir, agent::state_dir(&target.name));
        let greeting = client.handshake(Stage::Login, ssh)?;
        let Some(system) = greeting.strip_prefix("system ") else { return Ok(None) };

        let binary = ssh.binaries.for_host(system)?;
        let _ = writeln!(input, "{} {}", binary.name, binary.size);
        let mut greeting = client.handshake(Stage::Start, ssh)?;
        let uploaded = greeting == "upload";
        if uploaded {
            let stage = binary.copy_to(&mut input).map_or(Stage::Upload, |()| Stage::Start);
            greeting = client.handshake(stage, ssh)?;
        }
        if greeting != format!("agent {}", protocol::VERSION) {
            return Err(Error::settings("the binary on the host speaks another protocol")
                .hint("give `--binary` a build of the same release as this trainit"));
        }
        client.in_session.store(true, Ordering::Relaxed);

        let (sender, timeout) = (Sender::new(input), ssh.options.timeout);
        let (_alive, gone) = mpsc::channel();
        let pinger = sender.clone();
        std::thread::spawn(move || {
            while pinger.message(&Request::Ping(2 * timeout)).is_ok()
                && gone.recv_timeout(timeout / PINGS_PER_TIMEOUT)
                    == Err(mpsc::RecvTimeoutError::Timeout)
            {}
        });
        Ok(Some(Self { sender, uploaded, console: Console::of(&target.name), client, _alive }))
    }

    pub fn ask(&mut self, request: &Request) -> Result<Reply, Failure> {
        self.send(request)?;
        self.reply()
    }

    pub fn send(&mut self, request: &Request) -> Result<(), Failure> {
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
                Ok(Frame::Message(Reply::Failed(failure))) => break Err(failure),
                Ok(Frame::Message(reply)) => break Ok(reply),
                Ok(Frame::Data(_)) | Err(_) => break Err(self.lost()),
            }
        };
        if !matches!(reply, Ok(Reply::Launched(_))) {
            self.console.finish();
        }
        reply
    }

    pub fn send_archive(
        &mut self,
        fill: impl FnOnce(&mut tar::Builder<&mut dyn Write>) -> io::Result<()>,
    ) -> Result<(), Failure> {
        self.sender.archive(fill).map_err(|error| match error.kind() {
            io::ErrorKind::BrokenPipe => self.lost(),
            _ => Error::infrastructure(format!("cannot copy files to the host: {error}")).into(),
        })
    }

    pub fn receive_archive(&mut self, dest: &Path) -> Result<(), Failure> {
        let mut failure = None;
        let next = || {
            failure = Some(match protocol::receive(&mut self.client.output) {
                Ok(Frame::Data(piece)) => return Ok(piece),
                Ok(Frame::Message(Reply::Failed(failure))) => failure,
                _ => self.client.failure(Stage::Session).into(),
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

struct Client {
    process: Child,
    output: BufReader<ChildStdout>,
    said: mpsc::Receiver<String>,
    /// From then on stderr carries the agent's own log, which is shown.
    in_session: Arc<AtomicBool>,
    on_interrupt: Option<Registered>,
}

impl Client {
    fn spawn(mut ssh: Command, host: &str) -> Result<(Self, ChildStdin)> {
        ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = ssh.spawn().or_infrastructure("cannot run ssh")?;
        let pipes = (process.stdin.take(), process.stdout.take(), process.stderr.take());
        let (Some(input), Some(output), Some(errors)) = pipes else {
            unreachable!("all three are pipes");
        };
        let pid = Pid::from_raw(process.id() as i32);
        let on_interrupt = Some(interrupt::undo(move || end(pid)));
        let in_session = Arc::<AtomicBool>::default();
        let said = listen(errors, Console::of(host), in_session.clone());
        Ok((
            Self { process, output: BufReader::new(output), said, in_session, on_interrupt },
            input,
        ))
    }

    /// The next marked line, without its mark.
    fn handshake(&mut self, stage: Stage, ssh: &Ssh) -> Result<String> {
        let allowance = LOGIN_ALLOWANCE * ssh.options.timeout;
        let mut deadline = Instant::now() + allowance;
        let mut line = Vec::new();
        loop {
            if ssh.askpass.is_asking() {
                deadline = Instant::now() + allowance;
            } else if Instant::now() > deadline {
                let waited = humantime::format_duration(allowance);
                return Err(Error::infrastructure(format!(
                    "the login gave no shell within {waited}"
                ))
                .hint("check the user's login scripts and `dir`, or raise --connect-timeout"));
            }
            if self.output.buffer().is_empty() && !self.is_readable() {
                continue;
            }
            let mut byte = [0];
            if self.output.read_exact(&mut byte).is_err() {
                return Err(self.failure(stage));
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

    fn failure(&mut self, stage: Stage) -> Error {
        let deadline = Instant::now() + LAST_WORDS;
        let next = || self.said.recv_timeout(deadline.checked_duration_since(Instant::now())?).ok();
        diagnose(stage, &std::iter::from_fn(next).collect::<Vec<_>>())
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // The last reply has arrived, or nobody wants it, so there is no need to wait for goodbyes.
        end(Pid::from_raw(self.process.id() as i32));
        self.on_interrupt = None;
        let _ = self.process.wait();
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.console.finish();
    }
}

/// The ssh of a jump host follows when its input closes. It may have ended already.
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
