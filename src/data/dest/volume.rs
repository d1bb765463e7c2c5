//! What a file system says of its free space, and how far that can be believed.

use std::os::fd::AsFd;

use nix::sys::statfs::{
    EXT4_SUPER_MAGIC, FsType, OVERLAYFS_SUPER_MAGIC, TMPFS_MAGIC, XFS_SUPER_MAGIC, fstatfs,
};
use nix::sys::statvfs::fstatvfs;
use nix::unistd::geteuid;

#[derive(Debug, Clone, Copy)]
pub struct Volume {
    /// The bytes that this user can still write.
    pub free: u64,
    pub block: u64,
    kind: FsType,
}

impl Volume {
    /// `None` for a mount that reports no size.
    pub fn of(file: impl AsFd) -> Option<Self> {
        let about = fstatvfs(&file).ok().filter(|about| about.blocks() > 0)?;
        // ext4 keeps a reserve for root.
        let free = if geteuid().is_root() { about.blocks_free() } else { about.blocks_available() };
        let (block, kind) = (about.fragment_size(), fstatfs(&file).ok()?.filesystem_type());
        (block > 0).then(|| Self { free: free.saturating_mul(block), block, kind })
    }

    /// Whether no more than `free` bytes fit. Other kinds may compress, grow, or make the number up.
    pub fn is_exact(&self) -> bool {
        [EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, TMPFS_MAGIC, OVERLAYFS_SUPER_MAGIC].contains(&self.kind)
    }

    /// Whether a copy of this file may share its blocks.
    pub fn may_clone(&self, file: impl AsFd) -> bool {
        let clones = |kind| ![EXT4_SUPER_MAGIC, TMPFS_MAGIC].contains(&kind);
        clones(self.kind) && fstatfs(file).is_ok_and(|about| clones(about.filesystem_type()))
    }
}
