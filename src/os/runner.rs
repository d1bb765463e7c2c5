//! Runs the programs that trainit asks for answers, such as `nvidia-smi` and `git`.
//!
//! A helper sees only the variables that it is given, has no terminal to prompt on, and is killed
//! with its children at its deadline, or when the caller stops waiting.

use std::ffi::OsStr;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::Pid;
use parking_lot::Mutex;

use super::init::open_files;
use super::pipes::Pipes;

static RUNNING: Mutex<Vec<Pid>> = Mutex::new(Vec::new());

/// The helpers that are running now. They are no part of the job, so a stop leaves them alone.
pub fn running() -> Vec<Pid> {
    RUNNING.lock().clone()
}

/// A helper's command, with `env` as its whole environment and pipes for its output.
///
/// The kernel kills the helper when the thread that started it ends, so that thread has to last.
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
        detach(&mut command).pre_exec(|| {
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
            Ok(SigSet::empty().thread_set_mask()?)
        });
    }
    command
}

/// Gives a program a session of its own, which has no terminal and can be killed as a whole.
pub fn detach(command: &mut Command) -> &mut Command {
    // SAFETY: `setsid` is async-signal-safe and touches no memory.
    unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) }
}

/// For a caller that reads the output as it comes, and keeps its own deadline.
pub fn spawn(command: Command) -> io::Result<(tokio::process::Child, Group)> {
    let child = tokio::process::Command::from(command).spawn()?;
    let group = Group::of(child.id().ok_or(io::ErrorKind::NotFound)?);
    Ok((child, group))
}

/// Fails with `TimedOut` at the deadline. It starts no thread, so it also works before init forks.
pub fn blocking_output(mut command: Command, deadline: Duration) -> io::Result<Output> {
    let end = Instant::now() + deadline;
    let left = || end.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut);
    let mut child = command.spawn()?;
    // A late helper is killed but not waited for, because it may be stuck in a driver.
    let group = Group::of(child.id());
    let (mut pipes, mut output) = (Pipes::of(&mut child), [Vec::new(), Vec::new()]);
    while !pipes.are_closed() {
        pipes.read(left()?, |index, bytes| output[index].extend(bytes));
    }
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None => std::thread::sleep(left()?.min(Duration::from_millis(1))),
        }
    };
    group.has_ended();
    let [stdout, stderr] = output;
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

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, BufReader};

    use super::*;

    const AMPLE: Duration = Duration::from_secs(60);

    fn shell(script: &str) -> Command {
        let mut shell = command("/bin/sh", [("PATH", "/usr/bin:/bin")]);
        shell.args(["-c", script]);
        shell
    }

    /// A zombie counts as dead, and has no command line.
    fn assert_dies(pid: &str) {
        let end = Instant::now() + AMPLE;
        while std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty()) {
            assert!(Instant::now() < end, "process {pid} is still running");
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    #[test]
    fn a_helper_sees_only_the_variables_that_it_is_given() {
        let output = blocking_output(command("/usr/bin/env", [("ONLY", "this")]), AMPLE);
        assert_eq!(output.unwrap().stdout, b"ONLY=this\n");
    }

    #[test]
    fn both_pipes_are_drained_whichever_fills_first() {
        let script = "head -c 300000 /dev/zero >&2; head -c 200000 /dev/zero; echo >&2; exit 3";
        let Output { status, stdout, stderr } = blocking_output(shell(script), AMPLE).unwrap();
        assert_eq!((status.code(), stdout.len(), stderr.len()), (Some(3), 200_000, 300_001));
    }

    #[test]
    fn the_deadline_kills_the_children_too() {
        let file = tempfile::NamedTempFile::new().unwrap();
        // The child holds the pipes open, or the helper closes them and goes on.
        for script in ["sleep 600 & echo $! >>$0", "exec >&- 2>&-; sleep 600 & echo $! >>$0; wait"]
        {
            let mut helper = shell(script);
            helper.arg(file.path());
            let output = blocking_output(helper, Duration::from_millis(500));
            assert_eq!(output.unwrap_err().kind(), io::ErrorKind::TimedOut);
        }
        let children = std::fs::read_to_string(file.path()).unwrap();
        assert!(!children.is_empty());
        children.lines().for_each(assert_dies);
    }

    #[tokio::test]
    async fn dropping_the_group_kills_it_and_takes_it_off_the_list() {
        let (mut helper, group) = spawn(shell("sleep 600 & echo $!; wait")).unwrap();
        let mut lines = BufReader::new(helper.stdout.take().unwrap()).lines();
        let (leader, child) = (group.leader, lines.next_line().await.unwrap().unwrap());
        assert!(running().contains(&leader));
        drop(group);
        assert!(!running().contains(&leader));
        [leader.to_string(), child].iter().for_each(|pid| assert_dies(pid));
    }
}
