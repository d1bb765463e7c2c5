//! A child process with captured output, where every wait has a deadline.

use std::fmt::{self, Display};
use std::io::Read;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{ChildStdin, Command, Stdio};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigHandler, Signal, kill, killpg, signal};
use nix::unistd::Pid;

/// How long output may still arrive after the exit, when a descendant holds the pipes.
const DRAIN: Duration = Duration::from_secs(5);
/// How much of each stream a failure message shows.
const SHOWN: usize = 12_000;

/// Runs a command to its end.
#[track_caller]
pub fn run(command: &mut Command) -> Finished {
    Process::spawn(command).wait()
}

/// Children would inherit an ignored SIGHUP, and trainit rightly goes on ignoring it. A handler is not inherited.
fn undo_nohup() {
    extern "C" fn carry_on(_: i32) {}
    static ONCE: std::sync::Once = std::sync::Once::new();
    // SAFETY: the handler does nothing.
    ONCE.call_once(|| unsafe {
        if let Ok(SigHandler::SigDfl) = signal(Signal::SIGHUP, SigHandler::Handler(carry_on)) {
            signal(Signal::SIGHUP, SigHandler::SigDfl).unwrap();
        }
    });
}

/// Dropping it kills the process and its descendants, and shows its output if the test has failed.
pub struct Process {
    pub stdin: Option<ChildStdin>,
    label: String,
    pid: Pid,
    pub(super) deadline: Duration,
    /// Started after its test had failed.
    is_clean_up: bool,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Stdout, then stderr.
    streams: [Vec<u8>; 2],
    closed: usize,
    exit: Option<(i32, Instant)>,
}

/// A process that has ended. `Display` shows its output, for failure messages.
#[derive(Debug, Clone)]
pub struct Finished {
    pub label: String,
    /// As a shell reports it: 128 plus the signal, if one killed it.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    pub ended: Instant,
}

impl Shared {
    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock().unwrap());
        self.changed.notify_all();
    }

    fn capture(self: Arc<Self>, index: usize, mut pipe: impl Read + Send + 'static) {
        std::thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(count @ 1..) = pipe.read(&mut buffer) {
                self.update(|state| state.streams[index].extend(&buffer[..count]));
            }
            self.update(|state| state.closed += 1);
        });
    }

    fn wait(&self, limit: Duration, mut done: impl FnMut(&State) -> bool) -> MutexGuard<'_, State> {
        let state = self.state.lock().unwrap();
        self.changed.wait_timeout_while(state, limit, |state| !done(state)).unwrap().0
    }
}

impl State {
    fn text(&self, index: usize) -> String {
        String::from_utf8_lossy(&self.streams[index]).into_owned()
    }

    fn lines_with(&self, text: &str) -> Vec<String> {
        let both = [self.text(0), self.text(1)];
        let lines = both.iter().flat_map(|stream| stream.lines());
        lines.filter(|line| line.contains(text)).map(String::from).collect()
    }
}

