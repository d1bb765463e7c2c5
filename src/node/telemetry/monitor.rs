//! Starts the record's writer, and picks metrics out of the output.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::mpsc::sync_channel;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use tracing::warn;

use super::gpus::Gpus;
use super::pending::Pending;
use super::writer::Writer;
use crate::base::error::Result;
use crate::job::plan::{Job, Telemetry};
use crate::node::logs::volume::{FIRST_ANSWER, Task};
use crate::node::logs::{Observer, wait_up_to};
use crate::node::state::NodeState;
use crate::record::{self, Figure, Reading};

pub struct Monitor {
    pub(super) wanted: Telemetry,
    pub(super) state: NodeState,
    pub(super) pending: Mutex<Pending>,
    /// This node's folder in the record.
    pub(super) dir: Option<PathBuf>,
    /// Set once that folder is this run's, or cannot be.
    pub(super) opened: OnceLock<Result<()>>,
    pub(super) log_files: Mutex<BTreeSet<PathBuf>>,
    pub(super) writer: Mutex<Option<Task<()>>>,
    started: Instant,
}

impl Monitor {
    pub fn start(job: &Job, state: &NodeState) -> Option<Arc<Self>> {
        let (wanted, me) = (job.telemetry.clone()?, job.me());
        let (wake_writer, changes) = sync_channel(1);
        state.subscribe(wake_writer);
        let monitor = Arc::new(Self {
            dir: wanted
                .record
                .as_ref()
                .map(|record| record::node_dir(record, me.role, job.cluster.own_index())),
            wanted,
            state: state.clone(),
            pending: Mutex::new(Pending::new(job, state.clone())),
            opened: OnceLock::new(),
            log_files: Mutex::default(),
            writer: Mutex::default(),
            started: Instant::now(),
        });
        if let Some(dir) = monitor.dir.clone() {
            let (own, facts) = (monitor.clone(), job.facts.clone());
            let gpus = monitor.wanted.sample_interval.map(Gpus::watch);
            *monitor.writer.lock() = Some(Task::start(move || {
                let writer = Writer::create(&dir, &own.wanted, &own.pending);
                own.opened.get_or_init(|| writer.as_ref().map(drop).map_err(Clone::clone));
                if let Ok(writer) = writer {
                    writer.run(&changes, &facts, gpus);
                }
            }));
        }
        Some(monitor)
    }

    /// A folder that refuses is a mistake in the settings. One that is slow to answer may recover.
    pub async fn check(&self) -> Result<()> {
        let Some(dir) = &self.dir else { return Ok(()) };
        let left = FIRST_ANSWER.saturating_sub(self.started.elapsed());
        wait_up_to(left, || self.opened.get().is_none()).await;
        self.opened.get().cloned().unwrap_or_else(|| {
            let dir = dir.display();
            warn!("going on without waiting for {dir}: its volume did not answer in time");
            Ok(())
        })
    }

    /// Whether `path` lies in this node's folder of the record.
    pub fn holds(&self, path: &Path) -> bool {
        self.dir.as_ref().is_some_and(|dir| path.starts_with(dir))
    }

    /// Blocks until an earlier run's folder is set aside, which takes as long as the volume does.
    pub fn wait_for_folder(&self) {
        self.opened.wait();
    }

    pub fn logs_to(&self, file: &Path) {
        self.log_files.lock().extend(self.wanted.keeps_logs.then(|| file.to_owned()));
    }

    /// `None` when there is nothing to look for in the output.
    pub fn observer(self: &Arc<Self>, process: &str) -> Option<Observer> {
        let (monitor, process) = (self.clone(), process.to_owned());
        let observe = move |line: &[u8]| {
            for pattern in &monitor.wanted.patterns {
                for value in pattern.figures(line) {
                    let (metric, process) = (pattern.name.clone(), process.clone());
                    monitor.add(Reading { time: record::now(), process, metric, value });
                }
            }
        };
        (!self.wanted.patterns.is_empty()).then(|| Arc::new(observe) as Observer)
    }

    fn add(&self, reading: Reading) {
        // Held throughout, so that the writer sees the figures and the series agree.
        let mut pending = self.pending.lock();
        let mut state = self.state.lock();
        let figures = state.metrics.entry(reading.metric.clone()).or_default();
        let figure = figures.entry(reading.process.clone());
        figure.and_modify(|figure| figure.add(reading.value)).or_insert(Figure::new(reading.value));
        if self.dir.is_some() {
            pending.queue(reading);
        }
    }
}
