//! Which files in a node's folder are known to be whole. It is stored, and outlives a kill.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::bookkeeping::Bookkeeping;
use crate::base::stored;
use crate::data::checkpoint::messages::Memory;
use crate::data::fault::Fallible;
use crate::data::folders::Moment;
use crate::data::generation::{FileId, Kind};
use crate::data::names::Name;

const VERSION: u32 = 1;
const LEDGER: &str = "ledger.json";
const VERDICT: &str = "verdict.json";

#[derive(Default, Serialize, Deserialize)]
pub struct Ledger {
    /// Where the files that count as stored are.
    pub url: Option<String>,
    /// The attempt that last used the folder, if any did.
    pub attempt: Option<String>,
    /// That attempt's end has not been seen, so whatever has changed may be torn.
    pub is_open: bool,
    /// After a reboot, what had not reached the disk may be lost.
    pub boot: Option<String>,
    /// The leader, and the last of its verdicts.
    pub run: String,
    pub sequence: u64,
    pub lineage: u64,
    pub files: BTreeMap<Name, Known>,
    /// What that attempt left unjudged at its end: each file's date, or `None` if it was removed.
    pub torn: BTreeMap<Name, Option<Moment>>,
}

/// Not the inode or the time of the last status change: a copy of the volume would change both, as
/// does Kubernetes when it gives a volume to a pod's group.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Known {
    /// `None` for what is no part of any snapshot.
    pub id: Option<FileId>,
    pub kind: Kind,
    pub size: u64,
    pub time: Moment,
    pub is_stored: bool,
    /// It was there before trainit, and is never removed.
    pub is_foreign: bool,
}

impl Ledger {
    pub fn read(book: &Bookkeeping) -> Fallible<Self> {
        let hint = "remove that file; trainit then takes the folder's files as they are";
        Ok(read(book, LEDGER, hint)?.unwrap_or_default())
    }

    pub fn write(&self, book: &Bookkeeping) -> Fallible<()> {
        book.write(LEDGER, VERSION, self)
    }
}

pub fn recall(book: &Bookkeeping) -> Fallible<Option<Memory>> {
    let hint = "remove that file; trainit then goes by the store and by markers";
    read(book, VERDICT, hint)
}

/// `hint` is for a file that is damaged.
fn read<T: DeserializeOwned>(book: &Bookkeeping, name: &str, hint: &str) -> Fallible<Option<T>> {
    let read = stored::read(&book.path(name), VERSION);
    Ok(read.map_err(|why| if why.hint.is_some() { why } else { why.hint(hint) })?)
}

pub fn remember(book: &Bookkeeping, memory: &Memory) -> Fallible<()> {
    book.write(VERDICT, VERSION, memory)
}

/// For a folder that has been the leader's, and is another node's now.
pub fn forget(book: &Bookkeeping) {
    // An older verdict loses to the leader's anyway.
    let _ = std::fs::remove_file(book.path(VERDICT));
}
