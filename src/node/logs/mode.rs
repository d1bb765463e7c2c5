//! How the job is doing, which decides how long output waits for a reader or a volume.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Running,
    Failed,
    /// The platform's clock is running, and a blocked log must not cost the checkpoint.
    Stopped,
}

impl Mode {
    /// How long a reader may take nothing before output is given up.
    pub(super) fn timeout(self) -> Duration {
        Duration::from_millis(match self {
            Self::Running => 30_000,
            Self::Failed => 5_000,
            Self::Stopped => 500,
        })
    }
}

/// How often a waiting pump looks whether it should still wait.
pub(super) const RECHECK: Duration = Duration::from_millis(100);

static MODE: Mutex<Mode> = Mutex::new(Mode::Running);

pub fn mode() -> Mode {
    *MODE.lock()
}

/// A stop is never taken back.
pub fn set_mode(mode: Mode) {
    let mut current = MODE.lock();
    if *current != Mode::Stopped {
        *current = mode;
    }
}

/// Waits while `condition` holds, but no longer than `limit`.
pub async fn wait_up_to(limit: Duration, condition: impl Fn() -> bool) {
    let started = Instant::now();
    while condition() && started.elapsed() < limit {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}
