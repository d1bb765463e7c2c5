//! Reads one range of one object to its end, across dropped and silent connections.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use flate2::Crc;
use futures::StreamExt;

use super::digest::Check;
use super::object::Object;
use super::reading::{Body, Store};
use crate::data::fault::{Fallible, Fault};
use crate::data::transfer::{Backoff, Limits, Progress, within};

/// An object, with all that it takes to read it.
pub trait Readable: Send + Sync {
    fn store(&self) -> &dyn Store;
    fn object(&self) -> &Object;
    /// Fit for a log.
    fn name(&self) -> String;
    fn limits(&self) -> &Limits;
    fn progress(&self) -> &Progress;
    /// The CRC-64/NVME that its bytes must have, if that is known.
    fn checksum(&self) -> Option<u64>;
    /// One for each digest that its bytes must have.
    fn checks(&self) -> Vec<Check> {
        Vec::new()
    }
}

pub struct Transfer {
    pub item: Arc<dyn Readable>,
    /// What is still to come. The end is `u64::MAX` for an object of unknown size.
    pub wanted: Range<u64>,
    body: Option<Body>,
    backoff: Backoff,
    /// Whether the store sends all of the object, whatever is asked for.
    streamed: bool,
    replay: Replay,
}

/// A store without ranges starts again from the first byte. This notices if the bytes differ then.
#[derive(Default)]
struct Replay {
    delivered: Crc,
    repeated: Crc,
    left: u64,
}

impl Transfer {
    pub fn new(item: Arc<dyn Readable>, wanted: Range<u64>) -> Self {
        let (backoff, replay) = (Backoff::new(item.limits()), Replay::default());
        Self { item, wanted, body: None, backoff, streamed: false, replay }
    }

    /// All bytes of a small object.
    pub async fn all(item: Arc<dyn Readable>) -> Fallible<Vec<u8>> {
        let end = item.object().size.unwrap_or(u64::MAX);
        let (mut transfer, mut all) = (Self::new(item, 0..end), Vec::new());
        while let Some(bytes) = transfer.next().await? {
            all.extend_from_slice(&bytes);
        }
        Ok(all)
    }

    pub async fn next(&mut self) -> Fallible<Option<Bytes>> {
        loop {
            let fault = match self.attempt().await.inspect(|_| self.backoff.renew()) {
                Ok(bytes) => return Ok(bytes),
                Err(fault) => fault,
            };
            self.body = None;
            self.backoff.pause(fault, &self.item.name(), self.item.progress()).await?;
        }
    }

    async fn attempt(&mut self) -> Fallible<Option<Bytes>> {
        let (store, object) = (self.item.store(), self.item.object());
        let silence = store.silence(self.item.limits().idle_timeout);
        loop {
            let body = match &mut self.body {
                Some(body) => body,
                None if self.wanted.is_empty() => return Ok(None),
                None => {
                    self.replay.repeated.reset();
                    let body = within(silence, store.read(object, self.wanted.clone())).await??;
                    if store.is_streamed(object) {
                        (self.streamed, self.wanted.end) = (true, u64::MAX);
                    }
                    let resumes = object.ranged && !self.streamed;
                    self.replay.left = if resumes { 0 } else { self.wanted.start };
                    self.body.insert(body)
                }
            };
            // Reading on to the body's end lets its connection be used again.
            let Some(mut bytes) = within(silence, body.next()).await?.transpose()? else {
                let whole = self.wanted.is_empty() || object.size.is_none() || self.streamed;
                return match whole && self.replay.left == 0 {
                    true => Ok(None),
                    false => Err(Fault::closed_early()),
                };
            };
            if self.replay.left > 0 {
                let seen = bytes.split_to(self.replay.left.min(bytes.len() as u64) as usize);
                self.replay.repeated.update(&seen);
                self.replay.left -= seen.len() as u64;
                if self.replay.left == 0
                    && self.replay.repeated.sum() != self.replay.delivered.sum()
                {
                    return Err(Fault::Changed);
                }
            }
            if bytes.len() as u64 > self.wanted.end - self.wanted.start {
                return Err(Fault::Changed);
            }
            if !bytes.is_empty() {
                if !object.ranged || self.streamed {
                    self.replay.delivered.update(&bytes);
                }
                self.wanted.start += bytes.len() as u64;
                return Ok(Some(bytes));
            }
        }
    }
}
