//! One attempt's processes on this node.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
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
use crate::job::plan::{Job, Process};
use crate::node::mpi;
use crate::node::process::spawn::Spawner;
use crate::node::ssh::Directory;

/// A lone command's status is at most one read of its stderr away once it is gone.
const LONE_STATUS_DEADLINE: Duration = Duration::from_secs(1);
/// By then the work of starting is over, and the supervisor mostly waits.
const SETTLING_TIME: Duration = Duration::from_millis(100);

/// Dropping it drops the shims, so mpirun must be killed first.
pub struct Workload {
    starter: Rc<Starter>,
    events: mpsc::UnboundedReceiver<Event>,
    cut_short: Cell<bool>,
}

struct Starter {
    attempt: Rc<Attempt>,
    remote: Option<Rc<Remote>>,
    /// For a job that is one process.
    lone_outcome: watch::Sender<Option<Outcome>>,
    lone_pid: Cell<Option<Pid>>,
}

impl Workload {
    /// A process that cannot be started is reported as an event.
    pub fn start(
        job: Arc<Job>,
        spawner: Rc<Spawner>,
        tools: Rc<Tools>,
        launch: Launch,
    ) -> Result<Self> {
        let watcher = Watcher::new(&job, &launch, spawner.tree.family());
        let Launch { assignment, plan, env, members } = launch;
        let mut commands = plan.processes;
        if assignment.command.launcher.is(StartedBy::Mpirun) {
            commands.retain(|process| process.placement.is_none());
        }
        let awaited = commands.iter().filter(|process| !process.sidecar).count() + 1;
        let (sender, events) = mpsc::unbounded_channel();
        let attempt = Rc::new(Attempt {
            job,
            spawner,
            assignment,
            env,
            halting: Cell::new(false),
            awaited: Cell::new(awaited),
            commands_succeeded: Notify::new(),
            held_shims: Cell::new(0),
            running: Cell::new(0),
            events: sender,
            tasks: RefCell::default(),
        });
        let remote = attempt
            .job
            .needs_remote_shell()
            .then(|| Remote::new(attempt.clone(), tools, Directory::new(members)));
        let (remote, lone_outcome) = (remote.transpose()?.map(Rc::new), watch::Sender::new(None));
        let starter = Rc::new(Starter { attempt, remote, lone_outcome, lone_pid: Cell::new(None) });
        // A lone command is started right here, before the next signal is read.
        let mut run = starter.clone().run(commands, watcher).boxed_local();
        if (&mut run).now_or_never().is_none() {
            starter.attempt.spawn_task(run);
        }
        Ok(Self { starter, events, cut_short: Cell::new(false) })
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Option<Event> {
        self.events.recv().await
    }

    /// From now on no rank is started and no shim released. Returns whether a command still runs.
    pub fn begin_halt(&self, job_has_finished: bool) -> bool {
        let Attempt { halting, running, held_shims, .. } = &*self.starter.attempt;
        halting.set(true);
        self.cut_short.set(job_has_finished && held_shims.get() > 0);
        running.get() > 0
    }

    /// A failure, if mpirun has exited 0 while ranks here were still running.
    pub fn unfinished_ranks(&self) -> Option<Failure> {
        let host = &self.starter.attempt.spawner.label;
        let summary = format!("mpirun ended the job before the ranks on {host} had finished");
        self.cut_short.get().then(|| mpi::abandoned(summary, host))
    }

    pub fn serve_shell(&self, stream: gang::Stream) {
        if let Some(remote) = &self.starter.remote {
            remote.serve_shell(stream);
        }
    }

    /// As an init does, whatever the command makes of it.
    pub fn signal_lone_command(&self, signal: Signal) {
        // It may have just ended.
        let _ = self.starter.lone_pid.get().map(|pid| kill(pid, signal));
    }

    pub async fn lone_outcome(&self) -> Option<Outcome> {
        let mut lone = self.starter.lone_outcome.subscribe();
        let known =
            tokio::time::timeout(LONE_STATUS_DEADLINE, lone.wait_for(Option::is_some)).await;
        known.ok()?.ok()?.clone()
    }
}

impl Drop for Workload {
    fn drop(&mut self) {
        // The tasks hold the attempt, so they would otherwise never end.
        self.starter.attempt.tasks.take();
    }
}

impl Starter {
    async fn run(self: Rc<Self>, commands: Vec<Process>, watcher: Watcher) {
        let attempt = &self.attempt;
        if let Err(error) = self.start_all(commands).await {
            self.lone_outcome.send_replace(Some(Err(error.clone().into())));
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

    async fn start_all(self: &Rc<Self>, commands: Vec<Process>) -> Result<()> {
        if let Some(remote) = &self.remote {
            mpirun::start(remote).await?;
            self.attempt.spawn_task(helpers::answer_all(remote.clone()));
        }
        for process in commands {
            if !self.attempt.halting.get() {
                self.start_command(process).await?;
            }
        }
        Ok(())
    }

    async fn start_command(self: &Rc<Self>, process: Process) -> Result<()> {
        let attempt = &self.attempt;
        let starts_ranks = attempt.assignment.command.launcher.is(StartedBy::Command);
        let remote = self.remote.as_ref().filter(|_| starts_ranks);
        let env = remote.map_or(&attempt.env, |remote| &remote.env);
        let command = attempt.command(&process, env.clone());
        let is_lone = command.lone;
        let child = attempt.start_child(&process, command).await?;
        self.lone_pid.set(is_lone.then_some(child.pid));
        let starter = self.clone();
        attempt.spawn_task(async move {
            let outcome = starter.attempt.watch(&process, child).await;
            if is_lone {
                starter.lone_pid.take();
                starter.lone_outcome.send_replace(Some(outcome.clone()));
            }
            match outcome {
                Err(failure) => starter.attempt.tell(Event::Failed(failure)),
                Ok(()) if !process.sidecar => starter.attempt.finish_one(),
                Ok(()) => {}
            }
        });
        Ok(())
    }
}
