//! Shares a checkpoint's files with the job's other nodes.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use nix::fcntl::AT_FDCWD;

use crate::data::folders::open_file;
use crate::data::generation::Stored;
use crate::data::id::Id;
use crate::data::names::path_of;
use crate::data::share::Files;
use crate::data::store::Object;

/// A stored file, and the paths that this node has it at in turn.
pub struct Local {
    pub stored: Stored,
    pub size: u64,
    pub paths: Vec<PathBuf>,
}

pub struct Locals {
    files: Vec<(Object, Vec<PathBuf>)>,
    /// A key may be used again once its object has been removed.
    checksums: HashMap<PathBuf, u64>,
}

/// Names a checkpoint among all that a job shares.
pub fn source_id(identity: &str) -> Id {
    Id::of(["checkpoint", identity])
}

impl Locals {
    /// `object` gets a key and a size.
    pub fn new(files: Vec<Local>, object: impl Fn(PathBuf, u64) -> Object) -> Self {
        let (mut checksums, files) = (HashMap::new(), files.into_iter().filter(|it| it.size > 0));
        let files = Vec::from_iter(files.map(|Local { stored, size, paths }| {
            checksums.insert(path_of(&stored.key), stored.checksum);
            (object(path_of(&stored.key), size), paths)
        }));
        Self { files, checksums }
    }
}

impl Files for Locals {
    fn count(&self) -> usize {
        self.files.len()
    }

    fn object(&self, index: usize) -> &Object {
        &self.files[index].0
    }

    fn key(&self, object: &Object) -> Option<Id> {
        let (checksum, size) = (self.checksums.get(&object.name)?, object.size?);
        let name = object.name.as_os_str().as_bytes();
        Some(Id::of([name, &checksum.to_le_bytes(), &size.to_le_bytes()]))
    }

    fn open(&self, index: usize) -> Option<File> {
        self.files[index].1.iter().find_map(|path| open_file(AT_FDCWD, path))
    }
}
