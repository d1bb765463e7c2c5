//! The list of what was staged. It is streamed, since it may have millions of lines.
//!
//! A line is a tag, three fields and a path, separated by spaces and ended by NUL, which no path
//! holds. After the version, each `object` line is followed by the paths that came from it.

use std::ffi::OsStr;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cap_std::fs::Dir;
use nix::fcntl::AtFlags;
use nix::sys::stat::fstatat;

use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault, OnDisk};
use crate::data::folders::{Folders, Time};
use crate::data::id::Id;
use crate::data::names::is_plain;

const VERSION: &[u8] = b"trainit-manifest 2\0";
/// It has no times of files and no targets of links.
const V1: &[u8] = b"trainit-manifest 1\0";
const WHAT: &str = "the list of staged files";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Entry {
    File {
        size: u64,
        time: Option<Time>,
        /// The user had an equal file there already, so it stays when the source goes.
        own: bool,
    },
    /// With a digest of its target.
    Link(Option<Id>),
    /// With its mode and time, where the source has them.
    Folder(Option<(u32, Time)>),
    /// The object has this path too, but what lies there is the other object's.
    Covered { by: Id },
}

impl Entry {
    pub fn file(size: u64, time: Time) -> Self {
        Self::File { size, time: Some(time), own: false }
    }

    pub fn link(target: &Path) -> Self {
        Self::Link(Some(Id::of([target.as_os_str().as_bytes()])))
    }

