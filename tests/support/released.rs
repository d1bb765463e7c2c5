//! How trainit 0.1.0 names what it stores. Where a name depends on the machine, a test works it out
//! with these, and so does not follow a change in the product.

use std::fs;
use std::os::unix::ffi::OsStrExt;

use ring::digest::{Context, SHA256};

/// The first `length` bytes of a digest over the parts, in hexadecimal.
pub fn digest(length: usize, parts: &[&str]) -> String {
    let mut context = Context::new(&SHA256);
    for part in parts {
        context.update(&part.len().to_le_bytes());
        context.update(part.as_bytes());
    }
    hex::encode(&context.finish().as_ref()[..length])
}

/// The name of this machine among those that run set-up steps in one folder.
pub fn machine() -> String {
    let host = nix::unistd::gethostname().unwrap();
    let born = format!("{:?}", fs::metadata("/").and_then(|root| root.created()).ok());
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
    let mut parts = vec![str::from_utf8(host.as_bytes()).unwrap(), &born];
    for mount in mounts.lines() {
        if let [_, _, _, source, "/" | "/etc/hostname", .., options] =
            mount.split(' ').collect::<Vec<_>>()[..]
        {
            parts.extend([source, options]);
        }
    }
    digest(12, &parts)
}

/// The name of the file that tells which set-up steps have run.
pub fn setup_record(machine: &str, scope: &str) -> String {
    digest(12, &[machine, scope]) + ".json"
}
