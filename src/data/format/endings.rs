//! What a file's name promises. Case does not matter.

use std::path::Path;

pub const COMPRESSED_TAR: &[&str] = &[
    ".tar.gz",
    ".tgz",
    ".tar.zst",
    ".tar.zstd",
    ".tzst",
    ".tar.bz2",
    ".tbz2",
    ".tbz",
    ".tar.xz",
    ".txz",
];
/// These have ids of their own, since version 0.1.0 staged them packed.
pub const LZ_TAR: &[&str] = &[".tar.lz4", ".tlz4", ".tar.lzma", ".tlz"];
pub const TAR: &[&str] = &[".tar"];
pub const ZIP: &[&str] = &[".zip"];

pub fn ends_with(name: &[u8], ending: &str) -> bool {
    let start = name.len().checked_sub(ending.len());
    start.is_some_and(|start| name[start..].eq_ignore_ascii_case(ending.as_bytes()))
}

/// Whether the name has one of the endings, and means it.
pub fn has(path: &Path, endings: &[&str]) -> bool {
    let name = path.as_os_str().as_encoded_bytes();
    endings.iter().any(|ending| ends_with(name, ending)) && !is_misnomer(path)
}

pub fn is_compressed_tar(path: &Path) -> bool {
    has(path, COMPRESSED_TAR) || has(path, LZ_TAR)
}

/// macOS leaves `._NAME` beside a file, and PyTorch's examples call checkpoints `.pth.tar`.
pub fn is_misnomer(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.starts_with(b"._") || ends_with(name, ".pth.tar") || ends_with(name, ".pt.tar")
}
