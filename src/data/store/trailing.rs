//! Hashes a file while its ranges arrive side by side. A digest needs the bytes in order, so this
//! follows the end of the written prefix, which is still in the page cache.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use tokio::sync::{mpsc, watch};
use tokio::task::spawn_blocking;

use super::digest::{Check, Mismatch};
use super::transfer::Readable;
use crate::data::fault::{Fallible, OnDisk};
use crate::data::transfer::buffers::read_range;

/// A stop waits for no more than this to be hashed.
const STEP: u64 = 16 << 20;

/// The ranges of a file, in order and without gaps. Dropping it says that there are no more.
pub struct Trail(mpsc::UnboundedSender<watch::Receiver<u64>>);

impl Trail {
    /// Adds a range that is written up to `offset`. Its writer sends each new offset, and drops
    /// the sender at the end.
    pub fn add(&self, offset: u64) -> watch::Sender<u64> {
        let (sender, receiver) = watch::channel(offset);
        // Nobody follows a file that has no digest.
        let _ = self.0.send(receiver);
        sender
    }
}

/// The future ends once all ranges have been hashed.
pub fn hash(
    item: &dyn Readable,
    file: &Arc<File>,
) -> (Trail, impl Future<Output = Fallible<Option<Mismatch>>>) {
    let (sender, mut ranges) = mpsc::unbounded_channel::<watch::Receiver<u64>>();
    let follow = async move {
        let (mut checks, mut hashed) = (item.checks(), 0);
        if checks.is_empty() {
            return Ok(None);
        }
        while let Some(mut written) = ranges.recv().await {
            // It fails only once the range has ended and all of it is hashed.
            while let Ok(end) = written.wait_for(|&end| end > hashed).await.map(|end| *end) {
                let (file, end) = (file.clone(), end.min(hashed + STEP));
                let step = spawn_blocking(move || add(checks, &file, hashed..end));
                (checks, hashed) = (step.await?.reading(&item.object().name)?, end);
            }
        }
        Ok(checks.into_iter().try_for_each(Check::finish).err())
    };
    (Trail(sender), follow)
}

fn add(mut checks: Vec<Check>, file: &File, range: Range<u64>) -> io::Result<Vec<Check>> {
    read_range(file, range, |piece| checks.iter_mut().for_each(|check| check.update(piece)))?;
    Ok(checks)
}
