//! The pieces of one download: which this node has, where, and which are on their way.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::files::Files;
use super::messages::{Piece, Traits};
use super::spool::Spool;
use crate::data::id::Id;

/// A node passes a piece on only when it is whole, so each node in a line lags by a few of them.
pub const PIECE: u64 = 256 << 10;
/// That is 3 TiB, whose table takes 120 MiB.
const MOST_PIECES: u32 = 12 << 20;

pub struct Shelf {
    pub files: Box<dyn Files>,
    pub piece_size: u64,
    /// Each file's key and index, sorted.
    keys: Vec<([u8; 16], u32)>,
    /// The number of each file's first piece, and at the end the number of pieces.
    starts: Vec<u32>,
    table: Mutex<Table>,
    spool: Mutex<Spool>,
}

#[derive(Default)]
struct Table {
    slots: Vec<Slot>,
    in_memory: HashMap<u32, Bytes>,
    waiters: HashMap<u32, Vec<oneshot::Sender<()>>>,
    traits: HashMap<usize, Traits>,
    /// Files that turned out to have no ranges, or have failed a check.
    unshared: HashSet<usize>,
    held_bytes: u64,
}

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Slot {
    sum: u64,
    state: State,
    /// This node's own download has had it.
    is_taken: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum State {
    Missing,
    Coming,
    InMemory,
    InSpool,
    InFile,
    /// In a file that this node did not download. Whoever asks for it knows the file's checksum.
    Unsummed,
}

impl State {
    pub fn is_held(self) -> bool {
        !matches!(self, Self::Missing | Self::Coming)
    }
}

impl Shelf {
    /// `None` if there are too many pieces to number.
    pub fn new(files: Box<dyn Files>, piece_size: u64, state: State, spool: Spool) -> Option<Self> {
        let (mut keys, mut starts, mut count) = (Vec::new(), vec![0], 0u32);
        for (index, object) in (0..files.count()).map(|index| (index, files.object(index))) {
            keys.extend(files.key(object).map(|key| (key.0.to_le_bytes(), index as u32)));
            let pieces = u32::try_from(object.size?.div_ceil(piece_size)).ok()?;
            count = count.checked_add(pieces).filter(|&count| count <= MOST_PIECES)?;
            starts.push(count);
        }
        keys.sort_unstable();
        let slots = vec![Slot { sum: 0, state, is_taken: false }; count as usize];
        let table = Mutex::new(Table { slots, ..Table::default() });
        Some(Self { files, piece_size, keys, starts, table, spool: spool.into() })
    }

    pub fn find(&self, key: Id) -> Option<usize> {
        let found = self.keys.binary_search_by_key(&key.0.to_le_bytes(), |it| it.0).ok()?;
        Some(self.keys[found].1 as usize)
    }

    pub fn pieces_of(&self, file: usize) -> Range<u32> {
        self.starts[file]..self.starts[file + 1]
    }

    pub fn file_of(&self, piece: u32) -> usize {
        self.starts.partition_point(|&start| start <= piece) - 1
    }

    /// Where these pieces of one file lie in it.
    pub fn bytes_of(&self, pieces: Range<u32>) -> Range<u64> {
        let file = self.file_of(pieces.start);
        let size = self.files.object(file).size.unwrap_or(0);
        let at = |piece: u32| size.min(u64::from(piece - self.starts[file]) * self.piece_size);
        at(pieces.start)..at(pieces.end)
    }

    pub fn length_of(&self, piece: u32) -> usize {
        let bytes = self.bytes_of(piece..piece + 1);
        (bytes.end - bytes.start) as usize
    }

    pub fn state(&self, piece: u32) -> State {
        self.table.lock().slots[piece as usize].state
    }

    /// Whether this node has used the piece, and has it no more.
    pub fn is_gone(&self, piece: u32) -> bool {
        let slot = self.table.lock().slots[piece as usize];
        slot.is_taken && slot.state == State::Missing
    }

    /// Those that have not arrived yet, up to a number of bytes.
    pub fn outstanding(&self, bytes: u64) -> Vec<u32> {
        let (table, mut left) = (self.table.lock(), bytes.max(1));
        let is_due = |(_, slot): &(u32, &Slot)| !slot.is_taken && !slot.state.is_held();
        let fits = |&piece: &u32| {
            let after = left.saturating_sub(self.length_of(piece) as u64);
            std::mem::replace(&mut left, after) > 0
        };
        (0..).zip(&table.slots).filter(is_due).map(|(piece, _)| piece).take_while(fits).collect()
    }

    /// How many bytes have arrived.
    pub fn arrived(&self) -> u64 {
        self.table.lock().held_bytes
    }

    /// Returns once the piece is no longer in that state.
    pub async fn changed(&self, piece: u32, from: State) {
        let (sender, receiver) = oneshot::channel();
        {
            let mut table = self.table.lock();
            if table.slots[piece as usize].state != from {
                return;
            }
            let waiters = table.waiters.entry(piece).or_default();
            waiters.retain(|waiter| !waiter.is_closed());
            waiters.push(sender);
        }
        // Dropping the sender is the signal.
        let _ = receiver.await;
    }

    /// Marks the missing pieces at the start of `wanted` as coming, and returns them.
    pub fn claim(&self, wanted: Range<u32>) -> Range<u32> {
        let mut table = self.table.lock();
        let slots = table.slots[wanted.start as usize..wanted.end as usize].iter_mut();
        let missing = slots.take_while(|slot| slot.state == State::Missing);
        let count = missing.fold(0, |count, slot| {
            slot.state = State::Coming;
            count + 1
        });
        wanted.start..wanted.start + count
    }

    pub fn release(&self, claimed: Range<u32>) {
        claimed.for_each(|piece| self.change(piece, State::Coming, State::Missing));
    }

    fn change(&self, piece: u32, from: State, to: State) {
        let mut table = self.table.lock();
        if table.slots[piece as usize].state == from {
            table.slots[piece as usize].state = to;
            table.in_memory.remove(&piece);
            table.waiters.remove(&piece);
        }
    }

    /// Returns whether it is new, and so takes memory until `move_out`.
    pub fn put(&self, piece: u32, Piece { bytes, sum }: Piece) -> bool {
        let mut table = self.table.lock();
        let slot = &mut table.slots[piece as usize];
        if slot.state.is_held() {
            return false;
        }
        (slot.sum, slot.state) = (sum, State::InMemory);
        table.held_bytes += bytes.len() as u64;
        table.in_memory.insert(piece, bytes);
        table.waiters.remove(&piece);
        true
    }

    pub fn mark_taken(&self, piece: u32) {
        self.table.lock().slots[piece as usize].is_taken = true;
    }

    /// A piece that is no longer as it arrived counts as missing from then on. It may block.
    pub fn load(&self, piece: u32) -> Option<Piece> {
        let Slot { sum, state, .. } = {
            let table = self.table.lock();
            let slot = table.slots[piece as usize];
            if let Some(bytes) = table.in_memory.get(&piece) {
                return Some(Piece { bytes: bytes.clone(), sum: slot.sum });
            }
            slot
        };
        let (file, offset) = match state {
            State::InSpool => (self.spool.lock().file(), self.spool_offset(piece)),
            State::InFile | State::Unsummed => {
                (self.files.open(self.file_of(piece)), self.bytes_of(piece..piece + 1).start)
            }
            _ => return None,
        };
        let read = |file: File| {
            let mut bytes = vec![0; self.length_of(piece)];
            file.read_exact_at(&mut bytes, offset).ok().map(|()| Piece::new(bytes.into()))
        };
        let found = file.and_then(read).filter(|it| it.sum == sum || state == State::Unsummed);
        if found.is_none() {
            self.change(piece, state, State::Missing);
        }
        found
    }

    /// Frees a piece's memory. It is kept on the disk if there is room. It may block.
    pub fn move_out(&self, piece: u32) {
        let (bytes, is_taken) = {
            let table = self.table.lock();
            (table.in_memory.get(&piece).cloned(), table.slots[piece as usize].is_taken)
        };
        let Some(bytes) = bytes else { return };
        let length = || Some(self.files.open(self.file_of(piece))?.metadata().ok()?.len());
        if is_taken && length() >= Some(self.bytes_of(piece..piece + 1).end) {
            return self.change(piece, State::InMemory, State::InFile);
        }
        let mut spool = self.spool.lock();
        let is_kept = spool.write(piece, self.spool_offset(piece), &bytes);
        self.change(piece, State::InMemory, if is_kept { State::InSpool } else { State::Missing });
        self.shrink(&mut spool);
    }

    /// Returns whether anything is left in the spool. It may block.
    pub fn give_way(&self) -> bool {
        let mut spool = self.spool.lock();
        spool.measure_room();
        self.shrink(&mut spool);
        !spool.is_empty()
    }

    fn shrink(&self, spool: &mut Spool) {
        for piece in spool.shrink() {
            self.change(piece, State::InSpool, State::Missing);
        }
    }

    /// The file is sparse.
    fn spool_offset(&self, piece: u32) -> u64 {
        u64::from(piece) * self.piece_size
    }

    pub fn traits(&self, file: usize) -> Traits {
        self.table.lock().traits.get(&file).copied().unwrap_or_default()
    }

    pub fn learn(&self, file: usize, traits: Traits) {
        if traits != Traits::default() {
            self.table.lock().traits.insert(file, traits);
        }
    }

    pub fn is_shared(&self, file: usize) -> bool {
        !self.table.lock().unshared.contains(&file)
    }

    pub fn stop_sharing(&self, file: usize) {
        self.table.lock().unshared.insert(file);
    }
}
