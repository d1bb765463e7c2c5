//! An item's bytes in order, for a thread that may block. Remote ones are read ahead in ranges.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, Read};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::checks::Checks;
use super::listing::Item;
use crate::data::fault::{Fallible, Fault, OnDisk};
use crate::data::format::encoding::Decoder;
use crate::data::format::sniff::{Format, Sniffer};
use crate::data::store::transfer::Transfer;
use crate::data::transfer::Session;
use crate::data::transfer::buffers::read_fully;

/// The first range is small, so that work starts early and little is lost if the plan changes.
const FIRST_RANGE: u64 = 1 << 20;
const LARGEST_RANGE: u64 = 8 << 20;

pub struct Input<'a> {
    session: &'a Session,
    item: &'a Item,
    reader: Reader,
    /// Read already, but not yet handed on.
    pending: VecDeque<Bytes>,
    checks: Checks,
    length: u64,
    decoder: Option<Decoder>,
}

enum Reader {
    /// The open file, and the parts that follow it.
    Local(File, VecDeque<Item>),
    Remote(ReadAhead),
}

impl<'a> Input<'a> {
    /// Holds at most `budget` bytes that have been read ahead.
    pub fn open(session: &'a Session, item: &'a Item, local: Option<File>, budget: u64) -> Self {
        let reader = match local {
            Some(file) => Reader::Local(file, item.parts().skip(1).collect()),
            None => Reader::Remote(ReadAhead::new(item, budget)),
        };
        let (pending, checks) = (VecDeque::new(), Checks::of(item));
        Self { session, item, reader, pending, checks, length: 0, decoder: None }
    }

    /// Looks at the first bytes without using them up.
    pub fn sniff(&mut self) -> Fallible<Format> {
        let mut sniffer = Sniffer::default();
        loop {
            let Some(bytes) = self.pull()? else { return Ok(sniffer.finish()) };
            let format = sniffer.feed(&bytes);
            self.pending.push_back(bytes);
            if let Some(format) = format {
                return Ok(format);
            }
        }
    }

    pub fn next_chunk(&mut self) -> Fallible<Option<Bytes>> {
        match self.pending.pop_front() {
            Some(bytes) => Ok(Some(bytes)),
            None => self.pull(),
        }
    }

    /// Gives the object up, to be read in another way.
    pub fn abandon(self) {
        self.session.progress.undo(self.length);
    }

    /// Reads what is left, and checks the digests.
    pub fn finish(mut self) -> Fallible<()> {
        while self.pull()?.is_some() {}
        self.checks.finish()
    }

    fn pull(&mut self) -> Fallible<Option<Bytes>> {
        let decoded = loop {
            if let Some(decoder) = &mut self.decoder
                && let Some(bytes) = decoder.next()?
            {
                self.session.check()?;
                break Some(bytes);
            }
            let (source, first) = (&self.item.source, self.length == 0);
            let sent = self.pull_as_sent()?;
            if first && source.store.is_encoded(self.item.object()) {
                self.decoder = Some(Decoder::default());
                self.checks.expect_decoded();
            }
            sent.iter().try_for_each(|bytes| self.checks.add_sent(bytes))?;
            match (&mut self.decoder, sent) {
                (None, sent) => return Ok(sent),
                (Some(decoder), Some(bytes)) => decoder.feed(bytes),
                (decoder, None) => break decoder.take().map_or(Ok(None), Decoder::finish)?,
            }
        };
        decoded.iter().for_each(|bytes| self.checks.add_decoded(bytes));
        Ok(decoded)
    }

    fn pull_as_sent(&mut self) -> Fallible<Option<Bytes>> {
        self.session.check()?;
        let bytes = match &mut self.reader {
            Reader::Local(file, later) => loop {
                let bytes = self.session.buffers.fill(|buffer| read_fully(file, buffer));
                let bytes = bytes.reading(&self.item.object().name)?;
                if !bytes.is_empty() {
                    break Some(bytes);
                }
                let Some(part) = later.pop_front() else { break None };
                *file = part.source.store.open_local(part.object())?.ok_or(Fault::Changed)?;
            },
            Reader::Remote(ranges) => ranges.next(self.session)?,
        };
        if let Some(bytes) = &bytes {
            self.length += bytes.len() as u64;
            self.session.progress.add(bytes.len() as u64);
        }
        Ok(bytes)
    }
}

