//! Decides what each entry of an archive becomes. Symbolic links are made last, so nothing is ever
//! written through one.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use cap_std::fs::Dir;
use tracing::warn;

use super::writers::{Op, Writers};
use crate::base::error::Error;
use crate::data::dest::EarlyFlush;
use crate::data::dest::manifest::{self, Entry};
use crate::data::fault::{Fallible, Fault, OnDisk, shown};
use crate::data::folders::{Folders, Time, WriteOptions, replacing};
use crate::data::names;
use crate::data::request::UnsafeEntries;

const LONGEST_NAME: usize = 4096;
const DEEPEST_NAME: usize = 200;
/// The kernel's own limit.
const MOST_LINKS_IN_A_NAME: usize = 40;
/// Bounds the memory for hard links that wait for their targets to be written.
const MOST_WAITING_LINKS: usize = 4096;

/// Where one archive is unpacked to, and under which rules.
pub struct Target<'a> {
    pub root: &'a Dir,
    /// The folder below `root` that the entries land in.
    pub folder: &'a Path,
    pub options: WriteOptions,
    pub early_flush: &'a EarlyFlush,
    pub unsafe_entries: UnsafeEntries,
    /// The archive's name, for warnings.
    pub name: String,
    /// Adds entries and bytes to what the source has unpacked, and fails above its limits.
    pub count: &'a dyn Fn(u64, u64) -> Fallible<()>,
}

pub struct Tree<'a> {
    pub target: &'a Target<'a>,
    pub writers: Writers<'a>,
    list: manifest::Writer,
    symlinks: HashMap<PathBuf, (PathBuf, Time)>,
    /// The last folder that was found not to lie behind a link.
    clear_folder: Option<PathBuf>,
    hard_links: Vec<(PathBuf, PathBuf)>,
    /// Both ends of every waiting hard link.
    hard_linked: HashSet<PathBuf>,
}

impl<'a> Tree<'a> {
    pub fn new(target: &'a Target<'a>, list: manifest::Writer, writers: Writers<'a>) -> Self {
        let (symlinks, clear_folder, hard_links, hard_linked) = Default::default();
        Self { target, writers, list, symlinks, clear_folder, hard_links, hard_linked }
    }

    pub fn count(&self, entries: u64, bytes: u64) -> Fallible<()> {
        (self.target.count)(entries, bytes)
    }

    /// Where to write the file, unless it is to be left out.
    pub fn file(&mut self, name: &[u8], size: u64, time: Time) -> Fallible<Option<PathBuf>> {
        let Some(path) = self.place(name)? else { return Ok(None) };
        self.list.entry(Entry::file(size, time), &path)?;
        Ok(Some(path))
    }

    pub fn folder(&mut self, name: &[u8], mode: u32, time: Time) -> Fallible<()> {
        let Some(path) = self.place(name)? else { return Ok(()) };
        // Its mode and time are set once everything is in place.
        self.list.entry(Entry::Folder(Some((self.target.options.mode(mode), time))), &path)?;
        self.writers.push(Op::Folder(path))
    }

    pub fn symlink(&mut self, name: &[u8], target: &[u8], time: Time) -> Fallible<()> {
        let Some(path) = self.place(name)? else { return Ok(()) };
        if target.is_empty() || target.len() >= LONGEST_NAME || target.contains(&0) {
            return Err(Fault::corrupt(format!("the link {} has no usable target", shown(&path))));
        }
        self.add_symlink(path, as_path(target).to_owned(), time)
    }

    pub fn hard_link(&mut self, name: &[u8], target: &[u8]) -> Fallible<()> {
        let target = self.locate(target)?;
        let Some((path, target)) = self.locate(name)?.zip(target).filter(|(a, b)| a != b) else {
            return Ok(());
        };
        self.displace(&path)?;
        if let Some((target, time)) = self.symlinks.get(&target).cloned() {
            return self.add_symlink(path, target, time);
        }
        self.hard_linked.extend([path.clone(), target.clone()]);
        self.hard_links.push((path, target));
        if self.hard_links.len() >= MOST_WAITING_LINKS { self.make_hard_links() } else { Ok(()) }
    }

    pub fn device(&mut self, name: &[u8]) -> Fallible<()> {
        self.unsafe_entry(format!("{} is a device or a pipe", shown(as_path(name))))
    }

    pub fn finish(mut self) -> Fallible<()> {
        self.make_hard_links()?;
        let root = self.target.root;
        let mut symlinks: Vec<_> = self.symlinks.iter().collect();
        symlinks.sort_unstable_by_key(|&(path, _)| path);
        // All are checked before any link exists, so that every folder is a real one.
        let mut safe = Vec::with_capacity(symlinks.len());
        for (path, (target, time)) in symlinks {
            let is_folder = |path: &Path| root.is_dir(path) && !self.symlinks.contains_key(path);
            if self.allows_link(path, target, is_folder)? {
                safe.push((path, target, time));
            }
        }
        let mut folders = Folders::new(root);
        for (path, target, time) in safe {
            let (folder, name) = folders.make_parent(path).writing(path)?;
            replacing(folder, name, || folder.symlink_contents(target, name)).writing(path)?;
            time.stamp_name(folder, name);
            self.list.entry(Entry::link(target), path)?;
        }
        self.list.finish().map(drop)
    }

