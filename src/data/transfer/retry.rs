//! Trying again after a failure that may not last.

use std::time::{Duration, Instant};

use super::limits::{Limits, RETRY_TIMEOUT};
use super::progress::Progress;
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// In retry timeouts. With the default, that outlasts two of the hub's windows of five minutes.
const MOST_OBEYED: u32 = 4;

/// Pauses longer and longer between tries, until the time for retries is up. Progress renews it.
pub struct Backoff {
    allowance: Duration,
    is_quiet: bool,
    /// When the present run of failures began, and the next pause.
    failing: Option<(Instant, Duration)>,
    /// How long servers have asked to wait since the last progress.
    obeyed: Duration,
}

impl Backoff {
    pub fn new(limits: &Limits) -> Self {
        let (allowance, is_quiet) = (limits.retry_timeout, limits.retries_quietly);
        Self { allowance, is_quiet, failing: None, obeyed: Duration::ZERO }
    }

    pub fn renew(&mut self) {
        (self.failing, self.obeyed) = (None, Duration::ZERO);
    }

    /// Waits before the next try, or gives up.
    pub async fn pause(&mut self, fault: Fault, name: &str, progress: &Progress) -> Fallible<()> {
        let cause = match fault {
            Fault::Retryable(cause) => cause,
            Fault::Limited(cause, pause) => return self.obey(&cause, pause, name, progress).await,
            fault => return Err(fault),
        };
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

    /// Such a wait leaves the time for retries as it is, so it has a bound of its own.
    async fn obey(
        &mut self,
        cause: &str,
        pause: Duration,
        name: &str,
        progress: &Progress,
    ) -> Fallible<()> {
        self.obeyed += pause;
        let most = self.allowance.saturating_mul(MOST_OBEYED);
        if self.obeyed > most {
            let most = humantime::format_duration(most);
            return Err(Error::infrastructure(format!("no progress within {most}: {cause}"))
                .hint(format!("sign in for a higher limit, or raise {RETRY_TIMEOUT} to wait"))
                .into());
        }
        if !self.is_quiet {
            progress.warn_of_retry(name, cause);
        }
        let began = Instant::now();
        tokio::time::sleep(pause).await;
        if let Some((since, _)) = &mut self.failing {
            *since += began.elapsed();
        }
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
