//! Runs a step or an `exec` command on the host, and sends its output to the operator.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::session::{Session, hung_up};
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::outcome::Exit;
use crate::fleet::protocol::Stream;
use crate::os::pipes::Pipes;

/// How often a silent command is checked for its exit, and the session for a hangup.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// From SIGTERM to SIGKILL for a command whose operator has gone.
const COMMAND_GRACE: Duration = Duration::from_secs(3);
/// How long output is still read after a command's exit, when a daemon it started holds the pipe.
const DRAIN: Duration = Duration::from_millis(200);
const TAIL_BYTES: usize = 4096;
const TAIL_LINES: usize = 10;

/// Returns how the command ended, and the last lines of its stderr.
pub fn run(command: &mut Command, session: &Session) -> Result<(Exit, Vec<String>)> {
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    let mut child = command.spawn().map_err(|cause| {
        let kind = match cause.kind() {
            io::ErrorKind::NotFound => ErrorKind::CommandNotFound,
            _ => ErrorKind::NotExecutable,
        };
        Error::new(kind, format!("cannot run {}: {cause}", command.get_program().display()))
    })?;
    let (mut pipes, mut tail, mut exited) = (Pipes::of(&mut child), Vec::new(), None);
    let mut active = Instant::now();
    while !session.hangup.is_cancelled() {
        let had_output = pipes.read(CHECK_INTERVAL, |index, bytes| {
            let stream = [Stream::Stdout, Stream::Stderr][index];
            session.output(stream, bytes);
            if stream == Stream::Stderr {
                tail.extend_from_slice(bytes);
                tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
            }
        });
        if exited.is_none() {
            let status = child.try_wait().or_infrastructure("cannot wait for the command")?;
            exited = status.map(|status| (Exit::from(status), Instant::now()));
        }
        let drain = if had_output { 10 * DRAIN } else { DRAIN };
        match exited {
            Some((exit, at)) if pipes.are_closed() || at.elapsed() > drain => {
                return Ok((exit, last_lines(&tail)));
            }
            // It fails only on a hangup, which ends the loop.
            _ if pipes.are_closed() => drop(session.pause(active)),
            _ => active = Instant::now(),
        }
    }
    end_group(&mut child);
    Err(hung_up())
}

/// Either signal may find the processes gone already.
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
