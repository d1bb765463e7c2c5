//! Unpacks arbitrary bytes as a tar. Nothing may land outside the root or exceed the limits, the
//! manifest must list what landed, and a plain archive must give the files that the `tar` crate reads.
#![no_main]
#![allow(dead_code, unused_imports)] // The product's files are taken whole.

#[path = "../../src/base"]
mod base {
    pub mod error;
    pub mod secret;
}
#[path = "../../src/data"]
mod data {
    pub mod archive {
        mod pax;
        pub mod tar;
        pub mod tree;
        pub mod writers;
    }
    pub mod dest {
        pub mod manifest;
    }
    pub mod fault;
    pub mod folders;
    pub mod format {
        pub mod tar_header;
    }
    pub mod names;

    // The real files of these two would bring in much of the product.
    pub mod request {
        #[derive(Clone, Copy, PartialEq)]
        pub enum UnsafeEntries {
            Refuse,
            Skip,
            KeepLinks,
        }
    }
    pub mod id {
        pub use crate::Id;
    }
}

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use data::archive::tree::{Target, Tree};
use data::archive::writers::{Share, Writers};
use data::dest::manifest::{Entry, Reader, Writer};
use data::fault::{Fallible, Fault};
use data::folders::{self, Folders, WriteOptions};
use data::names::is_bookkeeping;
use data::request::UnsafeEntries::{self, KeepLinks, Refuse, Skip};
use walkdir::WalkDir;

const MAX_ENTRIES: u64 = 32;
const MAX_BYTES: u64 = 1 << 18;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Id(pub u128);

impl Id {
    pub fn of([part]: [&[u8]; 1]) -> Self {
        Self(BuildHasherDefault::<DefaultHasher>::default().hash_one(part).into())
    }
}

impl std::fmt::Display for Id {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:x}", self.0)
    }
}