impl BufRead for Input<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.pending.is_empty() {
            let bytes = self.pull().map_err(io::Error::other)?;
            self.pending.extend(bytes);
        }
        Ok(self.pending.front().map_or(&[], |bytes| bytes))
    }

    fn consume(&mut self, amount: usize) {
        if let Some(bytes) = self.pending.front_mut() {
            bytes.advance(amount);
            if bytes.is_empty() {
                self.pending.pop_front();
            }
        }
    }
}

impl Read for Input<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}

type Piece = Fallible<Option<Bytes>>;

/// Consecutive ranges that arrive at the same time and are handed on in order.
struct ReadAhead {
    /// The objects that still have ranges to ask for.
    objects: VecDeque<Item>,
    /// Each with its object, unless it is that object's first range.
    under_way: VecDeque<(mpsc::Receiver<Piece>, Option<Item>, AbortOnDropHandle<()>)>,
    next_start: u64,
    range_size: u64,
    window: usize,
    pieces_taken: u64,
}

/// Whether the store sent the whole object for its first range, so that a later one is needless.
fn came_whole(later: &Option<Item>) -> bool {
    later.as_ref().is_some_and(|item| item.source.store.is_streamed(item.object()))
}

impl ReadAhead {
    fn new(item: &Item, budget: u64) -> Self {
        let range_size = (budget / 3).clamp(FIRST_RANGE, LARGEST_RANGE);
        let connections = item.source.store.connections(item.source.limits.connections);
        let window = ((budget / range_size) as usize).clamp(1, connections);
        let objects = item.parts().filter(|part| part.object().size != Some(0)).collect();
        let under_way = VecDeque::new();
        Self { objects, under_way, next_start: 0, range_size, window, pieces_taken: 0 }
    }

    fn next(&mut self, session: &Session) -> Piece {
        loop {
            // The first piece usually settles whether the object is read this way at all.
            let window = if self.pieces_taken == 0 { 1 } else { self.window };
            while self.under_way.len() < window && self.start_range(session) {}
            let Some((range, later, _)) = self.under_way.front_mut() else { return Ok(None) };
            if came_whole(later) {
                self.under_way.pop_front();
                continue;
            }
            let piece = match range.try_recv() {
                Ok(piece) => piece,
                Err(_) => session.block_on(async { range.recv().await.ok_or(Fault::Cancelled) })?,
            };
            self.pieces_taken += 1;
            match piece? {
                Some(bytes) => return Ok(Some(bytes)),
                None => self.under_way.pop_front(),
            };
        }
    }

    fn start_range(&mut self, session: &Session) -> bool {
        // A whole object that waited for its turn would hold a connection, or a JVM, meanwhile.
        let may_start = |item: &&Item| item.object().ranged || self.under_way.is_empty();
        let Some(item) = self.objects.front().filter(may_start) else { return false };
        let (start, size) = (self.next_start, item.object().size.unwrap_or(u64::MAX));
        // A range is bounded by its length; a whole object must be held back by the channel.
        // An object's first range may turn out to be the whole.
        let (length, pieces) = match (item.object().ranged, self.pieces_taken) {
            (true, 0) => (FIRST_RANGE, 64),
            (true, _) => (self.range_size, if start == 0 { 64 } else { usize::MAX >> 8 }),
            (false, _) => (size, 16),
        };
        self.next_start = size.min(start.saturating_add(length));
        let later = (start > 0).then(|| item.clone());
        let mut transfer = Transfer::new(Arc::new(item.clone()), start..self.next_start);
        if self.next_start == size {
            self.objects.pop_front();
            self.next_start = 0;
        }
        if came_whole(&later) {
            return true;
        }
        let (sender, receiver) = mpsc::channel(pieces);
        let task = session.runtime.spawn(async move {
            loop {
                let piece = transfer.next().await;
                let last = !matches!(piece, Ok(Some(_)));
                if sender.send(piece).await.is_err() || last {
                    break;
                }
            }
        });
        self.under_way.push_back((receiver, later, AbortOnDropHandle::new(task)));
        true
    }
}
