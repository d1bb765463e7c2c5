//! The limits that containers get by default and training outgrows, and how to lift them.

use std::path::Path;

use nix::sys::statvfs::{FsFlags, statvfs};

/// Container runtimes give 64 MiB unless told otherwise; data loaders need far more.
pub const SMALL_SHM: u64 = 1 << 30;
pub const SHM_REMEDY: &str =
    "use `docker run --shm-size`, or mount an emptyDir with `medium: Memory` at /dev/shm";

/// RDMA pins its buffers, and the usual limits are 64 KiB and 8 MiB.
pub const LOW_MEMLOCK: u64 = 1 << 30;
pub const MEMLOCK_REMEDY: &str =
    "use `docker run --ulimit memlock=-1`, or add the capability IPC_LOCK";

const NEARLY_FULL: u64 = 1 << 20;

/// A file system's size, in bytes.
pub struct Space {
    pub total: u64,
    pub free: u64,
}

impl Space {
    /// `None` for a read-only mount, which is always full and harms nobody by it.
    pub fn of(dir: &Path) -> Option<Self> {
        let fs = statvfs(dir).ok().filter(|fs| !fs.flags().contains(FsFlags::ST_RDONLY))?;
        let block = fs.fragment_size();
        Some(Self { total: fs.blocks() * block, free: fs.blocks_available() * block })
    }

    pub fn is_full(&self) -> bool {
        self.free < NEARLY_FULL.min(self.total / 20)
    }
}
