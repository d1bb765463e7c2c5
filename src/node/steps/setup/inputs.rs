//! The content of a step's `inputs`.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::base::digest::Digest;
use crate::base::error::{Context, Result};

pub fn add(digest: &mut Digest, dir: &Path, inputs: &[PathBuf]) -> Result<()> {
    inputs.iter().try_for_each(|input| {
        let doing = format!("cannot read the setup input {}", input.display());
        digest.add(input.as_os_str().as_bytes());
        add_tree(digest, &dir.join(input), true).or_infrastructure(doing)
    })
}

/// Files count by content, because a copy or a checkout changes times without changing anything.
fn add_tree(digest: &mut Digest, path: &Path, follow_link: bool) -> io::Result<()> {
    let metadata = if follow_link { path.metadata() } else { path.symlink_metadata() };
    let kind = match metadata {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        metadata => metadata?.file_type(),
    };
    if kind.is_file() {
        digest.add("file").add_reader(File::open(path)?)?;
    } else if kind.is_symlink() {
        digest.add("link").add(fs::read_link(path)?.as_os_str().as_bytes());
    } else if kind.is_dir() {
        let names = fs::read_dir(path)?.map(|entry| entry.map(|entry| entry.file_name()));
        let mut names = names.collect::<io::Result<Vec<_>>>()?;
        names.retain(|name| !is_incidental(name.as_bytes()));
        names.sort();
        digest.add("folder").add(names.len().to_le_bytes());
        for name in names {
            add_tree(digest.add(name.as_bytes()), &path.join(&name), false)?;
        }
    }
    Ok(())
}

/// Names that change without the sources changing.
pub fn is_incidental(name: &[u8]) -> bool {
    name.starts_with(b".trainit") || name == b".git" || name == b"__pycache__"
}