    /// What is at `path` now. A device or a pipe is given a size that no file has.
    pub fn at(folders: &mut Folders, path: &Path) -> io::Result<Option<Self>> {
        let found = folders.find_parent(path).and_then(|(folder, name)| Self::of(folder, name));
        match found.as_ref().map_err(io::Error::raw_os_error) {
            Err(Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP)) => Ok(None),
            _ => found.map(Some),
        }
    }

    pub fn of(folder: &Dir, name: &OsStr) -> io::Result<Self> {
        let found = fstatat(folder, name, AtFlags::AT_SYMLINK_NOFOLLOW)?;
        let time = Time { seconds: found.st_mtime, nanos: found.st_mtime_nsec as u32 };
        Ok(match found.st_mode & libc::S_IFMT {
            libc::S_IFREG => Self::file(found.st_size as u64, time),
            libc::S_IFLNK => Self::link(&folder.read_link_contents(name)?),
            libc::S_IFDIR => Self::Folder(None),
            _ => Self::file(u64::MAX, time),
        })
    }

    /// Whether what was `found` is still what this entry lists.
    pub fn describes(self, found: Self) -> bool {
        match (self, found) {
            (Self::File { time: time @ Some(_), .. }, Self::File { time: now, .. }) => {
                time == now && self.has_shape_of(found)
            }
            (Self::Link(Some(_)), _) => self == found,
            _ => self.has_shape_of(found),
        }
    }

    /// The same kind, and for files the same size.
    pub fn has_shape_of(self, other: Self) -> bool {
        match (self, other) {
            (Self::File { size, .. }, Self::File { size: other, .. }) => size == other,
            (Self::Link(_), Self::Link(_)) | (Self::Folder(_), Self::Folder(_)) => true,
            _ => false,
        }
    }

    pub fn is_folder(self) -> bool {
        matches!(self, Self::Folder(_))
    }

    pub fn is_leaf(self) -> bool {
        matches!(self, Self::File { .. } | Self::Link(_))
    }

    pub fn is_covered(self) -> bool {
        matches!(self, Self::Covered { .. })
    }

    /// Whether it lacks what version 1 did not list.
    pub fn is_v1(self) -> bool {
        matches!(self, Self::File { time: None, .. } | Self::Link(None))
    }

    pub fn is_own(self) -> bool {
        matches!(self, Self::File { own: true, .. })
    }

    pub fn owned(self, own: bool) -> Self {
        match self {
            Self::File { size, time, .. } => Self::File { size, time, own },
            other => other,
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Line {
    Object { source: Id, id: Id },
    Entry(Entry, PathBuf),
}

pub struct Writer(BufWriter<File>);

impl Writer {
    pub fn new(file: File) -> Fallible<Self> {
        let mut writer = BufWriter::with_capacity(64 << 10, file);
        writer.write_all(VERSION).writing(WHAT)?;
        Ok(Self(writer))
    }

    pub fn object(&mut self, source: Id, id: Id) -> Fallible<()> {
        write!(self.0, "object {source} {id} - \0").writing(WHAT)
    }

    pub fn entry(&mut self, entry: Entry, path: &Path) -> Fallible<()> {
        match entry {
            Entry::File { size, time: None, .. } => write!(self.0, "file {size} - - "),
            Entry::File { size, time: Some(at), own } => {
                let tag = if own { "own" } else { "file" };
                write!(self.0, "{tag} {size} {} {} ", at.seconds, at.nanos)
            }
            Entry::Link(None) => write!(self.0, "link - - - "),
            Entry::Link(Some(target)) => write!(self.0, "link {target} - - "),
            Entry::Covered { by } => write!(self.0, "covered {by} - - "),
            Entry::Folder(None) => write!(self.0, "folder - - - "),
            Entry::Folder(Some((mode, at))) => {
                write!(self.0, "folder {mode} {} {} ", at.seconds, at.nanos)
            }
        }
        .and_then(|()| self.0.write_all(path.as_os_str().as_bytes()))
        .and_then(|()| self.0.write_all(b"\0"))
        .writing(WHAT)
    }

    pub fn finish(self) -> Fallible<File> {
        self.0.into_inner().writing(WHAT)
    }
}

pub struct Reader {
    file: Option<BufReader<File>>,
    line: Vec<u8>,
    /// How many `object` lines have been read.
    objects: usize,
}

impl Reader {
    /// A manifest that does not exist is empty.
    pub fn open(dir: &Dir, name: &str) -> Fallible<Self> {
        let file = match dir.open(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            file => Some(BufReader::with_capacity(64 << 10, file.reading(name)?.into_std())),
        };
        let mut reader = Self { file, line: Vec::new(), objects: 0 };
        reader.read_line()?;
        if reader.line.starts_with(b"trainit-manifest ")
            && reader.line.ends_with(b"\0")
            && ![VERSION, V1].contains(&&*reader.line)
        {
            return Err(too_new(format_args!("{name} was written")));
        }
        Ok(reader)
    }

    /// The source and the id of each object.
    pub fn objects(mut self) -> Fallible<Vec<(Id, Id)>> {
        let mut objects = Vec::new();
        while let Some(line) = self.next()? {
            if let Line::Object { source, id } = line {
                objects.push((source, id));
            }
        }
        Ok(objects)
    }

    /// Whether there is a file at or below any of these places, `of` one source if that is given.
    pub fn has_files_in(mut self, places: &[PathBuf], of: Option<Id>) -> Fallible<bool> {
        let mut counts = false;
        while let Some(line) = self.next()?.filter(|_| !places.is_empty()) {
            match line {
                Line::Object { source, .. } => counts = of.is_none_or(|of| of == source),
                Line::Entry(entry, path) => {
                    if counts && entry.is_leaf() && places.iter().any(|it| path.starts_with(it)) {
                        return Ok(true);
                    }
                }
            }
        }
        Ok(false)
    }

    /// Copies the objects that `stays` chooses by their number.
    pub fn copy_to(mut self, list: &mut Writer, stays: impl Fn(usize) -> bool) -> Fallible<()> {
        while let Some(line) = self.next()? {
            match line {
                _ if !self.objects.checked_sub(1).is_some_and(&stays) => {}
                Line::Object { source, id } => list.object(source, id)?,
                Line::Entry(entry, path) => list.entry(entry, &path)?,
            }
        }
        Ok(())
    }

    fn read_line(&mut self) -> Fallible<()> {
        self.line.clear();
        let Some(file) = &mut self.file else { return Ok(()) };
        file.read_until(0, &mut self.line).map(drop).reading(WHAT)
    }

    /// A damaged line ends the list: after a power cut, its tail may never have been written.
    fn parse_line(&mut self) -> Option<Line> {
        let line = parse(&self.line);
        match line {
            Some(Line::Object { .. }) => self.objects += 1,
            Some(Line::Entry(..)) => {}
            None => self.file = None,
        }
        line
    }

    pub fn next(&mut self) -> Fallible<Option<Line>> {
        self.read_line()?;
        Ok(self.parse_line())
    }

    /// The number of the object that the last line belongs to.
    pub fn object(&self) -> usize {
        self.objects.saturating_sub(1)
    }

    /// The next path, with the number of the object that it came from.
    pub fn next_entry(&mut self) -> Fallible<Option<(usize, Entry, PathBuf)>> {
        while let Some(line) = self.next()? {
            if let Line::Entry(entry, path) = line {
                return Ok(Some((self.object(), entry, path)));
            }
        }
        Ok(None)
    }

    /// The next folder that has a mode and a time. The files' lines, which are most, stay unparsed.
    pub fn next_folder(&mut self) -> Fallible<Option<(PathBuf, u32, Time)>> {
        loop {
            self.read_line()?;
            if self.line.starts_with(b"file ") {
                continue;
            }
            match self.parse_line() {
                Some(Line::Entry(Entry::Folder(Some((mode, time))), path)) => {
                    return Ok(Some((path, mode, time)));
                }
                Some(_) => {}
                None => return Ok(None),
            }
        }
    }
}

pub fn parse_id(digits: &str) -> Option<Id> {
    u128::from_str_radix(digits, 16).ok().map(Id)
}

/// `what` is such as "NAME was written".
pub fn too_new(what: impl Display) -> Fault {
    let error = Error::settings(format!("{what} by a newer trainit"));
    error.hint("upgrade trainit, or choose another destination").into()
}

fn parse(line: &[u8]) -> Option<Line> {
    let mut fields = line.strip_suffix(b"\0")?.splitn(5, |&byte| byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let (tag, first, second, third) = (text()?, text()?, text()?, text()?);
    let time = || Some(Time { seconds: second.parse().ok()?, nanos: third.parse().ok()? });
    let entry = match (tag, first) {
        ("object", _) => {
            return Some(Line::Object { source: parse_id(first)?, id: parse_id(second)? });
        }
        ("file" | "own", _) => {
            Entry::File { size: first.parse().ok()?, time: time(), own: tag == "own" }
        }
        ("link", _) => Entry::Link(parse_id(first)),
        ("covered", _) => Entry::Covered { by: parse_id(first)? },
        ("folder", "-") => Entry::Folder(None),
        ("folder", _) => Entry::Folder(Some((first.parse().ok()?, time()?))),
        _ => return None,
    };
    let path = Path::new(OsStr::from_bytes(fields.next()?));
    is_plain(path).then(|| Line::Entry(entry, path.to_owned()))
}
