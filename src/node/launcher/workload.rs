//! One attempt's processes on this node.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures::FutureExt;
use nix::sys::signal::{Signal, kill};
use tokio::sync::{Notify, mpsc, watch};

use super::attempt::{Attempt, Event};
use super::launch::Launch;
use super::remote::Remote;
use super::rendezvous::Watcher;
use super::tools::Tools;
use super::{helpers, mpirun};
use crate::base::error::Result;
use crate::base::outcome::{Failure, Outcome};
use crate::gang;
use crate::job::launcher::StartedBy;
use crate::job::plan::Process;
use crate::node::mpi;
use crate::node::process::command::Command;
use crate::node::process::spawn::{Child, Spawner};
use crate::node::ssh::Directory;

/// A lone command's status is at most one read of its stderr away once it is gone.
const LONE_STATUS_DEADLINE: Duration = Duration::from_secs(1);
/// By then the work of starting is over, and the supervisor mostly waits.
const SETTLING_TIME: Duration = Duration::from_millis(100);

/// Dropping it ends the shims, which mpirun would take for failed ranks. So kill mpirun first.
pub struct Workload {
    attempt: Rc<Attempt>,
    remote: Option<Rc<Remote>>,
    events: mpsc::UnboundedReceiver<Event>,
    cut_short: Cell<bool>,
}

impl Workload {
    /// A process that cannot be started is reported as an event.
    pub fn start(spawner: Rc<Spawner>, tools: Rc<Tools>, launch: Launch) -> Result<Self> {
        let job = spawner.job.clone();
        let watcher = Watcher::new(&job, &launch, spawner.tree.family.clone());
        let Launch { assignment, plan, env, members, mpi_parameters, .. } = launch;
        let mut commands = plan.processes;
        if assignment.command.launcher.is(StartedBy::Mpirun) {
            commands.retain(|process| process.placement.is_none());
        }
        let awaited = commands.iter().filter(|process| !process.sidecar).count() + 1;
        let (sender, events) = mpsc::unbounded_channel();
        let attempt = Rc::new(Attempt {
            job: job.clone(),
            spawner,
            assignment,
            env,
            halting: Cell::new(false),
            awaited: Cell::new(awaited),
            commands_succeeded: Notify::new(),
            held_shims: Cell::new(0),
            running: Cell::new(0),
            lone_pid: Cell::new(None),
            lone_outcome: watch::Sender::new(None),
            events: sender,
            tasks: RefCell::default(),
        });
        let remote =
            || Remote::new(attempt.clone(), tools, Directory::new(&members), mpi_parameters);
        let remote = job.needs_remote_shell().then(remote).transpose()?.map(Rc::new);
        // A lone command is started right here, before the next signal is read.
        let mut run = run(attempt.clone(), remote.clone(), commands, watcher).boxed_local();
        if (&mut run).now_or_never().is_none() {
            attempt.spawn_task(run);
        }
        Ok(Self { attempt, remote, events, cut_short: Cell::new(false) })
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Option<Event> {
        self.events.recv().await
    }

    /// From now on no rank is started and no shim released. Returns whether a command still runs.
    pub fn begin_halt(&self, job_has_finished: bool) -> bool {
        let Attempt { halting, running, held_shims, .. } = &*self.attempt;
        halting.set(true);
        self.cut_short.set(job_has_finished && held_shims.get() > 0);
        running.get() > 0
    }

    /// A failure, if mpirun has exited 0 while ranks here were still running.
    pub fn unfinished_ranks(&self) -> Option<Failure> {
        let host = &self.attempt.spawner.label;
        let summary = format!("mpirun ended the job before the ranks on {host} had finished");
        self.cut_short.get().then(|| mpi::abandoned(summary, host))
    }

    pub fn serve_shell(&self, stream: gang::Stream) {
        if let Some(remote) = &self.remote {
            remote.serve_shell(stream);
        }
    }

    /// Sends it even to a command with no handler, as an init does.
    pub fn signal_lone_command(&self, signal: Signal) {
        // It may have just ended.
        let _ = self.attempt.lone_pid.get().map(|pid| kill(pid, signal));
    }

    pub async fn lone_outcome(&self) -> Option<Outcome> {
        let mut lone = self.attempt.lone_outcome.subscribe();
        let known =
            tokio::time::timeout(LONE_STATUS_DEADLINE, lone.wait_for(Option::is_some)).await;
        known.ok()?.ok()?.clone()
    }
}

impl Drop for Workload {
    fn drop(&mut self) {
        // The tasks hold the attempt, so they would otherwise never end.
        self.attempt.tasks.take();
    }
}

async fn run(
    attempt: Rc<Attempt>,
    remote: Option<Rc<Remote>>,
    commands: Vec<Process>,
    watcher: Watcher,
) {
    // A halt refuses the remaining starts. That is no fault of the launch, which still counts.
    if let Err(error) = start_all(&attempt, remote, commands).await
        && !attempt.halting.get()
    {
        attempt.lone_outcome.send_replace(Some(Err(error.clone().into())));
        return attempt.tell(Event::Failed(error.into()));
    }
    attempt.spawner.state.update(|state| state.launches += 1);
    attempt.spawn_task(async {
        tokio::time::sleep(SETTLING_TIME).await;
        crate::os::init::release_code();
    });
    let succeeded = async {
        attempt.commands_succeeded.notified().await;
        // Ranks that a stop ended may not have come as far as meeting.
        if attempt.halting.get() {
            std::future::pending().await
        }
    };
    match watcher.verdict(succeeded).await {
        Ok(()) => attempt.finish_one(),
        Err(error) => attempt.fail(error),
    }
}

async fn start_all(
    attempt: &Rc<Attempt>,
    remote: Option<Rc<Remote>>,
    commands: Vec<Process>,
) -> Result<()> {
    if let Some(remote) = &remote {
        mpirun::start(remote).await?;
        attempt.spawn_task(helpers::answer_all(remote.clone()));
    }
    let starts_ranks = attempt.assignment.command.launcher.is(StartedBy::Command);
    let env = remote.as_ref().filter(|_| starts_ranks).map_or(&attempt.env, |remote| &remote.env);
    for process in commands.into_iter().take_while(|_| !attempt.halting.get()) {
        let command = Command::of(&process, &attempt.job, env.clone());
        let is_lone = command.lone;
        let child = attempt.start_child(&process, command).await?;
        if is_lone {
            attempt.lone_pid.set(Some(child.pid));
        }
        attempt.spawn_task(watch_command(attempt.clone(), process, child, is_lone));
    }
    Ok(())
}

async fn watch_command(attempt: Rc<Attempt>, process: Process, child: Child, is_lone: bool) {
    let outcome = attempt.watch(&process, child).await;
    if is_lone {
        attempt.lone_pid.take();
        attempt.lone_outcome.send_replace(Some(outcome.clone()));
    }
    match outcome {
        Err(failure) => attempt.tell(Event::Failed(failure)),
        Ok(()) if !process.sidecar => attempt.finish_one(),
        Ok(()) => {}
    }
}