    fn unsafe_entry(&self, what: String) -> Fallible<()> {
        if self.target.unsafe_entries == UnsafeEntries::Skip {
            warn!("{}: {what}; skipped", self.target.name);
            return Ok(());
        }
        let hint = "repack the archive without it, or see the setting `unsafe-entries`";
        Err(Error::data(what).hint(hint).into())
    }

    fn allows_link(
        &self,
        path: &Path,
        target: &Path,
        is_folder: impl Fn(&Path) -> bool,
    ) -> Fallible<bool> {
        if self.target.unsafe_entries == UnsafeEntries::KeepLinks
            || names::link_target(path, target, is_folder).is_some()
        {
            return Ok(true);
        }
        let (path, target) = (shown(path), shown(target));
        self.unsafe_entry(format!("the link {path} points outside the destination, to {target}"))?;
        Ok(false)
    }

    fn add_symlink(&mut self, path: PathBuf, target: PathBuf, time: Time) -> Fallible<()> {
        if self.allows_link(&path, &target, |_| true)? {
            self.clear_folder = None;
            self.symlinks.insert(path, (target, time));
        }
        Ok(())
    }

    /// Locates an entry, which replaces any earlier one of its name.
    fn place(&mut self, name: &[u8]) -> Fallible<Option<PathBuf>> {
        let path = self.locate(name)?;
        path.iter().try_for_each(|path| self.displace(path))?;
        Ok(path)
    }

    fn displace(&mut self, path: &Path) -> Fallible<()> {
        if !self.symlinks.is_empty() {
            self.symlinks.remove(path);
        }
        if self.hard_linked.contains(path) { self.make_hard_links() } else { Ok(()) }
    }

    /// The entry's path below the root, or `None` for one that is left out.
    fn locate(&mut self, name: &[u8]) -> Fallible<Option<PathBuf>> {
        let (bytes, name) = (name, as_path(name));
        if bytes.len() > LONGEST_NAME || bytes.contains(&0) {
            let message = format!("the name {} is too long or holds a NUL", shown(name));
            return Err(Fault::data(message));
        }
        let mut path = self.target.folder.to_owned();
        path.reserve(bytes.len() + 1);
        let mut depth = 0;
        for part in name.components() {
            match part {
                Component::Normal(part) => {
                    path.push(part);
                    depth += 1;
                }
                Component::CurDir => {}
                _ if self.target.unsafe_entries == UnsafeEntries::Skip => {}
                _ => self.unsafe_entry(format!("{} lies outside the destination", shown(name)))?,
            }
        }
        if depth > DEEPEST_NAME {
            let message = format!("{} is over {DEEPEST_NAME} folders deep", shown(name));
            return Err(Fault::data(message));
        }
        // An archive does not set the mode and time of the destination itself.
        if depth == 0 {
            return Ok(None);
        }
        Ok(Some(self.follow_links(path)?).filter(|path| !names::is_bookkeeping(path)))
    }

    /// An entry may be named through an earlier link to a folder.
    fn follow_links(&mut self, mut path: PathBuf) -> Fallible<PathBuf> {
        if self.symlinks.is_empty() || path.parent() == self.clear_folder.as_deref() {
            return Ok(path);
        }
        for _ in 0..MOST_LINKS_IN_A_NAME {
            let link =
                path.ancestors().skip(1).find_map(|folder| self.symlinks.get_key_value(folder));
            let Some((link, (target, _))) = link else {
                self.clear_folder = path.parent().map(Path::to_owned);
                return Ok(path);
            };
            let real =
                names::link_target(link, target, |_| false).zip(path.strip_prefix(link).ok());
            let Some((folder, rest)) = real else { break };
            path = folder.join(rest);
        }
        let why = "lies behind a link that loops or leads outside the destination";
        Err(Fault::data(format!("{} {why}", shown(&path))))
    }

    fn make_hard_links(&mut self) -> Fallible<()> {
        self.writers.wait()?;
        self.hard_linked.clear();
        let (mut from, mut to) = (Folders::new(self.target.root), Folders::new(self.target.root));
        for (path, target) in std::mem::take(&mut self.hard_links) {
            let found =
                from.find_parent(&target).ok().filter(|(folder, name)| folder.is_file(name));
            let Some((from, old_name)) = found else {
                let (path, target) = (shown(&path), shown(&target));
                let what =
                    format!("the hard link {path} names {target}, which is no file in the archive");
                self.unsafe_entry(what)?;
                continue;
            };
            let (to, name) = to.make_parent(&path).writing(&path)?;
            replacing(to, name, || from.hard_link(old_name, to, name)).writing(&path)?;
            self.list.entry(Entry::of(to, name).writing(&path)?, &path)?;
        }
        Ok(())
    }
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}
