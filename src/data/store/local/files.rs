//! Walks and describes local files.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tracing::warn;

use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault, OnDisk, shown};
use crate::data::folders::Time;
use crate::data::names;
use crate::data::store::object::{Kind, Object, file_version};

/// What a file system keeps at its top, for root alone.
const LOST_AND_FOUND: &str = "lost+found";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Links {
    /// Links within the folder stay links; the others are copied as what they point to.
    KeepInner,
    Follow,
}

pub fn describe(name: PathBuf, found: &Metadata) -> Object {
    Object {
        name,
        size: found.is_file().then_some(found.len()),
        version: file_version(found),
        mode: (found.is_file() || found.is_dir()).then_some(found.mode()),
        time: Some(Time { seconds: found.mtime(), nanos: found.mtime_nsec() as u32 }),
        ..Object::default()
    }
}

/// A file, or a pipe.
pub fn single(path: &Path) -> Fallible<Object> {
    Ok(describe(path.file_name().unwrap_or_default().into(), &fs::metadata(path).reading(path)?))
}

/// Everything below `root` but `dest`, the folder that it is being copied to. `unreadable` hears
/// of each entry that cannot be read, and may end the walk.
pub fn walk(
    root: &Path,
    dest: Option<&Path>,
    links: Links,
    unreadable: &mut dyn FnMut(&Path, Fault) -> Fallible<()>,
) -> Fallible<Vec<Object>> {
    let identity = |found: &Metadata| (found.dev(), found.ino());
    let dest = dest.and_then(|dest| fs::metadata(dest).ok()).map(|found| identity(&found));
    let top = identity(&fs::metadata(root).reading(root)?);
    if dest == Some(top) {
        let error = Error::settings("the source and the destination are the same folder");
        return Err(error.hint("choose another destination, or use the folder where it is").into());
    }
    let (base, mut objects) = (std::sync::Arc::<str>::from("./"), Vec::new());
    // Each folder still to read, the folders that lead to it, and how to treat links in it.
    let mut folders = vec![(PathBuf::new(), vec![top], links)];
    while let Some((folder, trail, links)) = folders.pop() {
        let place = root.join(&folder);
        let entries = fs::read_dir(&place).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let entries = match entries.reading(&place) {
            Ok(entries) => entries,
            Err(fault) => unreadable(&folder, fault).map(|()| Vec::new())?,
        };
        for entry in entries {
            let (name, path) = (folder.join(entry.file_name()), entry.path());
            if names::is_bookkeeping(&name) || (name.ends_with(LOST_AND_FOUND) && path.is_dir()) {
                continue;
            }
            let own = match entry.metadata() {
                Ok(own) => own,
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                Err(error) => {
                    Err(error).reading(&path).or_else(|fault| unreadable(&name, fault))?;
                    continue;
                }
            };
            let (found, links) = if own.is_symlink() {
                let target = fs::read_link(&path).reading(&path)?;
                if links == Links::KeepInner
                    && names::link_target(&name, &target, |_| false).is_some()
                {
                    let version = Some(format!("link {}", target.display()));
                    let kind = Kind::Link(target);
                    objects.push(Object { kind, version, ..describe(name, &own) });
                    continue;
                }
                match fs::metadata(&path) {
                    Err(error) if !leads_nowhere(&error) => {
                        Err(error).reading(&path).or_else(|fault| unreadable(&name, fault))?;
                        continue;
                    }
                    target => (target.unwrap_or(own), Links::Follow),
                }
            } else {
                (own, links)
            };
            let object = Object { base: base.clone(), ..describe(name, &found) };
            if found.is_file() {
                objects.push(object);
            } else if !found.is_dir() || trail.contains(&identity(&found)) {
                let path = shown(&path);
                warn!("{path} is left out: it is a special file, or a link that dangles or loops");
            } else if Some(identity(&found)) != dest {
                let trail = [&trail[..], &[identity(&found)]].concat();
                folders.push((object.name.clone(), trail, links));
                let version = Some(format!("folder {:o}", found.mode()));
                objects.push(Object { kind: Kind::Folder, version, ..object });
            }
        }
    }
    Ok(objects)
}

fn leads_nowhere(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP))
}
