//! Moves out of the way what exists nowhere else: a staged file that was changed, or the user's own.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cap_std::fs::{Dir, MetadataExt};
use tracing::warn;

use super::Dest;
use super::books::ASIDE;
use crate::data::fault::{Fallible, OnDisk, shown};
use crate::data::folders::{Folders, make_folder, move_file, open_folder, set_mode};

const MOST_NAMED: usize = 10;

pub struct Aside<'a> {
    dest: &'a Dest,
    /// A folder of this run's own, made when it is first needed.
    folder: Option<(Dir, PathBuf)>,
    count: usize,
}

impl<'a> Aside<'a> {
    pub fn new(dest: &'a Dest) -> Self {
        Self { dest, folder: None, count: 0 }
    }

    /// `why` ends the sentence that starts with the file's name.
    pub fn take(&mut self, path: &Path, why: &str) -> Fallible<()> {
        self.dest.refuse_if_strangers_use(path)?;
        let is_free = |(folder, _): &(Dir, _)| {
            let found =
                Folders::new(folder).make_parent(path).map(|(at, name)| at.symlink_metadata(name));
            matches!(found, Ok(Err(_)))
        };
        let folder = self.folder.take().filter(is_free).map_or_else(|| self.new_folder(), Ok);
        let (folder, place) = self.folder.insert(folder.writing(self.dest.books.path(ASIDE))?);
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

    fn new_folder(&self) -> io::Result<(Dir, PathBuf)> {
        let books = &self.dest.books;
        let all = make_folder(&books.dir, books.name(ASIDE).as_ref())?;
        // No more open, and no less, than the place that the files come from.
        let mode = self.dest.dir.dir_metadata()?.mode() | 0o700;
        set_mode(&all, mode);
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(':', "");
        let mut names = (2..).map(|number| format!("{now}-{number}"));
        let mut name = now.clone();
        while let Err(error) = all.create_dir(&name) {
            name = names
                .next()
                .filter(|_| error.kind() == io::ErrorKind::AlreadyExists)
                .ok_or(error)?;
        }
        Ok((open_folder(&all, name.as_ref())?, books.path(ASIDE).join(name)))
    }
}

impl Drop for Aside<'_> {
    fn drop(&mut self) {
        if let Some((_, place)) = self.folder.as_ref().filter(|_| self.count > MOST_NAMED) {
            warn!("{} more are set aside in {}", self.count - MOST_NAMED, shown(place));
        }
    }
}

/// A file that cannot be read equals no other, so it is never given up for one.
pub fn same_bytes(a: io::Result<File>, b: io::Result<File>) -> bool {
    const STEP: u64 = 1 << 20;
    let compare = || -> io::Result<bool> {
        let (files, mut chunks) = ([a?, b?], [Vec::new(), Vec::new()]);
        loop {
            for (file, chunk) in files.iter().zip(&mut chunks) {
                chunk.clear();
                file.take(STEP).read_to_end(chunk)?;
            }
            if chunks[0] != chunks[1] || chunks[0].is_empty() {
                return Ok(chunks[0] == chunks[1]);
            }
        }
    };
    compare().unwrap_or(false)
}
