//! What tells this boot, and this root file system, from any other.

use std::fs;
use std::os::unix::ffi::OsStrExt;

use crate::base::digest::Digest;

pub fn boot_id() -> Option<String> {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(id.trim().to_owned()).filter(|id| !id.is_empty())
}

/// Differs in a new container, and not after a restart.
pub fn root_identity() -> String {
    let mut digest = Digest::default();
    digest.add(nix::unistd::gethostname().unwrap_or_default().as_bytes());
    digest.add(format!("{:?}", fs::metadata("/").and_then(|root| root.created()).ok()));
    // An overlay's options name its own upper folder, and runtimes mount the other file from a
    // folder of the container's. Not every file system tells when its root was born.
    for mount in fs::read_to_string("/proc/self/mountinfo").unwrap_or_default().lines() {
        if let [_, _, _, source, "/" | "/etc/hostname", .., options] =
            mount.split(' ').collect::<Vec<_>>()[..]
        {
            digest.add(source).add(options);
        }
    }
    digest.finish()
}
