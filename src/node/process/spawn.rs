//! Starts processes with their output wired to the logs, and says how each ended.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use nix::unistd::Pid;
use serde_json::{Map, Value};

use super::command::{Command, pid_of};
use super::diagnose::Resources;
use super::preload::Pool;
use super::stop::Tree;
use crate::base::error::{Context, Result};
use crate::base::outcome::{Cause, Exit, Failure};
use crate::job::plan::{Job, LogPrefix};
use crate::job::settings::LogFormat;
use crate::node::logs::{Activity, LogFile, Pump, Stream, Style, Tail};
use crate::node::state::{self, NodeState};
use crate::node::telemetry::Monitor;

pub struct Spawner {
    pub job: Arc<Job>,
    /// What messages call this node.
    pub label: String,
    pub tree: Rc<Tree>,
    pub state: NodeState,
    pub monitor: Option<Arc<Monitor>>,
    pub standbys: Rc<Pool>,
}

pub struct Child {
    process: tokio::process::Child,
    pub pid: Pid,
    state: NodeState,
    /// Its place among the state's processes.
    index: usize,
    pub stderr: Option<Tail>,
    resources: Resources,
    host: String,
}

impl Spawner {
    pub fn new(
        job: Arc<Job>,
        label: String,
        tree: Tree,
        state: NodeState,
        monitor: Option<Arc<Monitor>>,
    ) -> Self {
        let tree = Rc::new(tree);
        let standbys = Rc::new(Pool::new(job.clone(), tree.clone()));
        Self { job, label, tree, state, monitor, standbys }
    }

    /// With the folder and the variables that it really gets.
    pub fn as_started(&self, mut command: Command) -> Command {
        let dir = self.job.workdir.iter().chain(&command.dir).collect::<PathBuf>();
        command.dir = Some(dir).filter(|dir| dir != Path::new(""));
        if self.is_piped(&command, Stream::Stdout) {
            // On a pipe Python would hold its output back, and lose it in a crash.
            command.env.default_to("PYTHONUNBUFFERED", "1");
        }
        command
    }

    pub async fn spawn(&self, command: Command) -> Result<Child> {
        let command = self.as_started(command);
        let output = self.state.lock().output.part();
        let (stdout, _) = self.wire(&command, Stream::Stdout, &output)?;
        let (stderr, tail) = self.wire(&command, Stream::Stderr, &output)?;
        let resources = Resources::before_start(self.job.clone(), command.dir.as_deref());
        let (name, rank, argv) = (command.name.clone(), command.rank, command.argv.clone());
        let attempt = self.state.lock().attempt().filter(|_| !command.is_step);
        let process = match self.standbys.take(&command, attempt.unwrap_or(0), [&stdout, &stderr]) {
            Some(standby) => standby,
            // No peer waits for this node's heartbeats, and an init should need no thread.
            None if command.lone => command.start(stdout, stderr)?,
            None => self.tree.starts.run(move || command.start(stdout, stderr)).await?,
        };
        let pid = pid_of(&process);
        self.tree.adopt(pid);
        let index = self.state.update(|state| {
            let entry = state::Process { name, rank, attempt, pid, argv, output, exit: None };
            state.processes.push(entry);
            state.processes.len() - 1
        });
        let (state, host) = (self.state.clone(), self.label.clone());
        Ok(Child { process, pid, state, index, stderr: tail, resources, host })
    }

    fn is_piped(&self, command: &Command, stream: Stream) -> bool {
        let job = &self.job;
        // A platform is told why the job failed, and that takes the end of stderr.
        let wants_tail = stream == Stream::Stderr
            && job.cluster.platform.is_some()
            && !io::stderr().is_terminal();
        let is_observed =
            self.monitor.as_ref().is_some_and(|it| it.observer(&command.name).is_some());
        let watched = job.logs.dir.is_some() || job.limits.stall_timeout.is_some() || is_observed;
        !matches!(self.style(command, stream), Style::Raw) || wants_tail || watched
    }

    /// No pipe means that the process writes to our own stream.
    fn wire(
        &self,
        command: &Command,
        stream: Stream,
        activity: &Activity,
    ) -> Result<(Option<io::PipeWriter>, Option<Tail>)> {
        if !self.is_piped(command, stream) {
            return Ok((None, None));
        }
        let (job, style) = (&self.job, self.style(command, stream));
        let observer = self.monitor.as_ref().and_then(|monitor| monitor.observer(&command.name));
        let file =
            job.logs.dir.as_deref().map(|dir| self.open_log(dir, command, stream)).transpose()?;
        let pump = Pump { stream, style, file, activity: activity.clone(), observer };
        let (pipe, tail) = pump.start().or_infrastructure("starting a log pipe")?;
        Ok((Some(pipe), Some(tail)))
    }

    fn open_log(&self, dir: &Path, command: &Command, stream: Stream) -> Result<LogFile> {
        let name = command.name.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        let kind = if command.rank.is_some() { "rank-" } else { "" };
        let path = dir.join(format!("{kind}{name}.{}.log", stream.name()));
        self.monitor.iter().for_each(|monitor| monitor.logs_to(&path));
        let record = self.record_around(dir).cloned();
        LogFile::open(&path, move || record.iter().for_each(|it| it.wait_for_folder()))
            .or_infrastructure("starting a log file's thread")
    }

    pub fn record_around(&self, dir: &Path) -> Option<&Arc<Monitor>> {
        self.monitor.as_ref().filter(|monitor| monitor.holds(dir))
    }

    fn style(&self, command: &Command, stream: Stream) -> Style {
        let (logs, host, name) = (&self.job.logs, &self.job.node.name, &command.name);
        if logs.ranks.as_ref().zip(command.rank).is_some_and(|(shown, rank)| !shown.contains(&rank))
        {
            return Style::Hidden;
        }
        if logs.format == LogFormat::Json {
            let mut fields = Map::new();
            fields.insert("host".into(), host.as_str().into());
            fields.insert("process".into(), name.as_str().into());
            fields.extend(command.rank.map(|rank| ("rank".into(), Value::from(rank))));
            fields.insert("stream".into(), stream.name().into());
            return Style::Json(fields);
        }
        match (logs.prefix, command.rank) {
            (LogPrefix::MpiTag, Some(rank)) => {
                Style::Prefixed(format!("[1,mpirank:{rank},{host}]<{}>:", stream.name()))
            }
            (LogPrefix::Auto | LogPrefix::Off, _) if self.job.is_lone() => Style::Raw,
            (LogPrefix::Off, _) => Style::Plain,
            _ => Style::Prefixed(format!("[{host}:{name}] ")),
        }
    }
}

impl Child {
    pub async fn wait(&mut self) -> Exit {
        // Nothing else reaps our children, so waiting cannot fail; if it did, that is no success.
        let exit = self.process.wait().await.map_or(Exit::Code(1), Exit::from);
        self.state.update(|state| state.processes[self.index].exit = Some(exit));
        exit
    }

    /// The report for a child that ended as `exit`; `who` is the subject of its sentence.
    pub async fn failure(&self, who: &str, exit: Exit, cause: Cause) -> Failure {
        let mut failure =
            Failure::new(cause, format!("{who} on {} {exit}", self.host)).on(&self.host);
        if let Some(stderr) = &self.stderr {
            failure.stderr_tail = stderr.lines().await;
        }
        self.resources.explain(exit, &mut failure).await;
        failure
    }
}
