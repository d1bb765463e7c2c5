//! Deals a folder's files to the nodes. Each node works out the same deal for itself.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};
use std::ops::Range;

use super::markers;
use super::parts::Sets;
use crate::base::error::Error;
use crate::data::fault::Fallible;
use crate::data::request::Shard;
use crate::data::store::{Kind, Object};

/// Checksums weigh 1/128 of their data. Markers up to twice that cannot skew a deal.
const DATA_PER_MARKER_BYTE: u64 = 64;

/// A file, or all parts of an archive.
struct Card {
    objects: Range<usize>,
    size: u64,
    is_data: bool,
}

pub fn size(objects: &[Object]) -> u64 {
    objects.iter().filter_map(|object| object.size).fold(0, u64::saturating_add)
}

/// Keeps the folders and this node's files. Fails on every node if any would get no data.
pub fn keep_share(objects: &mut Vec<Object>, sets: &Sets, shard: Shard) -> Fallible<()> {
    let mut cards = cards(objects, sets);
    let files = cards.iter().filter(|card| card.is_data).count();
    if files < shard.count as usize {
        return Err(too_few(files, shard.count).into());
    }
    // Markers take their turn by size where that does no harm, so that staged shards stay valid.
    cards.sort_by_key(|card| Reverse(card.size));
    let mut owners = deal(&cards, shard.count);
    if !is_fair(&cards, &owners, shard.count) {
        cards.sort_by_key(|card| !card.is_data);
        owners = deal(&cards, shard.count);
    }
    let mut is_ours = vec![true; objects.len()];
    for (card, owner) in cards.into_iter().zip(owners) {
        is_ours[card.objects].fill(owner == shard.index);
    }
    let mut is_ours = is_ours.into_iter();
    objects.retain(|_| is_ours.next() == Some(true));
    Ok(())
}

fn cards(objects: &[Object], sets: &Sets) -> Vec<Card> {
    let files = sets.units(objects).filter(|unit| objects[unit.start].kind != Kind::Folder);
    let card = |unit: Range<usize>| Card {
        size: size(&objects[unit.clone()]),
        is_data: markers::is_data(&objects[unit.start]),
        objects: unit,
    };
    let mut cards: Vec<_> = files.map(card).collect();
    // An empty file is what a task without rows leaves, unless names are all that the data has.
    if cards.iter().any(|card| card.is_data && card.size > 0) {
        cards.iter_mut().for_each(|card| card.is_data &= card.size > 0);
    }
    cards
}

/// Gives each card in turn to the share that has least so far.
fn deal(cards: &[Card], count: u32) -> Vec<u32> {
    let mut shares: BinaryHeap<_> = (0..count).map(|share| Reverse((0u64, 0u64, share))).collect();
    let give = |card: &Card| {
        let Reverse((bytes, files, share)) = shares.pop()?;
        shares.push(Reverse((bytes.saturating_add(card.size), files + 1, share)));
        Some(share)
    };
    cards.iter().map_while(give).collect()
}

fn is_fair(cards: &[Card], owners: &[u32], count: u32) -> bool {
    let bytes = |is_data| {
        let cards = cards.iter().filter(|card| card.is_data == is_data);
        cards.map(|card| card.size).fold(0, u64::saturating_add)
    };
    let fed = cards.iter().zip(owners).filter(|(card, _)| card.is_data).map(|(_, owner)| owner);
    fed.collect::<HashSet<_>>().len() == count as usize
        && bytes(false) <= bytes(true) / DATA_PER_MARKER_BYTE
}

fn too_few(files: usize, count: u32) -> Error {
    let plural = if files == 1 { "" } else { "s" };
    Error::data(format!(
        "it has {files} file{plural} with data for {count} shards, so a node would get no data"
    ))
    .hint(
        "split the data into more files, use fewer nodes, or drop `shard`; \
         an archive counts as one file, and markers and empty files do not count",
    )
}
