//! What tells this boot, and this root file system, from any other.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

use crate::base::digest::Digest;

/// Read once, as callers ask for each of many files.
pub fn boot_id() -> Option<String> {
    static ID: LazyLock<Option<String>> = LazyLock::new(|| {
        let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        Some(id.trim().to_owned()).filter(|id| !id.is_empty())
    });
    ID.clone()
}

/// Differs in a new container, and not after a restart.
pub fn root_identity() -> String {
    let mut digest = Digest::default();
    digest.add(nix::unistd::gethostname().unwrap_or_default().as_bytes());
    digest.add(format!("{:?}", fs::metadata("/").and_then(|root| root.created()).ok()));
    // Not every file system records that time. But an overlay's options name its own upper folder,
    // and runtimes mount `/etc/hostname` from a folder that belongs to the container.
    for mount in fs::read_to_string("/proc/self/mountinfo").unwrap_or_default().lines() {
        if let [_, _, _, source, "/" | "/etc/hostname", .., options] =
            mount.split(' ').collect::<Vec<_>>()[..]
        {
            digest.add(source).add(options);
        }
    }
    digest.finish()
}
