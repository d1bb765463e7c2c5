//! The kinds of archive and compressor that trainit knows, but cannot unpack.

use std::path::Path;

use super::endings;

#[derive(Debug, PartialEq, Eq)]
pub struct Foreign {
    /// Completes "it is".
    pub what: &'static str,
    /// Empty where there is none that other files would not have too.
    magic: &'static [u8],
    /// What a tar is called that was packed with it.
    pub tar_endings: &'static [&'static str],
    /// What anything else is called.
    pub endings: &'static [&'static str],
    /// An archiver's file holds many files; a compressor's holds one, which may be a tar.
    pub is_archiver: bool,
}

type Endings = &'static [&'static str];

const fn archiver(what: &'static str, magic: &'static [u8], endings: Endings) -> Foreign {
    Foreign { what, magic, tar_endings: &[], endings, is_archiver: true }
}

const fn compressor(
    what: &'static str,
    magic: &'static [u8],
    tar_endings: Endings,
    endings: Endings,
) -> Foreign {
    Foreign { what, magic, tar_endings, endings, is_archiver: false }
}

static KINDS: [Foreign; 13] = [
    Foreign {
        tar_endings: &[".tar.7z"],
        ..archiver("a 7z archive", b"7z\xbc\xaf\x27\x1c", &[".7z"])
    },
    archiver("a RAR archive", b"Rar!\x1a\x07", &[".rar"]),
    archiver("a cabinet (.cab) archive", b"MSCF\0\0\0\0", &[".cab"]),
    archiver("a cpio archive", b"", &[".cpio", ".cpio.gz", ".cpio.bz2", ".cpio.xz", ".cpio.zst"]),
    archiver("an ARJ archive", b"", &[".arj"]),
    archiver("an LHA archive", b"", &[".lha", ".lzh"]),
    archiver("a ZPAQ archive", b"", &[".zpaq"]),
    compressor("packed with compress (.Z)", b"\x1f\x9d\x90", &[".tar.Z", ".taz", ".tz"], &[".Z"]),
    compressor("packed with lzip", b"LZIP\x01", &[".tar.lz"], &[".lz"]),
    compressor("packed with lzop", b"\x89LZO\0\r\n\x1a\n", &[".tar.lzo", ".tzo"], &[".lzo"]),
    compressor("packed with lrzip", b"LRZI\0", &[".tar.lrz"], &[".lrz"]),
    compressor("packed with Brotli", b"", &[".tar.br"], &[".br"]),
    compressor(
        "packed with Snappy",
        b"\xff\x06\0\0sNaPpY",
        &[".tar.sz", ".tar.snappy"],
        &[".sz", ".snappy"],
    ),
];

impl Foreign {
    pub fn of(head: &[u8]) -> Option<&'static Self> {
        KINDS.iter().find(|kind| !kind.magic.is_empty() && head.starts_with(kind.magic))
    }

    /// The kind of archive that the name promises.
    pub fn named(path: &Path) -> Option<&'static Self> {
        KINDS.iter().find(|kind| {
            endings::has(path, kind.tar_endings)
                || (kind.is_archiver && endings::has(path, kind.endings))
        })
    }

    pub fn all_tar_endings() -> impl Iterator<Item = &'static str> {
        KINDS.iter().flat_map(|kind| kind.tar_endings).copied()
    }
}
