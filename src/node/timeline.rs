//! Where this node's time went.

use std::cell::RefCell;
use std::fmt::{self, Display};
use std::time::{Duration, SystemTime};

use crate::node::telemetry::Monitor;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Data,
    Setup,
    /// Ready, and waiting for the peers. Joining itself goes on alongside the other phases.
    Waiting,
    Training,
    Stopping,
    Upload,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Span {
    pub phase: Phase,
    pub start: SystemTime,
    /// `None` while it lasts.
    pub end: Option<SystemTime>,
}

pub struct Timeline(RefCell<Vec<Span>>, Option<Monitor>);

impl Phase {
    pub const ALL: [Self; 6] =
        [Self::Waiting, Self::Data, Self::Setup, Self::Training, Self::Stopping, Self::Upload];

    pub fn name(self) -> &'static str {
        match self {
            Self::Data => "data",
            Self::Setup => "set-up",
            Self::Waiting => "waiting for peers",
            Self::Training => "training",
            Self::Stopping => "stopping",
            Self::Upload => "upload",
        }
    }
}

impl Timeline {
    pub fn new(monitor: Option<Monitor>) -> Self {
        Self(RefCell::default(), monitor)
    }

    pub fn enter(&self, phase: Phase) {
        self.1.iter().for_each(|monitor| monitor.enter(phase.name()));
        let start = self.close();
        self.0.borrow_mut().push(Span { phase, start, end: None });
    }

    pub fn close(&self) -> SystemTime {
        let now = SystemTime::now();
        if let Some(last) = self.0.borrow_mut().last_mut() {
            last.end.get_or_insert(now);
        }
        now
    }

    pub fn spans(&self) -> Vec<Span> {
        self.0.borrow().clone()
    }
}

impl Span {
    pub fn duration(&self) -> Duration {
        self.end.unwrap_or_else(SystemTime::now).duration_since(self.start).unwrap_or_default()
    }
}

impl Display for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spans = self.spans();
        let parts = Phase::ALL.iter().filter_map(|&phase| {
            let total = spans
                .iter()
                .filter(|span| span.phase == phase)
                .map(Span::duration)
                .reduce(|a, b| a + b)?;
            Some(format!("{} {}", phase.name(), rounded(total)))
        });
        f.write_str(&parts.collect::<Vec<_>>().join(", "))
    }
}

pub fn rounded(duration: Duration) -> String {
    match duration.as_secs() {
        0..60 => format!("{:.1}s", duration.as_secs_f64()),
        seconds => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    }
}
