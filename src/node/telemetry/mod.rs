//! Measures a node while it runs and leaves its share of the run's record. None of this exists
//! in a job that does not ask for it.

mod finish;
mod gpus;
mod writer;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::warn;

use self::gpus::Gpus;
use self::writer::Writer;
use crate::base::error::Result;
use crate::base::outcome::Exit;
use crate::base::secret::redact_args;
use crate::job::plan::Job;
use crate::job::plan::monitoring::Wanted;
use crate::node::logs::Observer;
use crate::node::logs::volume::{Errand, FIRST_ANSWER};
use crate::record::{self, Figure, LOGS_DIR, Node, Phase, Process, Reading};

/// Beyond this many unwritten readings the series has gaps, though the figures count them all.
const PENDING_READINGS: usize = 100_000;
/// The writer is woken whenever this many more are waiting.
const READINGS_A_WRITE: usize = 5_000;

#[derive(Clone)]
pub struct Monitor(Arc<Shared>);

struct Shared {
    wanted: Wanted,
    /// This node's folder in the record.
    dir: Option<PathBuf>,
    /// Set once that folder is this run's, or cannot be.
    opened: OnceLock<Result<()>>,
    started: Instant,
    state: Mutex<State>,
    changed: SyncSender<()>,
}

struct State {
    node: Node,
    readings: Vec<Reading>,
    written_readings: u64,
    /// The attempt whose processes are being started, once there is one.
    attempt: Option<u32>,
    logs: BTreeSet<PathBuf>,
    writer: Option<Errand<()>>,
}

impl Monitor {
    /// Also points the job's log files at the record, unless they have a folder already.
    pub fn start(job: &mut Job) -> Option<Self> {
        let wanted = job.monitor.clone()?;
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
            dropped_readings: 0,
        };
        let state = State {
            node,
            readings: Vec::new(),
            written_readings: 0,
            attempt: None,
            logs: BTreeSet::new(),
            writer: None,
        };
        let (changed, changes) = sync_channel(1);
        let (opened, started, state) = (OnceLock::new(), Instant::now(), Mutex::new(state));
        let shared = Arc::new(Shared { wanted, dir, opened, started, state, changed });
        if let Some(dir) = shared.dir.clone() {
            if shared.wanted.keeps_logs {
                job.logs.dir.get_or_insert_with(|| dir.join(LOGS_DIR));
            }
            let (own, root) = (shared.clone(), job.facts.system_path("/"));
            let gpus = shared.wanted.sample_interval.map(Gpus::watch);
            let writer = Errand::start(move || {
                let writer = Writer::create(&dir, own.clone());
                own.opened.get_or_init(|| writer.as_ref().map(drop).map_err(Clone::clone));
                if let Ok(writer) = writer {
                    writer.run(&changes, &root, gpus);
                }
            });
            shared.state.lock().writer = Some(writer);
        }
        Some(Self(shared))
    }

    /// A folder that refuses is a mistake in the settings. One that is slow to answer may recover.
    pub async fn check(&self) -> Result<()> {
        let Some(dir) = &self.0.dir else { return Ok(()) };
        while self.0.opened.get().is_none() && self.0.started.elapsed() < FIRST_ANSWER {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        self.0.opened.get().cloned().unwrap_or_else(|| {
            warn!(
                "going on without waiting for {}: its volume did not answer in time",
                dir.display()
            );
            Ok(())
        })
    }

    /// Whether `path` lies in this node's folder of the record.
    pub fn holds(&self, path: &Path) -> bool {
        self.0.dir.as_ref().is_some_and(|dir| path.starts_with(dir))
    }

    /// Blocks until an earlier run's folder is set aside, which takes as long as the volume does.
    pub fn wait_for_folder(&self) {
        self.0.opened.wait();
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
                    if shared.dir.is_some() {
                        shared.queue(
                            &mut state,
                            Reading { time: record::now(), process, metric, value },
                        );
                    }
                }
            }
        };
        (!self.0.wanted.patterns.is_empty()).then(|| Arc::new(observe) as Observer)
    }
}

impl Shared {
    fn queue(&self, state: &mut State, reading: Reading) {
        if state.readings.len() >= PENDING_READINGS {
            state.node.dropped_readings += 1;
            return;
        }
        state.readings.push(reading);
        if state.readings.len().is_multiple_of(READINGS_A_WRITE) {
            // One waiting wake-up is enough.
            let _ = self.changed.try_send(());
        }
    }
}

fn close_phase(node: &mut Node) -> record::Time {
    let now = record::now();
    node.phases.last_mut().map(|last| last.ended.get_or_insert(now));
    now
}
