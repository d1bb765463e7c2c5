//! Bounds the memory that all of a node's pieces take.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::messages::Piece;
use super::shelf::Shelf;

/// The next node in the line usually asks for a piece before this much more has arrived.
pub const MOST_BYTES: usize = 32 << 20;
/// What a tiny piece costs besides its bytes.
const OVERHEAD: usize = 256;

pub struct Memory {
    most: usize,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    /// The oldest first.
    pieces: VecDeque<(Weak<Shelf>, u32, usize, Instant)>,
    bytes: usize,
}

impl Memory {
    pub fn new(most: usize) -> Self {
        Self { most, queue: Mutex::default() }
    }

    /// It may block, as older pieces go to the disk.
    pub fn put(&self, shelf: &Arc<Shelf>, number: u32, piece: Piece) {
        let cost = piece.bytes.len() + OVERHEAD;
        if shelf.put(number, piece) {
            let mut queue = self.queue.lock();
            queue.pieces.push_back((Arc::downgrade(shelf), number, cost, Instant::now()));
            queue.bytes += cost;
        }
        self.move_out(|bytes, _| bytes > self.most);
    }

    /// Returns whether any piece is left.
    pub fn move_out_older(&self, age: Duration) -> bool {
        self.move_out(|_, arrived| arrived.elapsed() > age);
        !self.queue.lock().pieces.is_empty()
    }

    fn move_out(&self, is_due: impl Fn(usize, Instant) -> bool) {
        loop {
            let mut queue = self.queue.lock();
            let due = queue.pieces.front().is_some_and(|oldest| is_due(queue.bytes, oldest.3));
            let Some((shelf, piece, cost, _)) = due.then(|| queue.pieces.pop_front()).flatten()
            else {
                return;
            };
            queue.bytes -= cost;
            drop(queue);
            shelf.upgrade().inspect(|shelf| shelf.move_out(piece));
        }
    }
}
