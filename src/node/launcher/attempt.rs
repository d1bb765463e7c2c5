//! What the tasks of one attempt share: starting a process, watching it, and telling the supervisor.

use std::cell::{Cell, RefCell};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use nix::unistd::Pid;
use tokio::net::UnixStream;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;

use crate::base::error::{Error, Result};
use crate::base::outcome::{Cause, Exit, Failure, Outcome};
use crate::gang::NodeId;
use crate::job::plan::{Assignment, Job, Process};
use crate::node::process::command::Command;
use crate::node::process::environment::Environment;
use crate::node::process::spawn::{Child, Spawner};
use crate::node::process::{diagnose, rank_files};

/// A rank that only lost its peer holds its report back, as the culprit may be slower to exit.
pub const CULPRIT_WAIT: Duration = Duration::from_secs(2);

pub enum Event {
    /// Every command that this node waits for has exited 0.
    Finished,
    Failed(Failure),
    /// `agent` is to be joined to a shell on another node.
    WantsShell {
        id: NodeId,
        agent: UnixStream,
    },
}

pub struct Attempt {
    pub job: Arc<Job>,
    pub spawner: Rc<Spawner>,
    pub assignment: Assignment,
    pub env: Environment,
    pub halting: Cell<bool>,
    /// How many things have yet to succeed on this node: its commands, mpirun and the `Watcher`.
    pub awaited: Cell<usize>,
    /// Told when only one of them is left.
    pub commands_succeeded: Notify,
    /// MPI ranks that have been asked for and have not succeeded.
    pub held_shims: Cell<usize>,
    /// Commands and ranks that are starting or running. Sidecars do not count.
    pub running: Cell<usize>,
    /// For a job that is one process.
    pub lone_pid: Cell<Option<Pid>>,
    pub lone_outcome: watch::Sender<Option<Outcome>>,
    pub events: mpsc::UnboundedSender<Event>,
    pub tasks: RefCell<JoinSet<()>>,
}

impl Attempt {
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

    pub async fn start_child(&self, process: &Process, command: Command) -> Result<Child> {
        // Without it a failure is reported with the end of stderr.
        let _ = process.error_file.as_deref().map(rank_files::provide);
        let count = usize::from(!process.sidecar);
        self.running.update(|running| running + count);
        let started = self.spawner.spawn(command).await;
        started.inspect_err(|_| self.running.update(|running| running - count))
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