impl Process {
    /// Starts the command in a process group of its own, with no input.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_with_stdin(command, Stdio::null())
    }

    #[track_caller]
    pub fn spawn_with_stdin(command: &mut Command, stdin: impl Into<Stdio>) -> Self {
        undo_nohup();
        let words = std::iter::once(command.get_program()).chain(command.get_args());
        let label = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let mut child = command.spawn().unwrap_or_else(|error| panic!("`{label}`: {error}"));
        let shared = Arc::<Shared>::default();
        shared.clone().capture(0, child.stdout.take().unwrap());
        shared.clone().capture(1, child.stderr.take().unwrap());
        let (pid, stdin) = (Pid::from_raw(child.id() as i32), child.stdin.take());
        let waiter = shared.clone();
        std::thread::spawn(move || {
            let status = child.wait().unwrap();
            let code = status.code().unwrap_or_else(|| 128 + status.signal().unwrap());
            waiter.update(|state| state.exit = Some((code, Instant::now())));
        });
        let is_clean_up = std::thread::panicking();
        Self { stdin, label, pid, deadline: super::DEADLINE, is_clean_up, shared }
    }

    /// Replaces the deadline of each later wait.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// Replaces the command line in failure messages.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.label = label.into();
        self
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    pub fn is_running(&self) -> bool {
        self.shared.state.lock().unwrap().exit.is_none()
    }

    pub fn stdout(&self) -> String {
        self.shared.state.lock().unwrap().text(0)
    }

    pub fn stderr(&self) -> String {
        self.shared.state.lock().unwrap().text(1)
    }

    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        assert!(self.is_running(), "too late for {signal}: {self}");
        kill(self.pid, signal).unwrap();
    }

    /// Waits for a line that holds `text`, on either stream, and returns it.
    #[track_caller]
    pub fn wait_for(&self, text: &str) -> String {
        self.wait_for_count(text, 1).swap_remove(0)
    }

    /// Waits until `count` lines hold `text`, counted from the start, and returns all that do.
    #[track_caller]
    pub fn wait_for_count(&self, text: &str, count: usize) -> Vec<String> {
        let done = |state: &State| state.closed == 2 || state.lines_with(text).len() >= count;
        let lines = self.shared.wait(self.deadline, done).lines_with(text);
        assert!(lines.len() >= count, "saw {} of {count} lines with {text:?}: {self}", lines.len());
        lines
    }

    #[track_caller]
    pub fn wait(&self) -> Finished {
        let exit = self.shared.wait(self.deadline, |state| state.exit.is_some()).exit;
        let Some((code, ended)) = exit else {
            panic!("still running after {:?}: {self}", self.deadline);
        };
        let state = self.shared.wait(DRAIN, |state| state.closed == 2);
        let label = self.label.clone();
        Finished { label, code, stdout: state.text(0), stderr: state.text(1), ended }
    }

    /// Its children, their children and so on.
    pub fn descendants(&self) -> Vec<Pid> {
        let parent_of = |pid: i32| {
            let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
            let parent = stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?;
            Some((Pid::from_raw(pid), Pid::from_raw(parent)))
        };
        let entries = std::fs::read_dir("/proc").unwrap().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let parents: Vec<_> = pids.filter_map(parent_of).collect();
        let mut family = vec![self.pid];
        let mut next = 0;
        while let Some(&elder) = family.get(next) {
            family.extend(parents.iter().filter(|pair| pair.1 == elder).map(|pair| pair.0));
            next += 1;
        }
        family.split_off(1)
    }

    pub fn descendants_named(&self, name: &str) -> Vec<Pid> {
        let has_name = |pid: &Pid| {
            std::fs::read_to_string(format!("/proc/{pid}/comm"))
                .is_ok_and(|own| own.trim_end() == name)
        };
        self.descendants().into_iter().filter(has_name).collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() && !self.is_clean_up {
            // The cause of one node's failure is often in another's log.
            eprintln!("\n=== {self}");
        }
        if self.is_running() {
            // Each may have ended by itself in the meantime.
            // trainit's supervisor goes before its init, whose death it would act on.
            for pid in self.descendants().into_iter().chain([self.pid]) {
                let _ = kill(pid, Signal::SIGKILL);
            }
            let _ = killpg(self.pid, Signal::SIGKILL);
            drop(self.shared.wait(DRAIN, |state| state.exit.is_some()));
        }
    }
}

impl Finished {
    #[track_caller]
    pub fn assert_code(&self, code: i32) -> &Self {
        assert!(self.code == code, "expected code {code}: {self}");
        self
    }

    #[track_caller]
    pub fn assert_success(&self) -> &Self {
        self.assert_code(0)
    }

    #[track_caller]
    pub fn assert_stdout_has(&self, text: &str) -> &Self {
        assert!(self.stdout.contains(text), "expected {text:?} on stdout: {self}");
        self
    }

    #[track_caller]
    pub fn assert_stderr_has(&self, text: &str) -> &Self {
        assert!(self.stderr.contains(text), "expected {text:?} on stderr: {self}");
        self
    }

    #[track_caller]
    pub fn assert_lacks(&self, text: &str) -> &Self {
        let found = self.stdout.contains(text) || self.stderr.contains(text);
        assert!(!found, "did not expect {text:?}: {self}");
        self
    }
}

fn show(f: &mut fmt::Formatter<'_>, stdout: &str, stderr: &str) -> fmt::Result {
    for (name, text) in [("stdout", stdout), ("stderr", stderr)] {
        let start = text.ceil_char_boundary(text.len().saturating_sub(SHOWN));
        write!(f, "\n--- {name} ---\n{}", &text[start..])?;
    }
    Ok(())
}

impl Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`", self.label)?;
        show(f, &self.stdout(), &self.stderr())
    }
}

impl Display for Finished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` exited with code {}", self.label, self.code)?;
        show(f, &self.stdout, &self.stderr)
    }
}
