//! Reads a folder that is to be uploaded.

use std::collections::HashSet;
use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::markers;
use super::messages::{Entry, name_of};
use crate::base::digest::Digest;
use crate::data::fault::{Fallible, Fault, OnDisk};
use crate::data::folders::{Time, moment, moment_of, same_bytes};
use crate::data::store::sink::Outgoing;
use crate::data::store::{Kind, Object, local};

/// The kernel dates files by a clock that moves in steps of up to 10 ms.
const CLOCK_STEP: Duration = Duration::from_millis(12);
const LONGEST_POINTER: u64 = 1024;

#[derive(Default)]
pub struct Contents {
    pub files: Vec<Entry>,
    pub folders: Vec<(PathBuf, Time)>,
    pub unread: Vec<(PathBuf, Fault)>,
}

/// The files that a folder held before the command started, by a hash of name, size and time.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Baseline(Arc<HashSet<u64>>);

impl Baseline {
    pub fn of(dir: &Path, store: Option<&Path>) -> Self {
        let objects = walk(dir, store, &mut |_, _| Ok(())).unwrap_or_default();
        Self(Arc::new(objects.iter().map(Self::key).collect()))
    }

    fn key(file: &Object) -> u64 {
        let state = (&file.name, file.size, file.time.map(moment_of));
        BuildHasherDefault::<DefaultHasher>::default().hash_one(state)
    }
}

fn walk(
    dir: &Path,
    store: Option<&Path>,
    unreadable: &mut dyn FnMut(&Path, Fault) -> Fallible<()>,
) -> Fallible<Vec<Object>> {
    match dir.is_dir() {
        true => local::walk(dir, store, local::Links::Follow, unreadable),
        false => local::single(dir).map(|file| vec![file]),
    }
}

/// What the names of an output's files are relative to: an output may be one file.
pub fn root(dir: &Path) -> &Path {
    if dir.is_dir() { dir } else { dir.parent().unwrap_or(Path::new("")) }
}

/// Everything in `dir` but `store`. With `only_outside`, just what links and mounts lead out to.
pub fn list(dir: &Path, store: Option<&Path>, before: &Baseline, only_outside: bool) -> Contents {
    let (mut contents, root) = (Contents::default(), root(dir));
    let mut note = |name: &Path, fault| {
        contents.unread.push((name.to_owned(), fault));
        Ok(())
    };
    let objects = walk(dir, store, &mut note).unwrap_or_else(|fault| {
        contents.unread.push((PathBuf::new(), fault));
        Vec::new()
    });
    let home = root.canonicalize().ok().zip(fs::metadata(root).ok()).filter(|_| only_outside);
    for object in objects {
        let is_fresh = !before.0.contains(&Baseline::key(&object));
        let Object { name, kind, size, time, .. } = object;
        let (path, time) = (root.join(&name), time.unwrap_or_default());
        if kind == Kind::Folder {
            contents.folders.push((name, time));
            continue;
        }
        let is_inside = home.as_ref().is_some_and(|(home, top)| {
            fs::metadata(&path).is_ok_and(|found| found.dev() == top.dev())
                && path.canonicalize().is_ok_and(|real| real.starts_with(home))
        });
        if !is_inside {
            contents.files.push(Entry {
                name: name_of(&name),
                size: size.unwrap_or(0),
                time: moment_of(time),
                is_fresh,
                points_to: pointer_text(&path),
            });
        }
    }
    contents
}

/// The last name on the first line, which TensorFlow writes as `key: "folder/name"`.
fn pointer_text(path: &Path) -> Option<String> {
    path.file_name()?.to_str().filter(|name| markers::is_pointer(name))?;
    let text = io::read_to_string(File::open(path).ok()?.take(LONGEST_POINTER)).ok()?;
    let name = text.lines().next()?.split(['"', '/']).rfind(|part| !part.trim().is_empty())?;
    Some(name_of(Path::new(name.trim())))
}

pub fn hash(path: &Path) -> Option<String> {
    let mut digest = Digest::default();
    digest.add_reader(File::open(path).ok()?).ok()?;
    Some(format!("{:x}", digest.number()))
}

/// Opens a file once any further write is sure to change its date.
pub async fn open(path: &Path) -> Fallible<Arc<Outgoing>> {
    let found = fs::metadata(path).reading(path)?;
    let changed = moment_of(Time { seconds: found.ctime(), nanos: found.ctime_nsec() as u32 });
    let is_recent = moment(SystemTime::now()).abs_diff(changed) < CLOCK_STEP.as_nanos() as u64;
    let file = Outgoing::open(path);
    if is_recent {
        tokio::time::sleep(CLOCK_STEP).await;
    }
    file
}

/// A log that something still appends to never holds still. This is a copy of it as it stood, if
/// the file has only grown meanwhile. Blocks.
pub fn as_it_stood(file: &Outgoing) -> Fallible<Arc<Outgoing>> {
    let copy = tempfile::NamedTempFile::new().writing(std::env::temp_dir())?;
    let start = || File::open(&file.path).map(|opened| opened.take(file.size)).reading(&file.path);
    io::copy(&mut start()?, &mut copy.as_file()).writing(copy.path())?;
    let has_grown = file.file.read_at(&mut [0], file.size).reading(&file.path)? == 1;
    if !has_grown || !same_bytes(Ok(start()?), Ok(copy.reopen().reading(copy.path())?)) {
        return Err(Fault::Changed);
    }
    let held = copy.reopen().reading(copy.path())?;
    file.time.stamp(&held);
    crate::data::folders::set_mode(&held, file.mode);
    // Unlinking changes the copy's status, so it comes before the copy is described.
    drop(copy);
    Outgoing::of(held, &file.path)
}