/// A mutation would hardly ever keep a header's checksum right, so each one is made right.
fn with_checksums(bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for block in bytes.as_chunks_mut::<512>().0.iter_mut().filter(|block| block[155] == b' ') {
        block[148..156].fill(b' ');
        let sum: u32 = block.iter().copied().map(u32::from).sum();
        block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
    bytes
}

fn unpack(bytes: &[u8], step: usize, unsafe_entries: UnsafeEntries, outer: &Path) -> Fallible<()> {
    let (root, sums) = (folders::open(&outer.join("root")).unwrap(), Cell::new((0, 0u64)));
    let count = |entries, bytes| {
        sums.update(|sums| (sums.0 + entries, sums.1.saturating_add(bytes)));
        let is_within = sums.get().0 <= MAX_ENTRIES && sums.get().1 <= MAX_BYTES;
        is_within.then_some(()).ok_or(Fault::data("too much"))
    };
    let options = WriteOptions { umask: 0o022, is_root: false, flush: false };
    let (folder, name) = (Path::new(""), String::new());
    let target = Target { root: &root, folder, options, unsafe_entries, name, count: &count };
    let list = Writer::new(fs::File::create(outer.join("list")).unwrap())?;
    let mut chunks = bytes.chunks(step).map(Bytes::copy_from_slice);
    std::thread::scope(|scope| {
        let writers = Writers::start(scope, &root, options, Share { cores: 1, peers: 1 });
        let mut tree = Tree::new(&target, list, writers);
        data::archive::tar::unpack(&mut || Ok(chunks.next()), &mut tree, false)?;
        tree.finish()
    })
}

fn check_tree(outer: &Path, unsafe_entries: UnsafeEntries) {
    let root = outer.join("root");
    let (mut list, mut listed) =
        (Reader::open(&folders::open(outer).unwrap(), "list").unwrap(), HashMap::new());
    while let Some((_, entry, path)) = list.next_entry().unwrap() {
        listed.insert(path, entry);
    }
    let (dir, mut sizes) = (folders::open(&root).unwrap(), HashMap::new());
    for entry in WalkDir::new(&root).min_depth(1) {
        let path = entry.unwrap().into_path();
        let name = path.strip_prefix(&root).unwrap();
        assert!(!is_bookkeeping(name), "{name:?} is one of trainit's own names");
        let found = Entry::at(&mut Folders::new(&dir), name).unwrap().unwrap();
        let is_listed = listed.get(name).is_some_and(|entry| entry.has_shape_of(found));
        assert!(is_listed || found.is_folder(), "{name:?} is {found:?}, in {listed:?}");
        let Ok(metadata) = path.symlink_metadata() else { continue };
        if metadata.is_file() {
            assert_eq!(metadata.mode() & 0o6000, 0, "{name:?} is setuid or setgid");
            sizes.insert(metadata.ino(), metadata.len());
        } else if let Some(real) = path.canonicalize().ok().filter(|_| unsafe_entries != KeepLinks)
        {
            assert!(real.starts_with(&root), "{name:?} leads to {real:?}");
        }
    }
    assert!(listed.len() as u64 <= MAX_ENTRIES && sizes.values().sum::<u64>() <= MAX_BYTES);
}

/// The crate's reading, for archives on which all tars agree: files and folders, with long names of
/// one kind, and no extended header that says more than a name and times.
fn files_by_the_crate(bytes: &[u8]) -> Option<HashMap<PathBuf, Vec<u8>>> {
    let archive = || {
        let mut archive = tar::Archive::new(bytes);
        archive.set_ignore_zeros(true);
        archive
    };
    let mut extension = None;
    for entry in archive().entries().ok()?.raw(true) {
        let mut entry = entry.ok()?;
        let (kind, size) = (entry.header().entry_type().as_byte(), entry.size());
        let mut text = Vec::new();
        entry.read_to_end(&mut text).ok()?;
        let is_plain = match kind {
            b'0' | b'S' => true,
            b'5' => size == 0,
            b'L' => text.split_last().is_some_and(|(&end, name)| end == 0 && !name.contains(&0)),
            b'x' => {
                let mut keys = HashSet::from(["path", "mtime", "atime", "ctime"]);
                tar::PaxExtensions::new(&text).all(|record| {
                    record.is_ok_and(|it| {
                        it.key().is_ok_and(|key| keys.remove(key)) && !it.value_bytes().is_empty()
                    })
                })
            }
            _ => false,
        };
        (is_plain && (!b"Lx".contains(&kind) || *extension.get_or_insert(kind) == kind))
            .then_some(())?;
    }
    let mut files = HashMap::new();
    for entry in archive().entries().ok()? {
        let mut entry = entry.ok()?;
        let kind = entry.header().entry_type();
        if !kind.is_dir() {
            // The crate hands on an extension in a header of the old kind as if it were a file.
            ((kind.is_file() || kind.is_gnu_sparse()) && !entry.path_bytes().ends_with(b"/"))
                .then_some(())?;
            let path = entry.path().ok()?;
            let path =
                path.components().filter(|part| matches!(part, Component::Normal(_))).collect();
            let mut content = Vec::new();
            entry.by_ref().take(MAX_BYTES).read_to_end(&mut content).ok()?;
            files.insert(path, content);
        }
    }
    Some(files)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choice, bytes)) = input.split_last() else { return };
    let (bytes, choice) = (with_checksums(bytes), usize::from(choice));
    let unsafe_entries = [Refuse, Skip, KeepLinks][choice % 3];
    let scratch = tempfile::tempdir().unwrap();
    let outer = scratch.path().canonicalize().unwrap();
    fs::create_dir(outer.join("root")).unwrap();
    fs::write(outer.join("outside"), "mine").unwrap();

    let unpacked = unpack(&bytes, [4096, 512, 100][choice / 3 % 3], unsafe_entries, &outer);
    assert_eq!(fs::read_dir(&outer).unwrap().count(), 3, "something landed beside the root");
    let outside = outer.join("outside");
    assert_eq!(
        (fs::read(&outside).unwrap(), outside.metadata().unwrap().nlink()),
        ("mine".into(), 1)
    );
    if unpacked.is_ok() {
        check_tree(&outer, unsafe_entries);
        let files = files_by_the_crate(&bytes).into_iter().flatten();
        for (path, content) in files.filter(|(path, _)| path != "" && !is_bookkeeping(path)) {
            let ours = fs::read(outer.join("root").join(&path));
            // A file's mode may keep its owner from reading it.
            let is_closed = ours.as_ref().is_err_and(|it| it.raw_os_error() == Some(libc::EACCES));
            assert!(is_closed || ours.ok() == Some(content), "{path:?} differs");
        }
    }
});
