//! Lets a few tasks work at a time, while hundreds wait.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::data::fault::{Fallible, Fault};

pub struct Turns {
    free: Semaphore,
    silence: Duration,
    last_progress: Mutex<Instant>,
}

impl Turns {
    pub fn new(at_once: usize, silence: Duration) -> Self {
        Self { free: Semaphore::new(at_once), silence, last_progress: Instant::now().into() }
    }

    /// Fails if nobody got anywhere during a long wait. In an outage the queue would otherwise
    /// sit out one deadline after another.
    pub async fn take(&self) -> Fallible<SemaphorePermit<'_>> {
        let began = Instant::now();
        let turn = self.free.acquire().await.map_err(|_| Fault::Cancelled)?;
        if began.max(*self.last_progress.lock()).elapsed() > self.silence {
            let silence = humantime::format_duration(self.silence);
            return Err(Fault::Retryable(format!("no answer for {silence}")));
        }
        Ok(turn)
    }

    pub fn note_progress(&self) {
        *self.last_progress.lock() = Instant::now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn those_who_waited_through_an_outage_fail_together() {
        let turns = Turns::new(1, Duration::from_millis(200));
        for succeeds in [true, false] {
            let turn = turns.take().await.unwrap();
            let working = async {
                tokio::time::sleep(2 * turns.silence).await;
                succeeds.then(|| turns.note_progress());
                drop(turn);
            };
            let wait = || async { turns.take().await.is_ok() };
            assert_eq!(tokio::join!(wait(), wait(), working), (succeeds, succeeds, ()));
        }
    }
}
