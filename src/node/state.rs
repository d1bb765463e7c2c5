//! What this node is doing and has done. `trainit status`, the record and the log all read this.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use nix::unistd::Pid;
use parking_lot::{Mutex, MutexGuard};

use super::logs::Activity;
use crate::base::outcome::{Exit, Outcome};
use crate::data::checkpoint::{SafeSave, Standing};
use crate::record::{Change, Figure, SPARE_PHASE};

/// A handle that any thread may hold.
#[derive(Clone, Default)]
pub struct NodeState {
    now: Arc<Mutex<Snapshot>>,
    subscriber: Arc<OnceLock<SyncSender<()>>>,
}

#[derive(Default)]
pub struct Snapshot {
    pub phases: Vec<Span>,
    /// Those that this node has begun.
    pub attempts: Vec<Attempt>,
    /// How many of them had no process that failed to start.
    pub launches: u32,
    pub processes: Vec<Process>,
    /// The output of all processes together.
    pub output: Activity,
    /// By metric, then by process.
    pub metrics: BTreeMap<String, BTreeMap<String, Figure>>,
    /// `None` until the first attempt, and in a job that keeps no checkpoints.
    pub checkpoint: Option<Standing>,
    /// Each save that has been the safe one, oldest first.
    pub safe_saves: Vec<SafeSave>,
    /// Of an elastic job's members, oldest first.
    pub changes: Vec<Change>,
    pub outcome: Option<Outcome>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Data,
    Setup,
    /// Ready, and waiting for the peers. Joining itself goes on alongside the other phases.
    Waiting,
    /// Ready, and waiting for a place in an elastic job.
    Spare,
    /// Fetching the checkpoint, or waiting until the other nodes have it.
    Restore,
    Training,
    Stopping,
    Upload,
}

pub struct Span {
    pub phase: Phase,
    pub start: SystemTime,
    /// `None` while it lasts.
    pub end: Option<SystemTime>,
}

#[derive(Clone, Copy)]
pub struct Attempt {
    pub number: u32,
    pub began: Instant,
    /// For comparing with the times of files.
    pub began_at: SystemTime,
}

pub struct Process {
    pub name: String,
    pub rank: Option<u32>,
    /// `None` for a script that prepares the job.
    pub attempt: Option<u32>,
    pub pid: Pid,
    pub argv: Vec<OsString>,
    pub output: Activity,
    pub exit: Option<Exit>,
}

impl NodeState {
    /// Unlike `update`, this does not wake the record's writer.
    pub fn lock(&self) -> MutexGuard<'_, Snapshot> {
        self.now.lock()
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Snapshot) -> T) -> T {
        let result = change(&mut self.lock());
        self.wake_writer();
        result
    }

    pub fn wake_writer(&self) {
        // With no record nobody listens, and one waiting wake-up is enough.
        let _ = self.subscriber.get().map(|subscriber| subscriber.try_send(()));
    }

    /// The record's writer is woken at each `update`.
    pub fn subscribe(&self, subscriber: SyncSender<()>) {
        self.subscriber.get_or_init(|| subscriber);
    }

    pub fn enter(&self, phase: Phase) {
        self.update(|state| {
            // An attempt that begins with one of these has not trained yet.
            let prepares = !matches!(phase, Phase::Training | Phase::Stopping | Phase::Upload);
            let has_run = state.processes.last().is_some_and(|it| it.attempt == state.attempt());
            state.phases.pop_if(|last| last.phase == Phase::Training && prepares && !has_run);
            let start = state.close_phase();
            state.phases.push(Span { phase, start, end: None });
        });
    }

    pub fn begin_attempt(&self, number: u32) {
        let attempt = Attempt { number, began: Instant::now(), began_at: SystemTime::now() };
        self.lock().attempts.push(attempt);
        self.enter(Phase::Training);
    }

    /// After a restore or a wait, which is no part of the attempt's own time.
    pub fn start_training(&self) {
        self.lock().attempts.last_mut().into_iter().for_each(|it| it.began = Instant::now());
        self.enter(Phase::Training);
    }

    /// Returns whether the job has made a new save safe.
    pub fn note_checkpoint(&self, standing: Standing) -> bool {
        self.update(|state| {
            let is_new = |safe: &SafeSave| state.safe_saves.last() != Some(safe);
            let newer = standing.safe.clone().filter(is_new);
            let is_progress = newer.as_ref().is_some_and(|safe| safe.committed.is_some());
            state.safe_saves.extend(newer);
            state.checkpoint = Some(standing);
            is_progress
        })
    }

    pub fn end(&self, outcome: &Outcome) {
        let mut state = self.lock();
        state.close_phase();
        state.outcome = Some(outcome.clone());
    }
}

impl Snapshot {
    /// The number of the latest attempt.
    pub fn attempt(&self) -> Option<u32> {
        self.attempts.last().map(|attempt| attempt.number)
    }

    pub fn phase(&self) -> Option<Phase> {
        self.phases.last().map(|span| span.phase)
    }

    pub fn time_spent(&self) -> String {
        let parts = Phase::ALL.iter().filter_map(|&phase| {
            let spans = self.phases.iter().filter(|span| span.phase == phase);
            let total = spans.map(Span::duration).reduce(|a, b| a + b)?;
            Some(format!("{} {}", phase.name(), rounded(total)))
        });
        parts.collect::<Vec<_>>().join(", ")
    }

    fn close_phase(&mut self) -> SystemTime {
        let now = SystemTime::now();
        self.phases.last_mut().map(|last| last.end.get_or_insert(now));
        now
    }
}

impl Phase {
    pub const ALL: [Self; 8] = [
        Self::Waiting,
        Self::Data,
        Self::Setup,
        Self::Restore,
        Self::Training,
        Self::Stopping,
        Self::Upload,
        Self::Spare,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Data => "data",
            Self::Setup => "set-up",
            Self::Waiting => "waiting for peers",
            Self::Spare => SPARE_PHASE,
            Self::Restore => "restore",
            Self::Training => "training",
            Self::Stopping => "stopping",
            Self::Upload => "upload",
        }
    }
}

impl Span {
    pub fn duration(&self) -> Duration {
        self.end.unwrap_or_else(SystemTime::now).duration_since(self.start).unwrap_or_default()
    }
}

pub fn rounded(duration: Duration) -> String {
    match duration.as_secs() {
        0..60 => format!("{:.1}s", duration.as_secs_f64()),
        seconds => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    }
}
