//! Fetches stored files of a generation, and checks them.

use std::fs::File;
use std::path::PathBuf;

use crate::data::fault::Fallible;
use crate::data::generation::Stored;
use crate::data::transfer::Session;

pub struct Wanted {
    pub stored: Stored,
    pub size: u64,
    /// It appears here only once it is whole and checked. Its folder exists.
    pub to: PathBuf,
}

/// A wanted file that the store lacks, or has with other bytes.
#[derive(Debug)]
pub struct Damage {
    /// Its place among the wanted.
    pub index: usize,
    /// Such as "is missing".
    pub how: String,
}

/// Fetches all that are not damaged, and adds to the session's progress.
pub fn run(_session: &Session, _url: &str, _wanted: &[Wanted]) -> Fallible<Vec<Damage>> {
    todo!()
}

/// As in `Stored`, of the first `size` bytes. Blocks.
pub fn checksum(_file: &File, _size: u64) -> std::io::Result<u64> {
    todo!()
}
