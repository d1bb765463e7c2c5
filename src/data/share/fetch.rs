//! A shared download while it runs, and its requests to other nodes and to the store.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::StreamExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::link::Frames;
use super::memory::Memory;
use super::messages::{Ask, Frame, Piece, Traits};
use super::shelf::Shelf;
use super::suppliers::{Supplier, Suppliers};
use crate::data::fault::{Fallible, Fault};
use crate::data::store::{Body, Store};
use crate::data::transfer::{Limits, within};

const REST_AFTER_FAILURE: Duration = Duration::from_secs(1);

pub struct Fetch {
    pub shelf: Arc<Shelf>,
    pub memory: Arc<Memory>,
    pub suppliers: Mutex<Suppliers>,
    pub size: u64,
    pub from_peers: AtomicU64,
    idle_timeout: Duration,
    store_failed_at: Mutex<Option<Instant>>,
    store: Arc<dyn Store>,
    /// Reads for other nodes count towards the limit too.
    connections: Arc<Semaphore>,
    runtime: Handle,
    ended: CancellationToken,
}

/// One request, for consecutive pieces of a file.
pub struct Flight {
    /// Those that are still to come.
    pub pieces: Range<u32>,
    file: usize,
    origin: Origin,
}

enum Origin {
    Peer(Arc<Supplier>, Frames),
    /// With what has come of the next piece.
    Store(Body, Bytes, #[expect(dead_code, reason = "it is only held")] OwnedSemaphorePermit),
}

/// Why a flight has ended early.
pub enum Miss {
    /// That node cannot help.
    Peer(usize),
    Store(Fault),
}

impl From<Fault> for Miss {
    fn from(fault: Fault) -> Self {
        Self::Store(fault)
    }
}

impl Fetch {
    pub fn new(
        shelf: Arc<Shelf>,
        memory: Arc<Memory>,
        store: Arc<dyn Store>,
        limits: &Limits,
    ) -> Self {
        Self {
            size: shelf.files.bytes(),
            shelf,
            memory,
            suppliers: Mutex::default(),
            from_peers: AtomicU64::new(0),
            store_failed_at: Mutex::default(),
            idle_timeout: limits.idle_timeout,
            connections: Semaphore::new(store.connections(limits.most_connections)).into(),
            store,
            runtime: Handle::current(),
            ended: CancellationToken::new(),
        }
    }

    /// Runs `work` beside the download, and no longer.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(self.ended.clone().run_until_cancelled_owned(work));
    }

    pub fn silence(&self) -> Duration {
        self.store.silence(self.idle_timeout)
    }

    pub fn note_store_failure(&self) {
        *self.store_failed_at.lock() = Some(Instant::now());
    }

    /// Not while the store fails: each node would ask three others, and each of those three more.
    pub fn may_fetch_for_others(&self) -> bool {
        self.store_failed_at.lock().is_none_or(|at| at.elapsed() > REST_AFTER_FAILURE)
    }

    pub fn end(&self) {
        self.ended.cancel();
    }

    /// Without a supplier it asks the store.
    pub async fn fly(
        &self,
        from: Option<Arc<Supplier>>,
        pieces: Range<u32>,
    ) -> Result<Flight, Miss> {
        let (shelf, file) = (&self.shelf, self.shelf.file_of(pieces.start));
        let (object, first) = (shelf.files.object(file), shelf.pieces_of(file).start);
        let origin = if let Some(supplier) = from {
            let key = shelf.files.key(object).unwrap_or_default().0;
            let ask = Ask { key, pieces: pieces.start - first..pieces.end - first };
            let frames = supplier.link.ask(ask).await.inspect_err(|cause| supplier.fail(cause));
            let frames = frames.map_err(|_| Miss::Peer(supplier.node))?;
            Origin::Peer(supplier, frames)
        } else {
            let connection = self.connections.clone().acquire_owned().await;
            let read = self.store.read(object, shelf.bytes_of(pieces.clone()));
            let body = within(self.silence(), read).await??;
            if self.store.is_streamed(object) {
                shelf.stop_sharing(file);
                return Err(Fault::Retryable("the store has stopped sending ranges".into()).into());
            }
            let time = self.store.time(object).filter(|&time| Some(time) != object.time);
            let time = time.map(|time| (time.seconds, time.nanos));
            shelf.learn(file, Traits { is_encoded: self.store.is_encoded(object), time });
            Origin::Store(body, Bytes::new(), connection.map_err(|_| Fault::Cancelled)?)
        };
        Ok(Flight { pieces, file, origin })
    }
}

impl Flight {
    /// Shelves the next piece, and returns it. There must be one.
    pub async fn next(&mut self, fetch: &Fetch) -> Result<Bytes, Miss> {
        let (number, shelf) = (self.pieces.start, &fetch.shelf);
        let length = shelf.length_of(number);
        let piece = match &mut self.origin {
            Origin::Peer(supplier, frames) => {
                let piece = tokio::select! {
                    biased;
                    piece = from_peer(fetch, self.file, supplier, frames) => piece,
                    () = supplier.given_up() => None,
                };
                let piece = piece.ok_or(Miss::Peer(supplier.node))?;
                if piece.bytes.len() != length || !piece.is_sound() {
                    supplier.shun("has passed on damaged bytes");
                    return Err(Miss::Peer(supplier.node));
                }
                fetch.from_peers.fetch_add(length as u64, Relaxed);
                piece
            }
            Origin::Store(body, rest, _) => {
                let bytes = from_store(body, rest, length, fetch.silence()).await?;
                // Reading on to the body's end lets its connection be used again.
                while self.pieces.len() == 1
                    && rest.is_empty()
                    && let Some(more) = within(fetch.silence(), body.next()).await?
                {
                    *rest = more?;
                }
                if self.pieces.len() == 1 && !rest.is_empty() {
                    return Err(Fault::Changed.into());
                }
                Piece::new(bytes)
            }
        };
        let bytes = piece.bytes.clone();
        fetch.memory.put(shelf, number, piece);
        self.pieces.start += 1;
        Ok(bytes)
    }
}

async fn from_peer(
    fetch: &Fetch,
    file: usize,
    supplier: &Supplier,
    frames: &mut Frames,
) -> Option<Piece> {
    let began = Instant::now();
    loop {
        match frames.next().await?.inspect_err(|cause| supplier.fail(cause)).ok()? {
            Frame::Traits(traits) => fetch.shelf.learn(file, traits),
            Frame::Piece(piece) => return Some(piece),
            // One that has been moved back in the line may be waiting for this node.
            Frame::Waiting
                if began.elapsed() < fetch.silence()
                    && fetch.suppliers.lock().has(supplier.node) => {}
            Frame::Waiting | Frame::Lacks => return None,
        }
    }
}

async fn from_store(
    body: &mut Body,
    rest: &mut Bytes,
    length: usize,
    silence: Duration,
) -> Fallible<Bytes> {
    // A copy, as a slice would keep all of the store's buffer in memory.
    let mut piece = BytesMut::with_capacity(length);
    loop {
        piece.extend_from_slice(&rest.split_to(rest.len().min(length - piece.len())));
        if piece.len() == length {
            return Ok(piece.freeze());
        }
        *rest = within(silence, body.next()).await?.ok_or_else(Fault::closed_early)??;
    }
}
