//! What the ranks of one attempt share: above all a barrier, which breaks when one of them leaves.

use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

use crate::layout::Stamp;

pub struct Attempt {
    pub nonce: u64,
    /// The saves that each rank found at its start.
    pub seen: Mutex<Vec<Vec<Stamp>>>,
    ranks: usize,
    state: Mutex<State>,
    moved: Condvar,
}

#[derive(Default)]
struct State {
    /// Each round's votes so far.
    votes: Vec<bool>,
    is_broken: bool,
    finished_saves: usize,
    /// Within the save that is under way.
    last_change: Option<Instant>,
}

pub enum Met {
    All { any_vote: bool },
    NotYet,
    Never,
}

impl Attempt {
    pub fn new(ranks: usize, nonce: u64) -> Self {
        Self {
            nonce,
            ranks,
            seen: Mutex::default(),
            state: Mutex::default(),
            moved: Condvar::new(),
        }
    }

    /// Returns the round to wait for. A rank that comes after another has left waits in vain.
    pub fn arrive(&self, vote: bool) -> usize {
        let mut state = self.state.lock().unwrap();
        let round = state.votes.len() / self.ranks;
        if !state.is_broken {
            state.votes.push(vote);
            self.moved.notify_all();
        }
        round
    }

    /// Returns now and then, so that the caller can see whether its own rank still lives.
    pub fn wait(&self, round: usize) -> Met {
        let own = round * self.ranks..(round + 1) * self.ranks;
        let waits = |state: &mut State| state.votes.len() < own.end && !state.is_broken;
        let (state, patience) = (self.state.lock().unwrap(), Duration::from_millis(100));
        let state = self.moved.wait_timeout_while(state, patience, waits).unwrap().0;
        match state.votes.get(own) {
            Some(votes) => Met::All { any_vote: votes.contains(&true) },
            None if state.is_broken => Met::Never,
            None => Met::NotYet,
        }
    }

    pub fn leave(&self) {
        self.state.lock().unwrap().is_broken = true;
        self.moved.notify_all();
    }

    pub fn is_broken(&self) -> bool {
        self.state.lock().unwrap().is_broken
    }

    /// Returns true to the last rank that finishes a save.
    pub fn finish_save(&self) -> bool {
        let mut state = self.state.lock().unwrap();
        state.finished_saves += 1;
        let is_last = state.finished_saves.is_multiple_of(self.ranks);
        state.last_change.take_if(|_| is_last);
        is_last
    }

    /// Returns for how long all ranks had been quiet in the middle of this save.
    pub fn changed(&self, now: Instant) -> Duration {
        let mut state = self.state.lock().unwrap();
        let before = state.last_change.replace(now).filter(|_| !state.is_broken);
        before.map_or(Duration::ZERO, |before| now - before)
    }
}
