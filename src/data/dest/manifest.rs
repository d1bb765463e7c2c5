//! The list of what was staged. It is streamed, since it may have millions of lines.
//!
//! A line is a tag, three fields and a path, separated by spaces and ended by NUL, which no path
//! holds. After the version, each `object` line is followed by the paths that came from it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cap_std::fs::Dir;

use crate::data::fault::{Attempt, OnDisk};
use crate::data::folders::Time;
use crate::data::source::Id;
use crate::error::Error;

const VERSION: &[u8] = b"trainit-manifest 1\0";
const WHAT: &str = "the list of staged files";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Entry {
    File {
        size: u64,
    },
    Link,
    /// With its mode and time, where the source has them.
    Folder(Option<(u32, Time)>),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Line {
    Object { source: Id, id: Id },
    Entry(Entry, PathBuf),
}

pub struct Writer(BufWriter<File>);

impl Writer {
    pub fn new(file: File) -> Attempt<Self> {
        let mut writer = BufWriter::with_capacity(64 << 10, file);
        writer.write_all(VERSION).writing(WHAT)?;
        Ok(Self(writer))
    }

    pub fn object(&mut self, source: Id, id: Id) -> Attempt<()> {
        write!(self.0, "object {source} {id} - \0").writing(WHAT)
    }

    pub fn entry(&mut self, entry: Entry, path: &Path) -> Attempt<()> {
        match entry {
            Entry::File { size } => write!(self.0, "file {size} - - "),
            Entry::Link => write!(self.0, "link - - - "),
            Entry::Folder(None) => write!(self.0, "folder - - - "),
            Entry::Folder(Some((mode, at))) => {
                write!(self.0, "folder {mode} {} {} ", at.seconds, at.nanos)
            }
        }
        .and_then(|()| self.0.write_all(path.as_os_str().as_bytes()))
        .and_then(|()| self.0.write_all(b"\0"))
        .writing(WHAT)
    }

    pub fn finish(self) -> Attempt<File> {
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
    pub fn open(dir: &Dir, name: &str) -> Attempt<Self> {
        let file = match dir.open(name) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            file => Some(BufReader::with_capacity(64 << 10, file.reading(name)?.into_std())),
        };
        let mut reader = Self { file, line: Vec::new(), objects: 0 };
        reader.read_line()?;
        if reader.line.starts_with(b"trainit-manifest ")
            && reader.line.ends_with(b"\0")
            && reader.line != VERSION
        {
            return Err(Error::settings(format!("{name} was written by a newer trainit"))
                .hint("upgrade trainit, or choose another destination")
                .into());
        }
        Ok(reader)
    }

    fn read_line(&mut self) -> Attempt<()> {
        self.line.clear();
        self.file
            .as_mut()
            .map(|file| file.read_until(0, &mut self.line))
            .transpose()
            .reading(WHAT)?;
        Ok(())
    }

    /// A damaged line ends the list: after a power cut, its tail may never have been written.
    pub fn next(&mut self) -> Attempt<Option<Line>> {
        self.read_line()?;
        let line = parse(&self.line);
        match line {
            Some(Line::Object { .. }) => self.objects += 1,
            Some(Line::Entry(..)) => {}
            None => self.file = None,
        }
        Ok(line)
    }

    /// The next path, with the number of the object that it came from.
    pub fn next_entry(&mut self) -> Attempt<Option<(usize, Entry, PathBuf)>> {
        while let Some(line) = self.next()? {
            if let Line::Entry(entry, path) = line {
                return Ok(Some((self.objects.saturating_sub(1), entry, path)));
            }
        }
        Ok(None)
    }
}

fn parse(line: &[u8]) -> Option<Line> {
    let mut fields = line.strip_suffix(b"\0")?.splitn(5, |&byte| byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let (tag, first, second, third) = (text()?, text()?, text()?, text()?);
    let id = |digits| u128::from_str_radix(digits, 16).ok().map(Id);
    let entry = match (tag, first) {
        ("object", _) => return Some(Line::Object { source: id(first)?, id: id(second)? }),
        ("file", _) => Entry::File { size: first.parse().ok()? },
        ("link", _) => Entry::Link,
        ("folder", "-") => Entry::Folder(None),
        ("folder", _) => {
            let time = Time { seconds: second.parse().ok()?, nanos: third.parse().ok()? };
            Entry::Folder(Some((first.parse().ok()?, time)))
        }
        _ => return None,
    };
    let path = Path::new(OsStr::from_bytes(fields.next()?));
    crate::data::archive::names::is_plain(path).then(|| Line::Entry(entry, path.to_owned()))
}
