//! Moves out of the way what exists nowhere else: a staged file that was changed, or the user's own.

use std::io;
use std::path::{Path, PathBuf};

use cap_std::fs::{Dir, MetadataExt};
use tracing::warn;

use super::destination::Dest;
use super::state::{ASIDE, same_volume};
use super::usage::in_use;
use crate::data::fault::{Fallible, OnDisk, shown};
use crate::data::folders::{Folders, make_folder, move_file, open_folder, set_mode};
use crate::data::names::now_as_name;

const MOST_NAMED: usize = 10;

pub struct SetAside<'a> {
    dest: &'a Dest<'a>,
    /// A folder of this run's own, made when it is first needed.
    folder: Option<(Dir, PathBuf)>,
    count: usize,
}

impl<'a> SetAside<'a> {
    pub fn new(dest: &'a Dest<'a>) -> Self {
        Self { dest, folder: None, count: 0 }
    }

    /// `why` ends the sentence that starts with the file's name.
    pub fn take(&mut self, path: &Path, why: &str) -> Fallible<()> {
        self.refuse_if_outsiders_use(path)?;
        let is_free = |(folder, _): &(Dir, _)| {
            let found =
                Folders::new(folder).make_parent(path).map(|(at, name)| at.symlink_metadata(name));
            matches!(found, Ok(Err(_)))
        };
        let folder = self.folder.take().filter(is_free).map_or_else(|| self.new_folder(), Ok);
        let (folder, place) = self.folder.insert(folder.writing(self.dest.state.path(ASIDE))?);
        let (old, new) = (self.dest.path.join(path), place.join(path));
        let (mut from, mut to) = (Folders::new(&self.dest.dir), Folders::new(folder));
        let (from, name) = from.find_parent(path).writing(&old)?;
        to.make_parent(path).and_then(|(to, _)| move_file(from, name, to, name)).writing(&new)?;
        self.count += 1;
        if self.count <= MOST_NAMED {
            warn!("{} {why}; it is set aside as {}", shown(&old), shown(&new));
        }
        Ok(())
    }

    /// What this manifest does not list may be the data of a job that has other state files.
    fn refuse_if_outsiders_use(&self, path: &Path) -> Fallible<()> {
        let root = self.dest.path.canonicalize().reading(&self.dest.path)?;
        let outer = root.ancestors().skip(1).take_while(|outer| same_volume(&root, outer));
        let inner = path.ancestors().map(|inner| root.join(inner));
        match inner.chain(outer.map(Path::to_owned)).any(|at| self.dest.usage.has_outsider(&at)) {
            true => Err(in_use(self.dest.path.join(path).display())),
            false => Ok(()),
        }
    }

    fn new_folder(&self) -> io::Result<(Dir, PathBuf)> {
        let state = &self.dest.state;
        let all = make_folder(&state.dir, state.name(ASIDE).as_ref())?;
        // Whoever could read the files in the destination can read them here, and nobody else.
        set_mode(&all, self.dest.dir.dir_metadata()?.mode() | 0o700);
        let now = now_as_name();
        let (mut name, mut number) = (now.clone(), 1);
        while let Err(error) = all.create_dir(&name) {
            if error.kind() != io::ErrorKind::AlreadyExists {
                return Err(error);
            }
            number += 1;
            name = format!("{now}-{number}");
        }
        Ok((open_folder(&all, name.as_ref())?, state.path(ASIDE).join(name)))
    }
}

impl Drop for SetAside<'_> {
    fn drop(&mut self) {
        if let Some((_, place)) = self.folder.as_ref().filter(|_| self.count > MOST_NAMED) {
            warn!("{} more are set aside in {}", self.count - MOST_NAMED, shown(place));
        }
    }
}
