//! How much of a snapshot a node gets.

use std::collections::HashSet;

use bytesize::ByteSize;

use crate::base::error::{Error, Result};
use crate::data::checkpoint::naming::{folders_of, may_hold_state};
use crate::data::checkpoint::newest::newest;
use crate::data::checkpoint::saves::Catalog;
use crate::data::checkpoint::settings::Scope;
use crate::data::generation::{Entry, FileId, Kind};

const BLOCK: u64 = 4096;

pub struct Choice<'c> {
    pub scope: Scope,
    pub entries: Vec<&'c Entry>,
    /// What has to be fetched of them, and the next save.
    pub bytes: u64,
    /// What the scope that was asked for would have taken.
    pub bytes_asked: u64,
}

/// The most that fits in `free` bytes. `lacks` says which files would have to be fetched.
pub fn choose<'c>(
    catalog: &'c Catalog,
    place: u32,
    asked: Scope,
    free: u64,
    lacks: &dyn Fn(&Entry) -> bool,
) -> Result<Choice<'c>> {
    let newest = newest(catalog);
    let in_newest: HashSet<FileId> =
        newest.iter().flat_map(|it| &it.files).map(|it| it.id).collect();
    // What is no other save comes along, such as `latest`, the settings and the logs.
    let mut needed = in_newest.clone();
    for save in catalog.saves.keys() {
        let is_needed = |entry: &&Entry| match save {
            Some(id) if id.is_certain => {
                in_newest.iter().next().is_some()
                    && catalog.files(save).next().is_some_and(|it| in_newest.contains(&it.id))
            }
            _ => {
                let came_with_it = newest.as_ref().is_none_or(|it| it.written == entry.written);
                came_with_it
                    || entry.is_log
                    || (save.is_none()
                        && (entry.points_to.is_some() || !may_hold_state(&entry.name)))
            }
        };
        needed.extend(catalog.entries(save).filter(is_needed).map(|entry| entry.id));
    }
    let within = |scope: Scope| {
        let is_within = |entry: &&Entry| match scope {
            Scope::All => true,
            Scope::Newest => needed.contains(&entry.id),
            Scope::Own => needed.contains(&entry.id) && [0, place].contains(&entry.node),
        };
        let all = || catalog.snapshot.for_node(place);
        let on_the_way: HashSet<_> =
            all().filter(is_within).flat_map(|it| folders_of(&it.name)).collect();
        let is_wanted = |it: &&Entry| is_within(it) || on_the_way.contains(&*it.name);
        let entries = Vec::from_iter(all().filter(is_wanted));
        let lacking = entries.iter().filter(|entry| entry.kind == Kind::File && lacks(entry));
        (lacking.map(|entry| entry.size.next_multiple_of(BLOCK)).sum::<u64>(), entries)
    };
    let own = newest.iter().flat_map(|it| &it.files).filter(|file| file.node == place);
    let next_save: u64 = own.map(|file| file.size).sum();
    let tries =
        [(Scope::All, next_save), (Scope::Newest, next_save), (Scope::Newest, 0), (Scope::Own, 0)];
    let (bytes_asked, mut least) = (within(asked).0, 0);
    for (scope, room) in tries.into_iter().filter(|(scope, _)| *scope >= asked) {
        let (bytes, entries) = within(scope);
        if bytes == 0 || bytes.saturating_add(room) <= free {
            let scope = if bytes == bytes_asked { asked } else { scope };
            return Ok(Choice { scope, entries, bytes: bytes + next_save, bytes_asked });
        }
        least = bytes;
    }
    let (least, free) = (ByteSize(least), ByteSize(free));
    Err(Error::infrastructure(format!(
        "the disk is too small: this node's part of the newest save needs {least} more, and {free} are free"
    ))
    .hint("free space there, or put the checkpoint folder on a larger volume; the store has lost nothing"))
}
