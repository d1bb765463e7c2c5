//! Says how far a transfer has come: a bar on a terminal, a periodic line elsewhere.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

const LINE_INTERVAL: Duration = Duration::from_secs(5);
const BAR_INTERVAL: Duration = Duration::from_millis(200);

/// Which of a client's operations is being reported.
#[derive(Clone, Default)]
pub struct Shown(Arc<Mutex<Weak<Progress>>>);

impl Shown {
    pub fn done_and_total(&self) -> Option<(u64, u64)> {
        self.0.lock().upgrade().map(|progress| (progress.done(), progress.total.load(Relaxed)))
    }
}

#[derive(Default)]
pub struct Progress {
    done: AtomicU64,
    total: AtomicU64,
    last_warning: Mutex<Option<Instant>>,
    shown: Shown,
}

/// Reports until it is dropped.
pub struct Report {
    progress: Arc<Progress>,
    started: Instant,
    bar: ProgressBar,
    _ticker: AbortOnDropHandle<()>,
}

impl Progress {
    pub fn new(shown: Shown) -> Self {
        Self { shown, ..Self::default() }
    }

    pub fn add(&self, bytes: u64) {
        self.done.fetch_add(bytes, Relaxed);
    }

    /// Takes back bytes that will be transferred again.
    pub fn undo(&self, bytes: u64) {
        let _ = self.done.fetch_update(Relaxed, Relaxed, |done| Some(done.saturating_sub(bytes)));
    }

    /// Leaves bytes out of the total that need no transfer after all.
    pub fn skip(&self, bytes: u64) {
        let _ = self.total.fetch_update(Relaxed, Relaxed, |all| Some(all.saturating_sub(bytes)));
    }

    fn done(&self) -> u64 {
        self.done.load(Relaxed)
    }

    /// Many connections tend to fail together; one line at a time is enough.
    pub fn warn_of_retry(&self, name: &str, cause: &str) {
        let mut last = self.last_warning.lock();
        if last.is_none_or(|last| last.elapsed() >= LINE_INTERVAL) {
            *last = Some(Instant::now());
            warn!("{name}: {cause}; retrying");
        }
    }

    pub fn report(self: &Arc<Self>, doing: String, total: u64) -> Report {
        self.done.store(0, Relaxed);
        self.total.store(total, Relaxed);
        *self.shown.0.lock() = Arc::downgrade(self);
        let style = ProgressStyle::with_template("{prefix} [{wide_bar}] {msg}").ok();
        let bar = match style.filter(|_| std::io::stderr().is_terminal()) {
            Some(style) => ProgressBar::new(total).with_style(style.progress_chars("=> ")),
            None => ProgressBar::hidden(),
        };
        bar.set_prefix(doing.clone());
        let (progress, started, ticking_bar) = (self.clone(), Instant::now(), bar.clone());
        let ticker = tokio::spawn(async move {
            loop {
                let interval = if ticking_bar.is_hidden() { LINE_INTERVAL } else { BAR_INTERVAL };
                tokio::time::sleep(interval).await;
                let total = progress.total.load(Relaxed);
                let state = describe(progress.done(), total, started.elapsed());
                if ticking_bar.is_hidden() {
                    info!("{doing}: {state}");
                }
                ticking_bar.set_length(total);
                ticking_bar.set_position(progress.done());
                ticking_bar.set_message(state);
            }
        });
        Report { progress: self.clone(), started, bar, _ticker: AbortOnDropHandle::new(ticker) }
    }
}

impl Report {
    pub fn finish(self) -> String {
        let (done, time) = (self.progress.done(), self.started.elapsed());
        format!("{} in {:.2}s ({}/s)", ByteSize(done), time.as_secs_f64(), rate(done, time))
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        *self.progress.shown.0.lock() = Weak::new();
        self.bar.finish_and_clear();
    }
}

fn rate(done: u64, time: Duration) -> ByteSize {
    ByteSize((done as f64 / time.as_secs_f64().max(1e-6)) as u64)
}

fn describe(done: u64, total: u64, time: Duration) -> String {
    let rate = rate(done, time);
    if total == 0 || total < done {
        return format!("{}, {rate}/s", ByteSize(done));
    }
    let left = match rate.as_u64() {
        0 => "unknown time".to_owned(),
        rate => humantime::format_duration(Duration::from_secs((total - done).div_ceil(rate)))
            .to_string(),
    };
    format!("{} of {}, {rate}/s, {left} left", ByteSize(done), ByteSize(total))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_has_the_rate_and_the_time_left() {
        let line = |done, total| describe(done, total, Duration::from_secs(10));
        assert_eq!(line(100 << 20, 1 << 30), "100.0 MiB of 1.0 GiB, 10.0 MiB/s, 1m 33s left");
        assert_eq!(line(0, 1 << 30), "0 B of 1.0 GiB, 0 B/s, unknown time left");
        assert_eq!(line(100 << 20, 0), "100.0 MiB, 10.0 MiB/s");
    }
}
