//! Several copies of trainit on this machine, supervised as one.

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::process::Stdio;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep_until};

use crate::base::crypto::random_hex;
use crate::base::error::{Context, Error, Result};
use crate::base::outcome::Exit;
use crate::base::secret::TOKEN_VARIABLE;
use crate::job::settings::Rehearsal;
use crate::node::logs::{self, Activity, Mode, Pump, Stream, Style};
use crate::node::process::command::pid_of;
use crate::node::process::run_dir::own_path;
use crate::node::under_init;
use crate::os::init::{Relay, is_stop, open_files};

/// Copies normally end together. One that outlives a failed copy by this long is waiting for it.
const STRAGGLER_WAIT: Duration = Duration::from_secs(1);
/// A copy that outlives an elastic job's success by this long came too late to hear of it.
const LATECOMER_WAIT: Duration = Duration::from_secs(30);
/// Below the kernel's range for outgoing connections, so that none takes a port meanwhile.
const PORTS: std::ops::Range<u16> = 20000..32000;
/// The control port and the framework's first few.
const PORT_BLOCK: u16 = 20;

/// One copy's arguments (without the program name) and extra variables.
pub struct Copy {
    pub args: Vec<OsString>,
    /// They follow `args`, and show in no process list.
    pub hidden_args: Vec<OsString>,
    pub env: Vec<(String, String)>,
}

/// The copies that rehearse a job on `nodes` nodes, each a `trainit run` with `run_args`.
pub fn rehearsal(nodes: u32, run_args: &[OsString]) -> Result<Vec<Copy>> {
    let port = free_ports()?;
    let job = [
        ("TRAINIT_JOB_ID".into(), format!("local-{}", std::process::id())),
        // Other users of this machine can reach loopback too.
        (TOKEN_VARIABLE.into(), random_hex()?),
    ];
    let copy = |index| Copy {
        args: [&["run".into()], run_args].concat(),
        hidden_args: Vec::new(),
        env: job.iter().cloned().chain([Rehearsal { index, nodes, port }.variable()]).collect(),
    };
    Ok((0..nodes).map(copy).collect())
}

/// Runs the copies, passes signals on to them and returns the job's exit code. An elastic job
/// outlives any copy but its `leader`.
pub fn run_copies(copies: Vec<Copy>, leader: Option<usize>) -> u8 {
    under_init(false, async |relay| {
        // Each copy needs a descriptor for its process and two for its pipes.
        open_files::make_room_for(copies.len() * 3);
        match copies.into_iter().map(start).collect::<Result<_>>() {
            Ok(children) => watch(children, leader, relay).await,
            Err(error) => {
                tracing::error!("{error}");
                error.exit_code()
            }
        }
    })
}

fn start(copy: Copy) -> Result<Child> {
    // All output goes through one writer, so that the copies cannot tear each other's lines.
    let pipe = |stream| {
        let pump = Pump {
            stream,
            style: Style::Plain,
            file: None,
            activity: Activity::default(),
            observer: None,
        };
        pump.start().map(|(pipe, _)| pipe).or_infrastructure("starting a log pipe")
    };
    let mut command = Command::new(own_path()?);
    command.envs(crate::os::host::token::variable());
    command.args(copy.args).envs(copy.env).stdin(Stdio::null()).process_group(0);
    command.envs(crate::os::hidden_args::variables(copy.hidden_args));
    command.stdout(pipe(Stream::Stdout)?).stderr(pipe(Stream::Stderr)?);
    open_files::restore_for(command.as_std_mut());
    command.spawn().or_infrastructure("starting a node")
}

async fn watch(children: Vec<Child>, leader: Option<usize>, relay: &Relay) -> u8 {
    let mut alive: Vec<Pid> = children.iter().map(pid_of).collect();
    let leader = leader.map(|place| alive[place]);
    if let Some(leader) = leader {
        let others = alive.iter().filter(|&&pid| pid != leader).map(Pid::to_string);
        let others = Vec::from_iter(others).join(" ");
        tracing::info!("to rehearse the loss of a node, kill one of these processes: {others}");
    }
    let mut exits: FuturesUnordered<_> = children
        .into_iter()
        .map(|mut child| async move { (pid_of(&child), child.wait().await) })
        .collect();
    let (mut code, mut stop_stragglers_at) = (0, None);
    loop {
        let signal = tokio::select! {
            exit = exits.next() => {
                let Some((pid, status)) = exit else { return code };
                alive.retain(|&other| other != pid);
                if code == 0 && leader.is_none_or(|leader| leader == pid) {
                    code = status.map_or(1, |status| Exit::from(status).code());
                    let wait = if code == 0 { leader.map(|_| LATECOMER_WAIT) } else { Some(STRAGGLER_WAIT) };
                    stop_stragglers_at = wait.map(|wait| Instant::now() + wait);
                }
                continue;
            }
            received = relay.next() => received.map_or(Signal::SIGKILL, |received| received.signal),
            () = sleep_until(stop_stragglers_at.unwrap_or_else(Instant::now)), if stop_stragglers_at.is_some() => {
                stop_stragglers_at = None;
                Signal::SIGTERM
            }
        };
        // A copy may have just ended.
        alive.iter().for_each(|&pid| _ = kill(pid, signal));
        if signal == Signal::SIGKILL {
            return Exit::Signal(signal as u8).code();
        } else if is_stop(signal) {
            logs::set_mode(Mode::Stopped);
        }
    }
}

/// The first of a block of free ports. The search starts by process id, so that rehearsals that
/// start together look at different blocks.
fn free_ports() -> Result<u16> {
    let blocks: Vec<u16> = PORTS.step_by(PORT_BLOCK.into()).collect();
    let is_free = |port| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).is_ok();
    let candidates =
        blocks.iter().cycle().skip(std::process::id() as usize % blocks.len()).take(blocks.len());
    let first = candidates.copied().find(|&first| (first..first + PORT_BLOCK).all(is_free));
    first.ok_or_else(|| {
        Error::infrastructure(format!("no {PORT_BLOCK} ports in a row are free in {PORTS:?}"))
    })
}
