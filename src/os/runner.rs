//! Runs the programs that trainit asks for help, such as `nvidia-smi`, `git` and `mpirun --version`.
//!
//! A helper sees only the variables that it is given, has no terminal to prompt on, and is killed
//! with its children at its deadline, or when the caller stops waiting.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::Pid;
use parking_lot::Mutex;

use super::init::open_files;

static RUNNING: Mutex<Vec<Pid>> = Mutex::new(Vec::new());

/// The helpers that are running now. They are no part of the job, so a stop leaves them alone.
pub fn running() -> Vec<Pid> {
    RUNNING.lock().clone()
}

/// A helper's command, with `env` as its whole environment and pipes for its output.
pub fn command(
    program: impl AsRef<OsStr>,
    env: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(env);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    open_files::restore_for(&mut command);
    // SAFETY: between fork and exec this makes only system calls, and allocates nothing.
    unsafe {
        command.pre_exec(|| {
            // A session of its own has no terminal to prompt on, and can be killed as a whole.
            nix::unistd::setsid()?;
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
            Ok(SigSet::empty().thread_set_mask()?)
        });
    }
    command
}

/// Fails with `TimedOut` at the deadline.
pub async fn output(command: Command, deadline: Duration) -> io::Result<Output> {
    let (child, group) = spawn(command)?;
    let output = tokio::time::timeout(deadline, child.wait_with_output()).await??;
    group.has_ended();
    Ok(output)
}

/// For a caller that reads the output as it comes, and keeps its own deadline.
pub fn spawn(command: Command) -> io::Result<(tokio::process::Child, Group)> {
    let child = tokio::process::Command::from(command).spawn()?;
    let group = Group::of(child.id().ok_or(io::ErrorKind::NotFound)?);
    Ok((child, group))
}

/// As `output`, with no runtime and no thread, so it also works before init forks the supervisor.
pub fn blocking_output(mut command: Command, deadline: Duration) -> io::Result<Output> {
    let end = Instant::now() + deadline;
    let left = || end.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut);
    let mut child = command.spawn()?;
    // One that is stuck in its driver is killed but not waited for; init reaps it in the end.
    let group = Group::of(child.id());
    let pipes = [child.stdout.take().map(OwnedFd::from), child.stderr.take().map(OwnedFd::from)];
    let mut streams = pipes.map(|pipe| (pipe.map(io::PipeReader::from), Vec::new()));
    while streams.iter().any(|(pipe, _)| pipe.is_some()) {
        let open = streams.iter().flat_map(|(pipe, _)| pipe);
        let mut polled: Vec<_> =
            open.map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN)).collect();
        // After an interruption no pipe is ready, and the loop comes round again.
        let _ = poll(&mut polled, PollTimeout::try_from(left()?).unwrap_or(PollTimeout::MAX));
        let ready: Vec<_> = polled.iter().map(|pipe| pipe.any() == Some(true)).collect();
        let open = streams.iter_mut().filter(|(pipe, _)| pipe.is_some());
        for ((pipe, bytes), _) in open.zip(ready).filter(|(_, is_ready)| *is_ready) {
            let mut buffer = [0; 4096];
            match pipe.as_mut().map_or(Ok(0), |pipe| pipe.read(&mut buffer))? {
                0 => *pipe = None,
                count => bytes.extend(&buffer[..count]),
            }
        }
    }
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None => std::thread::sleep(left()?.min(Duration::from_millis(1))),
        }
    };
    group.has_ended();
    let [(_, stdout), (_, stderr)] = streams;
    Ok(Output { status, stdout, stderr })
}

/// A running helper and its children. Dropping it kills them.
pub struct Group {
    leader: Pid,
    has_ended: bool,
}

impl Group {
    fn of(leader: u32) -> Self {
        let leader = Pid::from_raw(leader as i32);
        RUNNING.lock().push(leader);
        Self { leader, has_ended: false }
    }

    /// Call it once the helper has been waited for, as its id may then be another's.
    pub fn has_ended(mut self) {
        self.has_ended = true;
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if !self.has_ended {
            // It may have just ended by itself.
            let _ = killpg(self.leader, Signal::SIGKILL);
        }
        RUNNING.lock().retain(|pid| *pid != self.leader);
    }
}
