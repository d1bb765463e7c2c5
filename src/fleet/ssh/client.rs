//! The ssh process of one session: its handshake, what it says on stderr, and its end.

use std::io::{BufRead, BufReader, Read};
use std::os::fd::AsFd;
use std::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::askpass::Askpass;
use super::diagnosis::{Stage, diagnose};
use crate::base::error::{Context, Error, Result};
use crate::fleet::console::Console;
use crate::fleet::interrupt::{self, Registered};
use crate::fleet::protocol::{MARK, Stream};

/// A jump host's ssh or a shared connection's master may keep stderr open after ssh has ended.
const STDERR_WAIT: Duration = Duration::from_secs(1);

pub struct Client {
    process: Child,
    pub output: BufReader<ChildStdout>,
    said: mpsc::Receiver<String>,
    /// Set once the agent runs. From then on stderr carries the agent's own log, which is shown.
    pub in_session: Arc<AtomicBool>,
    on_interrupt: Option<Registered>,
}

impl Client {
    pub fn spawn(mut ssh: Command, host: &str) -> Result<(Self, ChildStdin)> {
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
        let output = BufReader::new(output);
        Ok((Self { process, output, said, in_session, on_interrupt }, input))
    }

    /// The next marked line, without its mark. Time in which the operator types does not count.
    pub fn handshake(
        &mut self,
        stage: Stage,
        allowance: Duration,
        askpass: &Askpass,
    ) -> Result<String> {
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

    pub fn failure(&mut self, stage: Stage) -> Error {
        let deadline = Instant::now() + STDERR_WAIT;
        let next = || self.said.recv_timeout(deadline.checked_duration_since(Instant::now())?).ok();
        diagnose(stage, &std::iter::from_fn(next).collect::<Vec<_>>())
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // The last reply has arrived, or nobody wants it, so ssh need not close cleanly.
        end(Pid::from_raw(self.process.id() as i32));
        self.on_interrupt = None;
        let _ = self.process.wait();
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
