//! Measures a node while it runs and leaves its share of the run's record. None of this exists
//! in a job that does not ask for it.

mod gpus;
mod writer;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::{info, warn};

pub use self::gpus::sampler;
use self::writer::Writer;
use crate::error::{Context, Result};
use crate::logs::Observer;
use crate::outcome::{Exit, Outcome};
use crate::plan::Job;
use crate::plan::monitoring::Wanted;
use crate::record::{self, Figure, LOGS_DIR, Node, Phase, Process, Reading, Run, results};
use crate::secret::redact_args;

/// Beyond this many unwritten readings the series has gaps, though the figures count them all.
const PENDING_READINGS: usize = 100_000;
/// For the last write. A volume that hangs must not keep the container alive.
const WRITE_DEADLINE: Duration = Duration::from_secs(20);
/// How long the leader waits for the other nodes' last writes to a shared record.
const PEERS_DEADLINE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Monitor(Arc<Shared>);

struct Shared {
    wanted: Wanted,
    /// This node's folder in the record.
    dir: Option<PathBuf>,
    state: Mutex<State>,
    changed: SyncSender<()>,
}

struct State {
    node: Node,
    readings: Vec<Reading>,
    /// The attempt whose processes are being started, once there is one.
    attempt: Option<u32>,
    logs: Vec<PathBuf>,
    writer: Option<std::thread::JoinHandle<()>>,
}

impl Monitor {
    /// Also points the job's log files at the record, unless they have a folder already.
    pub fn start(job: &mut Job) -> Result<Option<Self>> {
        let Some(wanted) = job.monitor.clone() else { return Ok(None) };
        let me = job.me();
        let dir = wanted.record.as_ref().map(|record| record::node_dir(record, me.role, me.index));
        let mut roles = std::collections::BTreeMap::new();
        job.cluster.members.iter().for_each(|member| *roles.entry(member.role).or_default() += 1);
        let node = Node {
            trainit: env!("CARGO_PKG_VERSION").into(),
            host: me.host.clone().unwrap_or_else(|| job.node_name.clone()),
            role: me.role,
            index: me.index,
            roles,
            started: record::now(),
            ended: None,
            exit_code: None,
            failure: None,
            launches: 0,
            phases: Vec::new(),
            processes: Vec::new(),
            metrics: Default::default(),
        };
        let state =
            State { node, readings: Vec::new(), attempt: None, logs: Vec::new(), writer: None };
        let (changed, changes) = sync_channel(1);
        let shared = Arc::new(Shared { wanted, dir, state: Mutex::new(state), changed });
        if let Some(dir) = &shared.dir {
            let writer = Writer::create(dir, shared.clone())?;
            let (root, interval) = (job.facts.system_path("/"), shared.wanted.sample_interval);
            let thread =
                std::thread::Builder::new().spawn(move || writer.run(&changes, &root, interval));
            shared.state.lock().writer =
                Some(thread.or_infrastructure("cannot start the monitor")?);
            if shared.wanted.keeps_logs {
                job.logs.dir.get_or_insert_with(|| dir.join(LOGS_DIR));
            }
        }
        Ok(Some(Self(shared)))
    }

    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.0.state.lock());
        // One waiting wake-up is enough, and with no record nobody listens.
        let _ = self.0.changed.try_send(());
        result
    }

    pub fn enter(&self, phase: &str) {
        self.update(|state| {
            let started = close_phase(&mut state.node);
            state.node.phases.push(Phase { name: phase.into(), started, ended: None });
        });
    }

    pub fn launching(&self, attempt: u32) {
        self.0.state.lock().attempt = Some(attempt);
    }

    pub fn launched(&self) {
        self.update(|state| state.node.launches += 1);
    }

    /// Returns what to call when the process has ended. Preparing steps are not listed, because
    /// their text may hold a secret.
    pub fn started(&self, name: &str, argv: &[OsString], pid: u32) -> Box<dyn Fn(Exit)> {
        let position = self.update(|state| {
            let (name, argv, attempt) = (name.into(), redact_args(argv), state.attempt?);
            state.node.processes.push(Process { name, attempt, pid, argv, exit: None });
            Some(state.node.processes.len() - 1)
        });
        let monitor = self.clone();
        Box::new(move |exit| {
            if let Some(position) = position {
                monitor.update(|state| state.node.processes[position].exit = Some(exit));
            }
        })
    }

    pub fn logs_to(&self, file: &Path) {
        self.0.state.lock().logs.extend(self.0.wanted.keeps_logs.then(|| file.to_owned()));
    }

    /// `None` when there is nothing to look for in the output.
    pub fn observer(&self, process: &str) -> Option<Observer> {
        let (shared, process) = (self.0.clone(), process.to_owned());
        let observe = move |line: &[u8]| {
            for pattern in &shared.wanted.patterns {
                for value in pattern.figures(line) {
                    let (metric, process) = (pattern.name.clone(), process.clone());
                    let mut state = shared.state.lock();
                    let figures = state.node.metrics.entry(metric.clone()).or_default();
                    let figure = figures.entry(process.clone());
                    figure.and_modify(|figure| figure.add(value)).or_insert(Figure::new(value));
                    if shared.dir.is_some() && state.readings.len() < PENDING_READINGS {
                        state.readings.push(Reading {
                            time: record::now(),
                            process,
                            metric,
                            value,
                        });
                    }
                }
            }
        };
        (!self.0.wanted.patterns.is_empty()).then(|| Arc::new(observe) as Observer)
    }

    /// Completes the record. A failure to do so is reported, and leaves the job's outcome alone.
    pub async fn finish(&self, job: &Job, outcome: &Outcome) {
        let failure = outcome.clone().err();
        let exit_code = failure.as_ref().map_or(0, |failure| failure.exit_code());
        let (node, writer) = self.update(|State { node, writer, .. }| {
            node.ended = Some(close_phase(node));
            (node.exit_code, node.failure) = (Some(exit_code), failure.clone());
            (node.clone(), writer.take())
        });
        if self.0.dir.is_none() {
            for (name, total) in results::totals(std::slice::from_ref(&node)) {
                info!(
                    "{name}: {} (the mean of this node's last values)",
                    results::figure_text(total.mean)
                );
            }
        }
        let program: Vec<_> = job.program.command.iter().take(2).map(|arg| arg.text()).collect();
        let run = job.is_leader().then(|| Run {
            id: job.cluster.job_id.clone().unwrap_or_default(),
            job: redact_args(&program).join(" "),
            started: node.started,
            ended: record::now(),
            exit_code,
            failure,
            hosts: job.cluster.members.iter().map(|member| member.label()).collect(),
            labels: self.0.wanted.labels.clone(),
        });
        let shared = self.0.clone();
        let writing = tokio::task::spawn_blocking(move || {
            // It has reported its own troubles.
            let _ = writer.map(std::thread::JoinHandle::join);
            shared.gather_logs()?;
            run.map_or(Ok(()), |run| shared.add_row(&run, node))
        });
        match tokio::time::timeout(WRITE_DEADLINE, writing).await {
            Ok(Ok(Ok(()))) => {}
            Ok(Ok(Err(error))) => warn!("{error}"),
            _ => warn!("the record could not be completed in time"),
        }
    }
}

