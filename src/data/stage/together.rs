//! Downloads a source's objects together with the job's other nodes.

use std::cell::Cell;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use nix::fcntl::AT_FDCWD;

use super::download;
use crate::data::dest::Work;
use crate::data::fault::{Fallible, Fault};
use crate::data::folders::open_file;
use crate::data::id::Id;
use crate::data::share::{Files, Shared, Sharing};
use crate::data::source::{Item, Source};
use crate::data::store::Object;
use crate::data::transfer::Session;

struct Missing {
    source: Arc<Source>,
    /// One for each object.
    parts: Vec<Item>,
    work: Arc<Work>,
}

/// The other nodes, until bytes from them have failed a check.
pub struct Others<'a> {
    sharing: Cell<Option<&'a Sharing>>,
    are_suspected: Cell<bool>,
}

impl<'a> Others<'a> {
    pub fn new(sharing: Option<&'a Sharing>) -> Self {
        Self { sharing: sharing.into(), are_suspected: false.into() }
    }

    /// `items` are what this node lacks of one source. Returns how many bytes came from others.
    pub fn download(&self, session: &Session, work: &Arc<Work>, items: Vec<Item>) -> Fallible<u64> {
        let joined = self.sharing.get().map(|sharing| join(session, sharing, work, &items));
        let shared = joined.transpose()?.flatten();
        let result = download::run(session, work, items);
        let bytes = shared.as_ref().map_or(0, Shared::bytes_from_peers);
        if let Some(shared) = shared.filter(|_| result.as_ref().is_err_and(Fault::is_about_data)) {
            shared.withdraw();
            self.sharing.set(None);
            self.are_suspected.set(bytes > 0);
        }
        result.map(|()| bytes)
    }

    /// Whether another node may be to blame for the last failure, and not the source.
    pub fn are_suspected(&self) -> bool {
        self.are_suspected.take()
    }
}

/// `None` if this node is to fetch them alone.
fn join(
    session: &Session,
    sharing: &Sharing,
    work: &Arc<Work>,
    items: &[Item],
) -> Fallible<Option<Shared>> {
    let Some(source) = items.first().map(|item| &item.source) else { return Ok(None) };
    // No two nodes have the same shard.
    let is_whole = source.request.shard.is_none_or(|shard| shard.count == 1);
    let Some(tap) = source.tap.as_ref().filter(|_| sharing.is_on() && is_whole) else {
        return Ok(None);
    };
    let (session, dest) = (session.with_env(&source.request.env)?, &source.request.dest);
    let parts = items.iter().flat_map(Item::parts).filter(|it| is_shareable(it.object())).collect();
    let files = Missing { source: source.clone(), parts, work: work.clone() };
    let joined = sharing.join(&session, source.id, tap, Box::new(files), dest);
    joined.map_err(|fault| fault.context(&source.name))
}

fn is_shareable(object: &Object) -> bool {
    object.ranged && object.version.is_some() && object.size > Some(0)
}

impl Files for Missing {
    fn count(&self) -> usize {
        self.parts.len()
    }

    fn object(&self, index: usize) -> &Object {
        self.parts[index].object()
    }

    fn key(&self, object: &Object) -> Option<Id> {
        let (source, size) = (self.source.id.0.to_le_bytes(), object.size?.to_le_bytes());
        let (name, version) = (object.name.as_os_str().as_bytes(), object.version.as_ref()?);
        Some(Id::of([&source[..], name, version.as_bytes(), &size]))
    }

    fn open(&self, index: usize) -> Option<File> {
        // An encoded object lands decoded.
        let item = Some(&self.parts[index]).filter(|item| !item.comes_in_order())?;
        let published = || self.source.request.dest.join(&item.object().name);
        self.work.open_download(item).or_else(|| open_file(AT_FDCWD, &published()))
    }
}
