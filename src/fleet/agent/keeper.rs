//! Stands in for a container runtime on a plain host: it starts `trainit run`, outlives the
//! connection, enforces the time limit and writes down how the run ended.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

use super::STATE_VERSION;
use super::runs::RunDir;
use crate::base::error::{Context, Result};
use crate::base::outcome::Exit;
use crate::base::stored;
use crate::fleet::protocol::{End, EndedBy};
use crate::os::hidden_args;

/// Every process of a run inherits this, so leftovers are found whatever they are called.
pub const MARKER: &str = "__TRAINIT_FLEET_RUN";
pub const READY: &str = "ready";
/// The size at which the status file is created, so that a full disk cannot lose the exit code.
const STATUS_BYTES: usize = 512;
/// After twice the grace (the ranks', then the upload's), how much longer trainit gets to exit.
const WIND_UP: Duration = Duration::from_secs(30);
/// Processes may fork while they are being killed.
const SWEEPS: usize = 50;

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub keeper: i32,
    pub end: Option<End>,
}

pub fn signal_for(reason: EndedBy, kill: bool) -> Signal {
    match reason {
        _ if kill => Signal::SIGQUIT,
        EndedBy::LostConnection => Signal::SIGHUP,
        _ => Signal::SIGTERM,
    }
}

/// `args` are for `trainit run`, and may hold secrets.
pub fn keep(path: &Path, args: &[OsString]) -> Result<()> {
    let run = RunDir::at(path);
    let spec = run.spec()?;
    let mut signals = Signals::new([SIGCHLD, SIGHUP, SIGQUIT, SIGTERM])
        .or_infrastructure("cannot handle signals")?;
    let mut status = Status { keeper: std::process::id() as i32, end: None };

    let start = || {
        // Holding it is what "running" means: unlike a pid, it cannot outlive us or a reboot.
        let lock = File::create(run.lock_file())?;
        lock.lock()?;
        let status_file = File::create(run.status_file())?;
        write_status(&status_file, &status)?;
        let [stdout, stderr] = run.output_files().map(File::create);
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("run").arg("--file").arg(run.job_file()).arg("--record").arg(run.record());
        command.envs(hidden_args::variables(args)).envs(crate::os::host::token::variable());
        command.stdin(Stdio::null()).stdout(stdout?).stderr(stderr?);
        command.spawn().map(|node| (lock, status_file, node))
    };
    let (_lock, status_file, mut node) = start().or_infrastructure("cannot start the job")?;
    // Should the agent be gone, the run still has its time limit and `stop`.
    let _ = writeln!(std::io::stdout(), "{READY}");

    let (sender, events) = channel();
    std::thread::spawn(move || signals.forever().try_for_each(|signal| sender.send(signal)));
    let mut ended_by = EndedBy::Itself;
    let started = Instant::now();
    let mut deadline = spec.time_limit.map(|limit| started + limit);
    let exit = loop {
        if let Some(status) = node.try_wait().or_infrastructure("cannot wait for the job")? {
            break Exit::from(status);
        }
        let patience =
            deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        let stopping = ended_by != EndedBy::Itself;
        let (reason, at_once) = match events.recv_timeout(patience) {
            Ok(SIGCHLD) => continue,
            Ok(SIGHUP) => (EndedBy::LostConnection, false),
            Ok(signal) => (EndedBy::Operator, signal == SIGQUIT),
            Err(RecvTimeoutError::Timeout) => (EndedBy::TimeLimit, stopping),
            Err(RecvTimeoutError::Disconnected) => (EndedBy::Operator, true),
        };
        if !stopping {
            ended_by = reason;
            deadline = Some(Instant::now() + 2 * spec.grace + WIND_UP);
            // Not yet reaped, so the pid is still the node's.
            let _ = kill(Pid::from_raw(node.id() as i32), Signal::SIGTERM);
        }
        if at_once {
            deadline = None;
            sweep(&run.marker(&spec.id));
        }
    };
    // trainit leaves no process behind unless it was killed itself.
    if !exit.is_success() {
        sweep(&run.marker(&spec.id));
    }
    status.end = Some(End { exit, ended_by, seconds: started.elapsed().as_secs_f64() });
    write_status(&status_file, &status).or_infrastructure("cannot record the job's end")
}

fn write_status(file: &File, status: &Status) -> std::io::Result<()> {
    let mut bytes = stored::encode(STATE_VERSION, status)?;
    bytes.resize(bytes.len().max(STATUS_BYTES), b' ');
    file.write_all_at(&bytes, 0)
}

/// Kills every other process that carries the marker, and returns how many there were.
pub fn sweep(marker: &str) -> usize {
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