impl Shared {
    /// For logs that went to `--log-dir`.
    fn gather_logs(&self) -> Result<()> {
        let Some(dir) = self.dir.as_ref().map(|dir| dir.join(LOGS_DIR)) else { return Ok(()) };
        let logs = std::mem::take(&mut self.state.lock().logs);
        for log in logs {
            let copy = dir.join(log.file_name().unwrap_or_default());
            if !copy.exists() {
                std::fs::create_dir_all(&dir)
                    .and_then(|()| std::fs::hard_link(&log, &copy))
                    .or_else(|_| std::fs::copy(&log, &copy).map(drop))
                    .or_infrastructure(format_args!(
                        "cannot add {} to the record",
                        log.display()
                    ))?;
            }
        }
        Ok(())
    }

    /// The row covers the nodes that share the leader's record folder.
    fn add_row(&self, run: &Run, own: Node) -> Result<()> {
        let Wanted { record, results: Some(file), .. } = &self.wanted else { return Ok(()) };
        let deadline = Instant::now() + PEERS_DEADLINE;
        let mut nodes = loop {
            let mut nodes =
                record.iter().flat_map(|dir| record::nodes(dir)).flatten().collect::<Vec<_>>();
            // Nodes on other volumes may have shared this one in an earlier run.
            nodes.retain(|node| node.ended.is_none_or(|ended| ended >= own.started));
            if nodes.iter().all(|node| node.ended.is_some()) || Instant::now() > deadline {
                break nodes;
            }
            std::thread::sleep(Duration::from_millis(10));
        };
        nodes.retain(|node| (node.role, node.index) != (own.role, own.index));
        nodes.push(own);
        results::append(file, run, &nodes, record.as_deref())
    }
}

fn close_phase(node: &mut Node) -> record::Time {
    let now = record::now();
    node.phases.last_mut().map(|last| last.ended.get_or_insert(now));
    now
}
