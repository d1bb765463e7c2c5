//! All that a node can pass on.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::fetch::Fetch;
use super::memory::{MOST_BYTES, Memory};
use super::messages::LineId;
use super::shelf::Shelf;
use crate::data::id::Id;
use crate::data::transfer::engine::release_heap;

/// A checkpoint's line gets a shelf for each upload.
const SHELVES_A_LINE: usize = 4;
/// A node that has not asked for a piece by then is far behind, and gets it from the disk.
const TIME_IN_MEMORY: Duration = Duration::from_secs(5);
const TIDY_INTERVAL: Duration = Duration::from_secs(1);

pub struct Stock {
    pub memory: Arc<Memory>,
    /// The latest last.
    entries: Mutex<Vec<Entry>>,
    is_being_tidied: Mutex<bool>,
}

#[derive(Clone)]
pub struct Entry {
    pub line: LineId,
    pub shelf: Arc<Shelf>,
    /// While it is being filled.
    pub fetch: Option<Arc<Fetch>>,
}

impl Default for Stock {
    fn default() -> Self {
        let (entries, is_being_tidied) = Default::default();
        Self { memory: Memory::new(MOST_BYTES).into(), entries, is_being_tidied }
    }
}

impl Stock {
    pub fn add(&self, entry: Entry) {
        let mut entries = self.entries.lock();
        let is_older = |it: &Entry| it.line == entry.line && it.fetch.is_none();
        if entries.iter().filter(|it| is_older(it)).count() >= SHELVES_A_LINE {
            let oldest = entries.iter().position(is_older);
            oldest.map(|oldest| entries.remove(oldest));
        }
        entries.push(entry);
    }

    pub fn close(&self, shelf: &Arc<Shelf>) {
        let mut entries = self.entries.lock();
        let own = entries.iter_mut().filter(|it| Arc::ptr_eq(&it.shelf, shelf));
        own.for_each(|it| it.fetch = None);
    }

    /// Returns them, as dropping a spool may block.
    pub fn remove(&self, goes: impl Fn(&Entry) -> bool) -> Vec<Entry> {
        self.entries.lock().extract_if(.., |it| goes(it)).collect()
    }

    /// The entries that have this file, the latest first, each with the file's index.
    pub fn find(&self, key: Id) -> Vec<(Entry, usize)> {
        let with_index = |entry: &Entry| entry.shelf.find(key).map(|file| (entry.clone(), file));
        self.entries.lock().iter().rev().filter_map(with_index).collect()
    }

    /// Has a thread free memory and disk, for as long as there is any to free.
    pub fn keep_tidy(self: &Arc<Self>) {
        let mut is_running = self.is_being_tidied.lock();
        if !*is_running {
            let stock = Arc::downgrade(self);
            let thread = std::thread::Builder::new().name("data-tidy".into());
            *is_running = thread.spawn(move || tidy(&stock)).is_ok();
        }
    }
}

fn tidy(stock: &Weak<Stock>) {
    let mut held_memory = false;
    loop {
        std::thread::sleep(TIDY_INTERVAL);
        let Some(stock) = stock.upgrade() else { return };
        let holds_memory = stock.memory.move_out_older(TIME_IN_MEMORY);
        let entries = stock.entries.lock().clone();
        let spools = entries.into_iter().filter(|entry| entry.shelf.give_way()).count();
        let mut is_running = stock.is_being_tidied.lock();
        let is_busy = holds_memory || stock.entries.lock().iter().any(|it| it.fetch.is_some());
        if std::mem::replace(&mut held_memory, is_busy) && !is_busy {
            release_heap();
        }
        if !is_busy && spools == 0 {
            *is_running = false;
            return;
        }
    }
}
