//! Each run has a daemon, which stands in for a container runtime: it starts `trainit run`,
//! outlives the connection, enforces the time limit and writes down how the run ended.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Stdio;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

use super::folder::STATE_VERSION;
use super::run_dir::{DaemonStatus, JOB_FILE, LOCK_FILE, OUTPUT_FILES, RunDir, STATUS_FILE};
use super::session::Session;
use crate::base::error::{Context, Error, Result};
use crate::base::outcome::Exit;
use crate::base::stored;
use crate::fleet::protocol::{End, EndedBy, Env, RECORD_DIR, RunState, RunStatus};
use crate::os::hidden_args;
use crate::os::host::inherited;
use crate::os::runner::detach;

/// Every process of a run inherits this, so leftovers are found whatever they are called.
const MARKER: &str = "__TRAINIT_FLEET_RUN";
const READY: &str = "ready";
/// The size at which the status file is created, so that a full disk cannot lose the exit code.
const STATUS_BYTES: usize = 512;
/// A stopped trainit gets one grace period for its ranks, one for its upload, and then this long.
const EXIT_ALLOWANCE: Duration = Duration::from_secs(30);
/// Processes may fork while they are being killed.
const SWEEPS: usize = 50;

pub fn start(run: &RunDir, id: &str, args: &[String], env: Env) -> Result<()> {
    let spec = run.spec_with_id(id)?;
    let launch = || {
        let mut daemon = inherited::command(std::env::current_exe()?);
        daemon.args(["__fleet".as_ref(), "keep".as_ref(), run.path.as_os_str()]);
        daemon.current_dir(run.workdir(&spec)).env("PWD", run.workdir(&spec));
        daemon.envs(env).env(MARKER, marker(run, id)).envs(hidden_args::variables(args));
        // It shares no stream with the session, which sshd would otherwise keep open for it.
        let (said, pipe) = io::pipe()?;
        daemon.stdin(Stdio::null()).stdout(pipe.try_clone()?).stderr(pipe);
        let mut child = detach(&mut daemon).spawn()?;
        drop(daemon);
        std::thread::spawn(move || child.wait());
        BufReader::new(said).lines().next().transpose()
    };
    match launch().or_infrastructure("cannot start the job")?.as_deref() {
        Some(READY) => Ok(()),
        Some(said) => Err(Error::infrastructure(said.trim_start_matches("trainit: error: "))),
        None => Err(Error::infrastructure("cannot start the job: its daemon was killed")),
    }
}

/// Does nothing if the run `id` has ended, or another has replaced it.
pub fn ask_to_stop(run: &RunDir, id: &str, reason: EndedBy, at_once: bool) {
    if run.spec_with_id(id).is_ok() {
        signal(run, reason, at_once);
    }
}

fn signal(run: &RunDir, reason: EndedBy, at_once: bool) {
    let signal = match reason {
        _ if at_once => Signal::SIGQUIT,
        EndedBy::LostConnection => Signal::SIGHUP,
        _ => Signal::SIGTERM,
    };
    if let Some(status) = run.daemon_status().filter(|_| run.is_running()) {
        // It may have just ended.
        let _ = kill(Pid::from_raw(status.pid), signal);
    }
}

/// Stops the latest run and waits. The wait ends, as the daemon kills what outlasts its deadline.
pub fn stop(run: &RunDir, at_once: bool, session: &Session) -> Result<()> {
    signal(run, EndedBy::Operator, at_once);
    session.wait_until(|| !run.is_running())?;
    if let Some(RunStatus { state: RunState::Vanished, run: spec, .. }) = run.status()?
        && let count @ 1.. = sweep(&marker(run, &spec.id))
    {
        tracing::info!("killed {count} processes left from run {}", spec.id);
    }
    Ok(())
}

