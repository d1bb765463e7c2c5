//! Trying again after a failure that may not last.

use std::time::{Duration, Instant};

use super::limits::{Limits, RETRY_TIMEOUT};
use super::progress::Progress;
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Pauses longer and longer between tries, until the time for retries is up. Progress renews it.
pub struct Backoff {
    allowance: Duration,
    is_quiet: bool,
    /// When the present run of failures began, and the next pause.
    failing: Option<(Instant, Duration)>,
}

impl Backoff {
    pub fn new(limits: &Limits) -> Self {
        Self { allowance: limits.retry_timeout, is_quiet: limits.retries_quietly, failing: None }
    }

    pub fn renew(&mut self) {
        self.failing = None;
    }

    /// Waits before the next try, or gives up.
    pub async fn pause(&mut self, fault: Fault, name: &str, progress: &Progress) -> Fallible<()> {
        let Fault::Retryable(cause) = fault else { return Err(fault) };
        let (since, pause) = self.failing.unwrap_or((Instant::now(), FIRST_PAUSE));
        let Some(left) = self.allowance.checked_sub(since.elapsed()).filter(|left| !left.is_zero())
        else {
            let allowance = humantime::format_duration(self.allowance);
            return Err(Error::infrastructure(format!("no progress for {allowance}: {cause}"))
                .hint(format!("check the address and the network, or raise {RETRY_TIMEOUT}"))
                .into());
        };
        if !self.is_quiet {
            progress.warn_of_retry(name, &cause);
        }
        self.failing = Some((since, (pause * 2).min(LONGEST_PAUSE)));
        // Jitter keeps the nodes of a job from returning to a busy server in step.
        let jitter = rand::random_range(0.5..1.5);
        tokio::time::sleep(pause.mul_f64(jitter).min(left)).await;
        Ok(())
    }
}

pub async fn retry<T, F: Future<Output = Fallible<T>>>(
    name: &str,
    limits: &Limits,
    progress: &Progress,
    mut attempt: impl FnMut() -> F,
) -> Fallible<T> {
    let mut backoff = Backoff::new(limits);
    loop {
        match attempt().await {
            Ok(value) => return Ok(value),
            Err(fault) => backoff.pause(fault, name, progress).await?,
        }
    }
}

pub async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Fallible<T> {
    tokio::time::timeout(limit, work).await.map_err(|_| {
        Fault::Retryable(format!("no answer for {}", humantime::format_duration(limit)))
    })
}
