//! How long output waits for a reader or a volume, which depends on how the job is doing.

use std::time::Duration;

use parking_lot::Mutex;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    Running,
    Failed,
    /// The platform's clock is running, and a blocked log must not cost the checkpoint.
    Stopped,
}

impl Patience {
    /// How long a reader may take nothing before output is given up.
    pub(super) fn limit(self) -> Duration {
        Duration::from_millis(match self {
            Self::Running => 30_000,
            Self::Failed => 5_000,
            Self::Stopped => 500,
        })
    }
}

/// How often a waiting pump looks whether it should still wait.
pub(super) const RECHECK: Duration = Duration::from_millis(100);

static PATIENCE: Mutex<Patience> = Mutex::new(Patience::Running);

pub fn patience() -> Patience {
    *PATIENCE.lock()
}

/// A stop is never taken back.
pub fn set_patience(patience: Patience) {
    let mut current = PATIENCE.lock();
    if *current != Patience::Stopped {
        *current = patience;
    }
}