/// The daemon itself. `args` are for `trainit run`, and may hold secrets.
pub fn serve(path: &Path, args: &[OsString]) -> Result<()> {
    let run = RunDir { path: path.into() };
    let spec = run.spec()?;
    let mut signals = Signals::new([SIGCHLD, SIGHUP, SIGQUIT, SIGTERM])
        .or_infrastructure("cannot handle signals")?;
    let mut status = DaemonStatus { pid: std::process::id() as i32, end: None };

    let start = || {
        let lock = File::create(run.join(LOCK_FILE))?;
        lock.lock()?;
        let status_file = File::create(run.join(STATUS_FILE))?;
        write_status(&status_file, &status)?;
        let [stdout, stderr] = OUTPUT_FILES.map(|name| File::create(run.join(name)));
        let mut command = inherited::command(std::env::current_exe()?);
        command.args(["run", "--file"]).arg(run.join(JOB_FILE));
        command.arg("--record").arg(run.join(RECORD_DIR));
        command.envs(hidden_args::variables(args)).envs(crate::os::host::token::variable());
        command.stdin(Stdio::null()).stdout(stdout?).stderr(stderr?);
        command.spawn().map(|node| (lock, status_file, node))
    };
    let (_lock, status_file, mut node) = start().or_infrastructure("cannot start the job")?;
    // If the agent is gone, the run goes on: its time limit and `stop` still apply.
    let _ = writeln!(io::stdout(), "{READY}");

    let (sender, events) = channel();
    std::thread::spawn(move || signals.forever().try_for_each(|signal| sender.send(signal)));
    let mut ended_by = EndedBy::Itself;
    let started = Instant::now();
    let mut deadline = spec.time_limit.map(|limit| started + limit);
    let exit = loop {
        if let Some(status) = node.try_wait().or_infrastructure("cannot wait for the job")? {
            break Exit::from(status);
        }
        let time_left =
            deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        let stopping = ended_by != EndedBy::Itself;
        let (reason, at_once) = match events.recv_timeout(time_left) {
            Ok(SIGCHLD) => continue,
            Ok(SIGHUP) => (EndedBy::LostConnection, false),
            Ok(signal) => (EndedBy::Operator, signal == SIGQUIT),
            Err(RecvTimeoutError::Timeout) => (EndedBy::TimeLimit, stopping),
            Err(RecvTimeoutError::Disconnected) => (EndedBy::Operator, true),
        };
        if !stopping {
            ended_by = reason;
            deadline = Some(Instant::now() + 2 * spec.grace + EXIT_ALLOWANCE);
            // Not yet reaped, so the pid is still the node's.
            let _ = kill(Pid::from_raw(node.id() as i32), Signal::SIGTERM);
        }
        if at_once {
            deadline = None;
            sweep(&marker(&run, &spec.id));
        }
    };
    // trainit leaves no process behind unless it was killed itself.
    if !exit.is_success() {
        sweep(&marker(&run, &spec.id));
    }
    status.end = Some(End { exit, ended_by, seconds: started.elapsed().as_secs_f64() });
    write_status(&status_file, &status).or_infrastructure("cannot record the job's end")
}

fn write_status(file: &File, status: &DaemonStatus) -> io::Result<()> {
    let mut bytes = stored::encode(STATE_VERSION, status)?;
    bytes.resize(bytes.len().max(STATUS_BYTES), b' ');
    file.write_all_at(&bytes, 0)
}

/// The value of `MARKER`. It holds the path because two hosts of one run may be the same machine.
fn marker(run: &RunDir, id: &str) -> String {
    format!("{id} {}", run.path.display())
}

/// Kills every other process that carries the marker, and returns how many there were.
fn sweep(marker: &str) -> usize {
    let entry = format!("{MARKER}={marker}");
    let is_marked = |pid: &i32| {
        let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        environment.split(|byte| *byte == 0).any(|variable| variable == entry.as_bytes())
    };
    let mut killed = std::collections::BTreeSet::new();
    for _ in 0..SWEEPS {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let others = pids.filter(|pid| *pid != std::process::id() as i32);
        let marked: Vec<_> = others.filter(is_marked).collect();
        if marked.is_empty() {
            break;
        }
        // Each may have ended in the meantime.
        marked.iter().for_each(|pid| _ = kill(Pid::from_raw(*pid), Signal::SIGKILL));
        killed.extend(marked);
        std::thread::sleep(Duration::from_millis(20));
    }
    killed.len()
}
