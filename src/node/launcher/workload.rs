//! One attempt's processes on this node.

use std::cell::{Cell, RefCell};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::net::UnixStream;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;

use super::lookout::{Lookout, Watch};
use super::remote::Remote;
use super::stand_in;
use super::tools::Tools;
use crate::base::cluster::Roster;
use crate::base::error::{Error, Result};
use crate::base::outcome::{Cause, Exit, Failure, Outcome};
use crate::gang::{self, Attendee};
use crate::job::plan::{Attempt, Job, Process};
use crate::job::settings::Launcher;
use crate::node::mpi;
use crate::node::process::environment::Environment;
use crate::node::process::spawn::{Child, Command, Spawner};
use crate::node::process::{diagnose, hostname, rank_files};
use crate::node::ssh::Directory;

/// A lone command's status is at most one read of its stderr away once it is gone.
const LONE_STATUS_DEADLINE: Duration = Duration::from_secs(1);

/// A rank that only lost its peer holds its report back, as the culprit may be slower to exit.
pub(super) const CULPRIT_WAIT: Duration = Duration::from_secs(2);

/// By then the work of starting is over, and the supervisor mostly waits.
const SETTLING_TIME: Duration = Duration::from_millis(100);

pub struct Launch {
    pub job: Rc<Job>,
    pub spawner: Rc<Spawner>,
    pub tools: Rc<Tools>,
    pub roster: Roster,
    pub attempt: Attempt,
    pub attendees: Vec<Attendee>,
}

pub enum Event {
    /// Every command that this node waits for has exited 0.
    Finished,
    Failed(Failure),
    /// `agent` is to be joined to a shell on another node.
    WantsShell {
        seat: usize,
        agent: UnixStream,
    },
}

/// Dropping it drops the shims, so mpirun must be killed first.
pub struct Workload {
    shared: Rc<Shared>,
    remote: Option<Rc<Remote>>,
    events: mpsc::UnboundedReceiver<Event>,
    cut_short: Cell<bool>,
}

/// What the tasks of one attempt share.
pub(super) struct Shared {
    pub job: Rc<Job>,
    pub spawner: Rc<Spawner>,
    pub roster: Roster,
    pub attempt: Attempt,
    pub env: Environment,
    pub halting: Cell<bool>,
    /// Commands that have to exit 0 before this node has finished.
    pub awaited: Cell<usize>,
    /// Told when only the lookout is still awaited.
    commands_succeeded: Notify,
    /// MPI ranks that have been started and have not succeeded.
    pub held_shims: Cell<usize>,
    /// Live children of any kind, sidecars apart.
    running: Cell<usize>,
    lone: watch::Sender<Option<Outcome>>,
    lone_pid: Cell<Option<Pid>>,
    events: mpsc::UnboundedSender<Event>,
    tasks: RefCell<JoinSet<()>>,
}

