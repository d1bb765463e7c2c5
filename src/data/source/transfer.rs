//! Reads one range of one object to its end, across dropped and silent connections.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use flate2::Crc;
use futures::StreamExt;

use super::listing::Item;
use crate::data::fault::{Fallible, Fault};
use crate::data::store::Body;
use crate::data::transfer::progress::Progress;
use crate::data::transfer::retry::{Backoff, within};

pub struct Transfer {
    item: Item,
    progress: Arc<Progress>,
    /// What is still to come. The end is `u64::MAX` for an object of unknown size.
    wanted: Range<u64>,
    body: Option<Body>,
    /// What `open` has read.
    first: Option<Bytes>,
    patience: Backoff,
    /// Whether the store sends all of the object, whatever is asked for.
    streamed: bool,
    /// A store without ranges starts again from the first byte. These notice if that differs.
    delivered: Crc,
    replayed: Crc,
    to_replay: u64,
}

impl Transfer {
    pub fn new(item: Item, wanted: Range<u64>, progress: Arc<Progress>) -> Self {
        let patience = Backoff::new(&item.source.limits);
        let (delivered, replayed) = (Crc::new(), Crc::new());
        let (body, first, streamed, to_replay) = (None, None, false, 0);
        Self {
            item,
            progress,
            wanted,
            body,
            first,
            patience,
            streamed,
            delivered,
            replayed,
            to_replay,
        }
    }

    /// Waits for the first bytes, by which time the store knows how they are encoded.
    pub async fn open(&mut self) -> Fallible<()> {
        self.first = self.next().await?;
        Ok(())
    }

    pub async fn next(&mut self) -> Fallible<Option<Bytes>> {
        if self.first.is_some() {
            return Ok(self.first.take());
        }
        loop {
            match self.attempt().await {
                Ok(bytes) => {
                    self.patience.renew();
                    return Ok(bytes);
                }
                Err(fault) => {
                    self.body = None;
                    self.patience.pause(fault, &self.item.name(), &self.progress).await?;
                }
            }
        }
    }

    async fn attempt(&mut self) -> Fallible<Option<Bytes>> {
        let (store, object) = (&self.item.source.store, self.item.object());
        let silence = store.silence(self.item.source.limits.idle_timeout);
        loop {
            let body = match &mut self.body {
                Some(body) => body,
                None if self.wanted.is_empty() => return Ok(None),
                None => {
                    self.replayed.reset();
                    let body = within(silence, store.read(object, self.wanted.clone())).await??;
                    if store.is_streamed(object) {
                        (self.streamed, self.wanted.end) = (true, u64::MAX);
                    }
                    let resumes = object.ranged && !self.streamed;
                    self.to_replay = if resumes { 0 } else { self.wanted.start };
                    self.body.insert(body)
                }
            };
            // Reading on to the body's end lets its connection be used again.
            let Some(mut bytes) = within(silence, body.next()).await?.transpose()? else {
                let whole = self.wanted.is_empty() || object.size.is_none() || self.streamed;
                return match whole && self.to_replay == 0 {
                    true => Ok(None),
                    false => Err(Fault::closed_early()),
                };
            };
            if self.to_replay > 0 {
                let seen = bytes.split_to(self.to_replay.min(bytes.len() as u64) as usize);
                self.replayed.update(&seen);
                self.to_replay -= seen.len() as u64;
                if self.to_replay == 0 && self.replayed.sum() != self.delivered.sum() {
                    return Err(Fault::Changed);
                }
            }
            if bytes.len() as u64 > self.wanted.end - self.wanted.start {
                return Err(Fault::Changed);
            }
            if !bytes.is_empty() {
                if !object.ranged || self.streamed {
                    self.delivered.update(&bytes);
                }
                self.wanted.start += bytes.len() as u64;
                return Ok(Some(bytes));
            }
        }
    }
}
