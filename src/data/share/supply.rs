//! Answers another node's request. What this node is going to fetch anyway, it fetches now.

use std::ops::Range;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::Fuse;
use tokio::sync::oneshot;

use super::link::BEAT;
use super::messages::{Ask, Frame, Traits};
use super::reader::Reader;
use super::shelf::{Shelf, State};
use super::stock::{Entry, Stock};
use crate::data::id::Id;

pub struct Supply {
    shelf: Arc<Shelf>,
    file: usize,
    pieces: Range<u32>,
    /// Ends when the pieces have been brought, or cannot be.
    bringing: Fuse<oneshot::Receiver<()>>,
    is_bringing: bool,
    has_begun: bool,
}

impl Supply {
    /// `None` if it has none of it.
    pub fn new(stock: &Stock, ask: &Ask) -> Option<Self> {
        let pieces = |(entry, file): (Entry, usize)| {
            let all = entry.shelf.pieces_of(file);
            let is_valid = !ask.pieces.is_empty() && ask.pieces.end as usize <= all.len();
            let pieces = || all.start + ask.pieces.start..all.start + ask.pieces.end;
            (is_valid && entry.shelf.is_shared(file)).then(|| (entry, file, pieces()))
        };
        let found = stock.find(Id(ask.key)).into_iter().filter_map(pieces);
        let (Entry { shelf, fetch, .. }, file, pieces) =
            found.min_by_key(|(entry, _, pieces)| {
                (!entry.shelf.state(pieces.start).is_held(), entry.fetch.is_none())
            })?;
        let (done, bringing) = oneshot::channel();
        let is_held = pieces.clone().all(|piece| shelf.state(piece).is_held());
        let fetch = fetch.filter(|fetch| !is_held && fetch.may_fetch_for_others());
        // It has a task of its own, so that a node that stops reading holds nothing up.
        if let Some(fetch) = &fetch {
            let reader = Reader::new(fetch.clone(), pieces.clone());
            // This node's own read will come upon the same failure, and deal with it.
            fetch.spawn(reader.bring_all().map(|_| drop(done)));
        }
        let (bringing, is_bringing) = (bringing.fuse(), fetch.is_some());
        Some(Self { shelf, file, pieces, bringing, is_bringing, has_begun: false })
    }

    /// It may block.
    pub async fn next(&mut self) -> Option<Frame> {
        loop {
            let (shelf, piece) = (&self.shelf, self.pieces.clone().next()?);
            let state = shelf.state(piece);
            if state.is_held() {
                let traits = shelf.traits(self.file);
                if !std::mem::replace(&mut self.has_begun, true) && traits != Traits::default() {
                    return Some(Frame::Traits(traits));
                }
                let Some(loaded) = shelf.load(piece) else { continue };
                self.pieces.start += 1;
                return Some(Frame::Piece(loaded));
            }
            if state == State::Missing && (!self.is_bringing || shelf.is_gone(piece)) {
                self.pieces = 0..0;
                return Some(Frame::Lacks);
            }
            tokio::select! {
                () = shelf.changed(piece, state) => {}
                _ = &mut self.bringing => self.is_bringing = false,
                () = tokio::time::sleep(BEAT) => return Some(Frame::Waiting),
            }
        }
    }
}
