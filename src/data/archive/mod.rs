//! Unpacks an archive into a tree of its own in the work folder.
//!
//! One thread decompresses and walks the entries without copying their content; `tree` decides
//! what each may become, and `writers` make the system calls.

mod pax;
mod stream;
mod tar;
pub mod treatment;
mod tree;
pub mod writers;
mod zip;

use std::fs::File;

use self::stream::Stream;
use self::tree::Tree;
use self::writers::Writers;
use super::dest::Work;
use super::fault::Fallible;
use super::format::codec::Codec;
use super::source::Item;
use super::source::input::Input;
use super::transfer::session::Session;

/// How much of the machine one archive may use.
#[derive(Debug, Clone, Copy)]
pub struct Share {
    pub cores: usize,
    /// How many archives are unpacked at the same time.
    pub peers: usize,
}

pub fn unpack_tar(
    session: &Session,
    work: &Work,
    item: &Item,
    share: Share,
    codec: Option<Codec>,
    input: &mut Input,
) -> Fallible<()> {
    let (root, list) = work.create_tree(item)?;
    let mut stream = Stream::new(session, codec, input)?;
    std::thread::scope(|scope| {
        let writers = Writers::start(scope, &root, work.manner, share);
        let mut tree = Tree::new(&root, item, work.manner, list, writers);
        tar::unpack(&mut stream, &mut tree, item.is_joined())?;
        tree.finish()
    })
}

pub fn unpack_zip(
    session: &Session,
    work: &Work,
    item: &Item,
    share: Share,
    file: &File,
) -> Fallible<()> {
    let (root, list) = work.create_tree(item)?;
    let mut tree = Tree::new(&root, item, work.manner, list, Writers::inline(&root, work.manner));
    zip::unpack(session, file, &mut tree, share.cores)?;
    tree.finish()
}
