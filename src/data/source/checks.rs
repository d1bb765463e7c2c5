//! Checks the digests of an item whose bytes pass in order.

use std::collections::VecDeque;

use super::listing::Item;
use crate::data::fault::{Fallible, Fault, shown};
use crate::data::store::digest::Check;
use crate::data::store::transfer::Readable;

pub struct Checks {
    /// The parts of a split archive that come before its last, each with the bytes still due.
    earlier: VecDeque<(Item, Vec<Check>, u64)>,
    last: Vec<Check>,
    /// A digest may be that of the file as it was sent, or as it lands.
    decoded: Vec<Check>,
}

impl Checks {
    pub fn of(item: &Item) -> Self {
        let part = |part: Item| {
            let (checks, size) = (part.checks(), part.size());
            (part, checks, size)
        };
        let mut earlier: VecDeque<_> = item.parts().map(part).collect();
        let last = earlier.pop_back().map(|(_, checks, _)| checks).unwrap_or_default();
        Self { earlier, last, decoded: Vec::new() }
    }

    /// Called before any bytes are added.
    pub fn expect_decoded(&mut self) {
        self.decoded = self.last.clone();
    }

    pub fn add_decoded(&mut self, bytes: &[u8]) {
        self.decoded.iter_mut().for_each(|check| check.update(bytes));
    }

    pub fn add_sent(&mut self, mut bytes: &[u8]) -> Fallible<()> {
        while let Some((_, checks, due)) = self.earlier.front_mut() {
            let (own, rest) = bytes.split_at((*due).min(bytes.len() as u64) as usize);
            checks.iter_mut().for_each(|check| check.update(own));
            (*due, bytes) = (*due - own.len() as u64, rest);
            if *due > 0 {
                return Ok(());
            }
            self.finish_part()?;
        }
        self.last.iter_mut().for_each(|check| check.update(bytes));
        Ok(())
    }

    fn finish_part(&mut self) -> Fallible<()> {
        let Some((part, checks, _)) = self.earlier.pop_front() else { return Ok(()) };
        let result = checks.into_iter().try_for_each(Check::finish);
        result.map_err(|mismatch| Fault::from(mismatch).context(shown(&part.object().name)))
    }

    pub fn finish(mut self) -> Fallible<()> {
        while !self.earlier.is_empty() {
            self.finish_part()?;
        }
        let mut decoded = self.decoded.into_iter();
        for sent in self.last {
            match (sent.finish(), decoded.next()) {
                (Err(_), Some(decoded)) => decoded.finish()?,
                (result, _) => result?,
            }
        }
        Ok(())
    }
}
