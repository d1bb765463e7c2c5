//! Tells a node that is gone from one that is only busy.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::timeout;

use super::link::BEAT;

/// For one connection, however well the others do.
const LONGEST_WAIT: Duration = Duration::from_secs(20);

/// Counts what has been heard of one node, on any connection.
#[derive(Clone, Default)]
pub struct Hearing(Arc<AtomicU64>);

impl Hearing {
    /// Time is counted in beats, so a node that was itself not running blames no other.
    pub async fn unless_silent_for<T>(
        &self,
        silence: Duration,
        work: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        let (mut work, mut heard) = (std::pin::pin!(work), self.0.load(Relaxed));
        let (mut quiet, mut waited) = (Duration::ZERO, Duration::ZERO);
        while quiet < silence && waited < LONGEST_WAIT {
            if let Ok(result) = timeout(BEAT, &mut work).await {
                return result.inspect(|_| _ = self.0.fetch_add(1, Relaxed));
            }
            let before = std::mem::replace(&mut heard, self.0.load(Relaxed));
            quiet = if heard == before { quiet + BEAT } else { Duration::ZERO };
            waited += BEAT;
        }
        Err(io::Error::new(io::ErrorKind::TimedOut, "it does not answer"))
    }
}
