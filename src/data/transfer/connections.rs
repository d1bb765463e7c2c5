//! Shares out the requests that a download may have under way.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::limits::Limits;
use super::tuner::Tuner;
use crate::data::fault::{Fallible, Fault};

/// Up to this size, objects wait for answers more than for bytes, so throughput says little.
const SMALL: u64 = 16 << 20;

#[derive(Clone)]
pub struct Connections {
    all: Arc<Semaphore>,
    small: Arc<Semaphore>,
    large: Arc<Tuned>,
}

struct Tuned {
    permits: Arc<Semaphore>,
    /// With the permits that exist. Those above the tuner's count go as their requests end.
    tuner: Mutex<(Tuner, usize)>,
}

/// The right to one request.
pub struct Connection {
    _of_all: OwnedSemaphorePermit,
    of_its_kind: Option<OwnedSemaphorePermit>,
    tuned: Option<Arc<Tuned>>,
    /// Until the first bytes have come.
    asked: Option<Instant>,
}

impl Connections {
    /// `bound` says how many of the allowed connections the store can use.
    pub fn new(limits: &Limits, bound: impl Fn(usize) -> usize) -> Self {
        let (semaphore, most) =
            (|count| Arc::new(Semaphore::new(count)), bound(limits.most_connections));
        let tuner = Tuner::new(most);
        let count = tuner.count();
        let large =
            Arc::new(Tuned { permits: semaphore(count), tuner: Mutex::new((tuner, count)) });
        Self { all: semaphore(most), small: semaphore(bound(limits.connections)), large }
    }

    /// For an object of this size, or a range of it.
    pub async fn take(&self, size: u64) -> Fallible<Connection> {
        let tuned = (size > SMALL).then(|| self.large.clone());
        let kind = tuned.as_ref().map_or(&self.small, |tuned| &tuned.permits);
        let of_its_kind = kind.clone().acquire_owned().await.map_err(|_| Fault::Cancelled)?;
        let _of_all = self.all.clone().acquire_owned().await.map_err(|_| Fault::Cancelled)?;
        Ok(Connection {
            _of_all,
            of_its_kind: Some(of_its_kind),
            tuned,
            asked: Some(Instant::now()),
        })
    }
}

impl Connection {
    pub fn received(&mut self, bytes: usize) {
        let Some(tuned) = self.tuned.as_ref().filter(|_| bytes > 0) else { return };
        let ((tuner, open), now) = (&mut *tuned.tuner.lock(), Instant::now());
        if let Some(asked) = self.asked.take() {
            tuner.answered(now - asked, now);
        }
        tuner.received(bytes as u64, *open, now);
        if tuner.count() > *open {
            tuned.permits.add_permits(tuner.count() - *open);
            *open = tuner.count();
        } else if tuner.count() < *open {
            *open -= tuned.permits.forget_permits(*open - tuner.count());
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let Some((tuned, permit)) = self.tuned.as_ref().zip(self.of_its_kind.take()) else {
            return;
        };
        let (tuner, open) = &mut *tuned.tuner.lock();
        if *open > tuner.count() {
            permit.forget();
            *open -= 1;
        }
    }
}
