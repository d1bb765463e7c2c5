//! Divides a folder's files into shards. Each node works out the same division for itself.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};
use std::ops::Range;

use super::markers;
use super::parts::Sets;
use crate::base::error::Error;
use crate::base::plural::counted;
use crate::data::fault::Fallible;
use crate::data::request::Shard;
use crate::data::store::{Kind, Object};

/// Checksums weigh 1/128 of their data. Markers up to twice that cannot skew the shards.
const DATA_PER_MARKER_BYTE: u64 = 64;

/// A file, or all parts of an archive.
struct Unit {
    objects: Range<usize>,
    size: u64,
    is_data: bool,
}

pub fn size(objects: &[Object]) -> u64 {
    objects.iter().filter_map(|object| object.size).fold(0, u64::saturating_add)
}

/// Keeps the folders and this node's files. Fails on every node if any would get no data.
pub fn keep_share(objects: &mut Vec<Object>, sets: &Sets, shard: Shard) -> Fallible<()> {
    let mut units = units(objects, sets);
    let files = units.iter().filter(|unit| unit.is_data).count();
    if files < shard.count as usize {
        return Err(too_few(files, shard.count).into());
    }
    // Markers are sorted in with the data unless that is unfair, so that staged shards stay valid.
    units.sort_by_key(|unit| Reverse(unit.size));
    let mut owners = assign(&units, shard.count);
    if !is_fair(&units, &owners, shard.count) {
        units.sort_by_key(|unit| !unit.is_data);
        owners = assign(&units, shard.count);
    }
    let mut is_ours = vec![true; objects.len()];
    for (unit, owner) in units.into_iter().zip(owners) {
        is_ours[unit.objects].fill(owner == shard.index);
    }
    let mut is_ours = is_ours.into_iter();
    objects.retain(|_| is_ours.next() == Some(true));
    Ok(())
}

fn units(objects: &[Object], sets: &Sets) -> Vec<Unit> {
    let files = sets.units(objects).filter(|unit| objects[unit.start].kind != Kind::Folder);
    let describe = |unit: Range<usize>| Unit {
        size: size(&objects[unit.clone()]),
        is_data: markers::is_data(&objects[unit.start]),
        objects: unit,
    };
    let mut units: Vec<_> = files.map(describe).collect();
    // A task without rows leaves an empty file, so those count as data only if all are empty.
    if units.iter().any(|unit| unit.is_data && unit.size > 0) {
        units.iter_mut().for_each(|unit| unit.is_data &= unit.size > 0);
    }
    units
}

/// Gives each unit in turn to the share that has least so far.
fn assign(units: &[Unit], count: u32) -> Vec<u32> {
    let mut shares: BinaryHeap<_> = (0..count).map(|share| Reverse((0u64, 0u64, share))).collect();
    let give = |unit: &Unit| {
        let Reverse((bytes, files, share)) = shares.pop()?;
        shares.push(Reverse((bytes.saturating_add(unit.size), files + 1, share)));
        Some(share)
    };
    units.iter().map_while(give).collect()
}

fn is_fair(units: &[Unit], owners: &[u32], count: u32) -> bool {
    let bytes = |is_data| {
        let units = units.iter().filter(|unit| unit.is_data == is_data);
        units.map(|unit| unit.size).fold(0, u64::saturating_add)
    };
    let fed = units.iter().zip(owners).filter(|(unit, _)| unit.is_data).map(|(_, owner)| owner);
    fed.collect::<HashSet<_>>().len() == count as usize
        && bytes(false) <= bytes(true) / DATA_PER_MARKER_BYTE
}

fn too_few(files: usize, count: u32) -> Error {
    let files = counted(files, "file");
    Error::data(format!("it has {files} with data for {count} shards, so a node would get no data"))
        .hint(
            "split the data into more files, use fewer nodes, or drop `shard`; \
         an archive counts as one file, and markers and empty files do not count",
        )
}
