//! Reads a file or folder on a mounted file system.

use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use tokio::task::spawn_blocking;

use super::files::{Links, single, walk};
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault, OnDisk, shown};
use crate::data::generation::BOOKKEEPING;
use crate::data::store::object::{Kind, Listing, Object, file_version};
use crate::data::store::reading::{Body, Store};
use crate::data::store::sink::Outgoing;

pub struct Local {
    pub root: PathBuf,
    pub dest: PathBuf,
    pub links: Links,
    /// Where the source lies within its destination, if it does.
    pub inside: Option<PathBuf>,
}

impl Local {
    fn path(&self, object: &Object) -> PathBuf {
        if object.base.is_empty() { self.root.clone() } else { self.root.join(&object.name) }
    }
}

#[async_trait]
impl Store for Local {
    async fn list(&self) -> Fallible<Listing> {
        if !self.root.is_dir() {
            return single(&self.root).map(Listing::One);
        }
        let mut objects =
            walk(&self.root, Some(&self.dest), self.links, &mut |_, fault| Err(fault))?;
        let mut files = objects.iter().filter(|object| object.kind != Kind::Folder);
        files.try_for_each(|file| self.refuse_to_overwrite(&file.name))?;
        // The walk leaves it out, where other stores show it.
        objects.extend(self.root.join(BOOKKEEPING).is_dir().then(|| Object::folder(BOOKKEEPING)));
        Ok(Listing::Folder(objects))
    }

    fn refuse_to_overwrite(&self, path: &Path) -> Fallible<()> {
        if !self.inside.as_ref().is_some_and(|inside| path.starts_with(inside)) {
            return Ok(());
        }
        let message = format!("{} would be copied into the source itself", shown(path));
        Err(Error::settings(message)
            .hint("choose a destination that does not hold the source")
            .into())
    }

    async fn read(&self, object: &Object, range: Range<u64>) -> Fallible<Body> {
        let path = self.path(object);
        let open = move || Outgoing::held(File::open(&path).reading(&path)?, &path);
        let file = spawn_blocking(open).await?.map_err(Fault::changed_if_absent)?;
        if object.size.is_some_and(|size| size != file.size) {
            return Err(Fault::Changed);
        }
        // Without ranges, a read starts again from the first byte.
        Ok(file.pieces(if object.ranged { range } else { 0..file.size }))
    }

    fn open_local(&self, object: &Object) -> Fallible<Option<File>> {
        let path = self.path(object);
        match File::open(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Err(Fault::Changed),
            file => file.map(Some).reading(path),
        }
    }

    async fn confirm(&self, object: &Object) -> Fallible<()> {
        if object.version.is_none() {
            return Ok(());
        }
        let now = fs::metadata(self.path(object)).ok().and_then(|found| file_version(&found));
        if now == object.version { Ok(()) } else { Err(Fault::Changed) }
    }
}
