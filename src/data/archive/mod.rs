//! Unpacks an archive into a tree of its own in the work folder.
//!
//! One thread decompresses and walks the entries without copying their content; `tree` decides
//! what each may become, and `writers` make the system calls.

mod pax;
mod tar;
pub mod treatment;
mod tree;
mod writers;
mod zip;

use std::fs::File;

use self::tree::{Target, Tree};
pub use self::writers::Share;
use self::writers::Writers;
use super::dest::Work;
use super::fault::{Fallible, Fault};
use super::format::codec::Codec;
use super::source::Item;
use super::source::input::Input;
use super::transfer::buffers::read_fully;
use super::transfer::session::Session;

pub fn unpack_tar(
    session: &Session,
    work: &Work,
    item: &Item,
    share: Share,
    codec: Option<Codec>,
    input: &mut Input,
) -> Fallible<()> {
    into_tree(work, item, share, |tree| {
        let Some(codec) = codec else {
            return tar::unpack(&mut || input.next_chunk(), tree, item.is_joined());
        };
        let mut decoder = codec.decoder(input).map_err(Fault::from_decoder)?;
        let mut next_chunk = || {
            session.check()?;
            let chunk = session.buffers.fill(|buffer| read_fully(&mut decoder, buffer));
            Ok(Some(chunk.map_err(Fault::from_decoder)?).filter(|chunk| !chunk.is_empty()))
        };
        tar::unpack(&mut next_chunk, tree, item.is_joined())
    })
}

pub fn unpack_zip(
    session: &Session,
    work: &Work,
    item: &Item,
    share: Share,
    file: &File,
) -> Fallible<()> {
    // The threads that inflate the files also write them.
    let no_writers = Share { cores: 1, ..share };
    into_tree(work, item, no_writers, |tree| zip::unpack(session, file, tree, share.cores))
}

fn into_tree(
    work: &Work,
    item: &Item,
    share: Share,
    unpack: impl FnOnce(&mut Tree) -> Fallible<()>,
) -> Fallible<()> {
    let ((root, list), source) = (work.create_tree(item)?, &item.source);
    let target = Target {
        root: &root,
        folder: item.folder(),
        options: work.options,
        early_flush: &work.early_flush,
        unsafe_entries: source.request.unsafe_entries,
        name: item.name(),
        count: &|entries, bytes| source.tally.add(entries, bytes, &source.limits),
    };
    std::thread::scope(|scope| {
        let mut tree = Tree::new(&target, list, Writers::start(scope, &root, work.options, share));
        unpack(&mut tree)?;
        tree.finish()
    })
}