impl Workload {
    /// Processes started before an error stay in the tree, for the halt that follows.
    pub fn start(launch: Launch) -> Result<Self> {
        let Launch { job, spawner, tools, roster, attempt, attendees } = launch;
        let plan = job.plan(&roster, &attempt)?;
        let mut env = Environment::inherited(&job.facts).with(&plan.node_env);
        if !job.is_plain_init() || job.limits.max_restarts > 0 {
            env.set("TRAINIT_ATTEMPT", attempt.number.to_string());
        }
        if !job.is_plain_init() {
            // A platform reads the output through a pipe, where Python would lose it in a crash.
            env.default_to("PYTHONUNBUFFERED", "1");
        }
        if let Ok(files) = tools.rank_files() {
            env.set("TRAINIT_HEARTBEAT_FILE", &files.heartbeat);
        }
        if job.rename_host {
            hostname::rename(&mut env, &job.node_name, &tools.rank_files()?.dir)?;
        }
        stand_in::write_files(&plan.files)?;
        if let Some((shape, files)) = plan.shape.as_ref().zip(tools.rank_files().ok()) {
            stand_in::install(&job.sighting().hidden, shape, &files.dir, &mut env)?;
        }
        let lookout = Lookout::new(&job, &plan, &roster, spawner.tree.family(), &env);
        spawner.watched.take();
        let (sender, events) = mpsc::unbounded_channel();
        let shared = Rc::new(Shared {
            job: job.clone(),
            spawner,
            roster,
            attempt,
            env,
            halting: Cell::new(false),
            awaited: Cell::new(0),
            commands_succeeded: Notify::new(),
            held_shims: Cell::new(0),
            running: Cell::new(0),
            lone: watch::Sender::new(None),
            lone_pid: Cell::new(None),
            events: sender,
            tasks: RefCell::default(),
        });
        let mut workload =
            Self { shared: shared.clone(), remote: None, events, cut_short: Cell::new(false) };
        if job.launcher.needs_remote_shell() {
            workload.remote =
                Some(Remote::start(shared.clone(), tools, Directory::new(attendees))?);
        }
        for process in plan.processes {
            let env = match (&workload.remote, job.launcher) {
                (_, Launcher::Mpi) if process.placement.is_some() && !process.sidecar => continue,
                (Some(remote), Launcher::Leader) => remote.surroundings.clone(),
                _ => shared.env.clone(),
            };
            shared.start_command(process, env)?;
        }
        lookout.start().into_iter().for_each(|watch| shared.await_verdict(watch));
        shared.spawn_task(async {
            tokio::time::sleep(SETTLING_TIME).await;
            crate::os::init::release_code();
        });
        if shared.awaited.get() == 0 {
            shared.tell(Event::Finished);
        }
        Ok(workload)
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Option<Event> {
        self.events.recv().await
    }

    /// From now on no rank is started and no shim released. Returns whether a command still runs.
    pub fn begin_halt(&self, job_has_finished: bool) -> bool {
        let Shared { halting, running, held_shims, .. } = &*self.shared;
        halting.set(true);
        self.cut_short.set(job_has_finished && held_shims.get() > 0);
        running.get() > 0
    }

    /// Why a job that mpirun calls a success is none.
    pub fn objection(&self) -> Option<Failure> {
        let host = &self.shared.spawner.label;
        let summary = format!("mpirun ended the job before the ranks on {host} had finished");
        self.cut_short.get().then(|| mpi::abandoned(summary, host))
    }

    pub fn serve_shell(&self, stream: gang::Stream) {
        self.remote.iter().zip([stream]).for_each(|(remote, stream)| remote.serve_shell(stream));
    }

    /// As an init does, whatever the command makes of it.
    pub fn signal_lone_command(&self, signal: Signal) {
        // It may have just ended.
        let _ = self.shared.lone_pid.get().map(|pid| kill(pid, signal));
    }

    pub async fn lone_outcome(&self) -> Option<Outcome> {
        let mut lone = self.shared.lone.subscribe();
        let known =
            tokio::time::timeout(LONE_STATUS_DEADLINE, lone.wait_for(Option::is_some)).await;
        known.ok()?.ok()?.clone()
    }
}

impl Drop for Workload {
    fn drop(&mut self) {
        // The tasks hold `shared`, so they would otherwise never end.
        self.shared.tasks.take();
    }
}

impl Shared {
    pub fn tell(&self, event: Event) {
        // Nobody listens once the attempt is over.
        let _ = self.events.send(event);
    }

    pub fn fail(&self, error: Error) {
        let host = &self.spawner.label;
        self.tell(Event::Failed(Failure::from(error.context(format_args!("on {host}"))).on(host)));
    }

    /// Runs `task` for as long as the attempt lasts.
    pub fn spawn_task(&self, task: impl Future<Output = ()> + 'static) {
        let mut tasks = self.tasks.borrow_mut();
        while tasks.try_join_next().is_some() {}
        tasks.spawn_local(task);
    }

