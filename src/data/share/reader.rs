//! Gets consecutive pieces of a file: from the shelf, from a read that is under way already, from
//! another node, or from the store.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::fetch::{Fetch, Flight, Miss};
use super::shelf::State;
use super::suppliers::Supplier;
use crate::data::fault::Fallible;

pub struct Reader {
    fetch: Arc<Fetch>,
    wanted: Range<u32>,
    /// The nodes that have failed this read.
    lacking: Vec<usize>,
    /// The pieces that others wait for this reader to get.
    claimed: Range<u32>,
    supplier: Option<Arc<Supplier>>,
    flight: Option<Flight>,
}

impl Reader {
    pub fn new(fetch: Arc<Fetch>, wanted: Range<u32>) -> Self {
        Self { fetch, wanted, lacking: Vec::new(), claimed: 0..0, supplier: None, flight: None }
    }

    /// For this node's own download.
    pub async fn take(&mut self) -> Fallible<Option<Bytes>> {
        while let Some(piece) = self.wanted.clone().next() {
            if let Some(bytes) = self.arrival().await?.or_else(|| self.load(piece)) {
                self.fetch.shelf.mark_taken(piece);
                self.wanted.start += 1;
                return Ok(Some(bytes));
            }
        }
        Ok(None)
    }

    /// For another node. What this one has used and dropped, the other fetches for itself: it would
    /// pass through every node between it and the store.
    pub async fn bring_all(mut self) -> Fallible<()> {
        while !self.wanted.is_empty() && !self.fetch.shelf.is_gone(self.wanted.start) {
            self.arrival().await?;
            self.wanted.start += 1;
        }
        Ok(())
    }

    fn load(&self, piece: u32) -> Option<Bytes> {
        self.fetch.shelf.load(piece).map(|piece| piece.bytes)
    }

    /// Returns when the next piece is on the shelf, with its bytes if this reader has brought it.
    async fn arrival(&mut self) -> Fallible<Option<Bytes>> {
        let (fetch, piece) = (self.fetch.clone(), self.wanted.start);
        loop {
            if self.claimed.is_empty() {
                match fetch.shelf.state(piece) {
                    State::Missing => self.claimed = fetch.shelf.claim(self.wanted.clone()),
                    State::Coming => fetch.shelf.changed(piece, State::Coming).await,
                    _ => return Ok(None),
                }
                continue;
            }
            let brought = self.bring(&fetch).await;
            self.claimed.start += u32::from(brought.is_ok());
            let is_misled =
                || fetch.suppliers.lock().has_better_than(self.supplier.as_ref(), &self.lacking);
            if brought.is_err() || self.claimed.is_empty() || is_misled() {
                self.let_go();
            }
            match brought {
                Ok(bytes) => return Ok(Some(bytes)),
                Err(Miss::Peer(node)) => self.lacking.push(node),
                Err(Miss::Store(fault)) => {
                    fetch.note_store_failure();
                    return Err(fault);
                }
            }
        }
    }

    async fn bring(&mut self, fetch: &Fetch) -> Result<Bytes, Miss> {
        let flight = match &mut self.flight {
            Some(flight) => flight,
            None => {
                self.supplier = choose(fetch, &self.lacking).await;
                self.supplier.iter().for_each(|supplier| supplier.begin_request());
                self.flight.insert(fetch.fly(self.supplier.clone(), self.claimed.clone()).await?)
            }
        };
        let bytes = flight.next(fetch).await?;
        self.supplier.iter().for_each(|supplier| supplier.count(bytes.len()));
        Ok(bytes)
    }

    fn let_go(&mut self) {
        self.fetch.shelf.release(std::mem::take(&mut self.claimed));
        self.supplier.take().iter().for_each(|supplier| supplier.end_request());
        self.flight = None;
    }
}

/// `None` stands for the store.
async fn choose(fetch: &Fetch, lacking: &[usize]) -> Option<Arc<Supplier>> {
    loop {
        let suppliers = fetch.suppliers.lock().clone();
        match (suppliers.first(lacking), suppliers.awaits_news()) {
            (Some(first), _) if first.is_good() => return Some(first.clone()),
            (Some(untried), _) => untried.tried().await,
            (None, Some(until)) => tokio::time::sleep_until(until).await,
            (None, None) => return None,
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.let_go();
    }
}