    pub fn finish_one(&self) {
        self.awaited.set(self.awaited.get() - 1);
        match self.awaited.get() {
            0 => self.tell(Event::Finished),
            1 => self.commands_succeeded.notify_one(),
            _ => {}
        }
    }

    /// The node has not finished until the lookout has had its say.
    fn await_verdict(self: &Rc<Self>, watch: Watch) {
        self.awaited.update(|awaited| awaited + 1);
        let shared = self.clone();
        self.spawn_task(async move {
            let succeeded = async {
                shared.commands_succeeded.notified().await;
                // Ranks that a stop ended may not have come as far as meeting.
                if shared.halting.get() {
                    std::future::pending().await
                }
            };
            match watch.verdict(succeeded).await {
                Ok(()) => shared.finish_one(),
                Err(error) => shared.fail(error),
            }
        });
    }

    pub fn command(&self, process: &Process, env: Environment) -> Command {
        Command {
            name: process.name.clone(),
            rank: process.placement.map(|placement| placement.rank),
            argv: process.argv.clone(),
            env: env.with(&process.env),
            lone: self.job.is_lone() && !process.sidecar,
            ..Command::default()
        }
    }

    fn start_command(self: &Rc<Self>, process: Process, env: Environment) -> Result<()> {
        let command = self.command(&process, env);
        let lone = command.lone;
        let child = self.start_child(&process, command)?;
        self.lone_pid.set(self.lone_pid.get().or(lone.then_some(child.pid)));
        self.awaited.set(self.awaited.get() + usize::from(!process.sidecar));
        let shared = self.clone();
        self.spawn_task(async move {
            let outcome = shared.watch(&process, child).await;
            if lone {
                shared.lone_pid.take();
                shared.lone.send_replace(Some(outcome.clone()));
            }
            match outcome {
                Err(failure) => shared.tell(Event::Failed(failure)),
                Ok(()) if !process.sidecar => shared.finish_one(),
                Ok(()) => {}
            }
        });
        Ok(())
    }

    pub fn start_child(&self, process: &Process, command: Command) -> Result<Child> {
        // Without it a failure is reported with the end of stderr.
        let _ = process.error_file.as_deref().map(rank_files::provide);
        let child = self.spawner.spawn(command)?;
        self.running.set(self.running.get() + usize::from(!process.sidecar));
        Ok(child)
    }

    pub async fn watch(&self, process: &Process, mut child: Child) -> Outcome {
        let exit = child.wait().await;
        self.running.set(self.running.get() - usize::from(!process.sidecar));
        if exit == Exit::Code(0) {
            return Ok(());
        }
        let rank = process.placement.map(|placement| placement.rank);
        let who = match rank {
            _ if self.job.is_lone() && !process.sidecar => "the command".to_owned(),
            Some(rank) => format!("rank {rank}"),
            None => format!("the command of {}", process.name),
        };
        let mut failure = child.failure(&who, exit, Cause::Rank { rank, exit }).await;
        if let Some(traceback) = process.error_file.as_deref().and_then(recorded_traceback) {
            failure.stderr_tail = traceback;
        }
        if !self.job.is_lone() && diagnose::lost_a_peer(&failure) {
            tokio::time::sleep(CULPRIT_WAIT).await;
        }
        Err(failure)
    }
}

/// What torch's `@record` wrote: the exception alone, without the noise of the shutdown after it.
fn recorded_traceback(path: &Path) -> Option<Vec<String>> {
    const MAX_LINES: usize = 40;
    const MAX_LINE_CHARS: usize = 1000;
    let record: serde_json::Value =
        serde_json::from_str(&crate::os::host::read_text(path).ok()?).ok()?;
    let lines: Vec<_> =
        record.pointer("/message/extraInfo/py_callstack")?.as_str()?.lines().collect();
    let last = &lines[lines.len().saturating_sub(MAX_LINES)..];
    Some(last.iter().map(|line| line.chars().take(MAX_LINE_CHARS).collect()).collect())
}
