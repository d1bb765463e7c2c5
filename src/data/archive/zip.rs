//! Unpacks a zip. Its entries are compressed one by one, so several threads inflate them.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use zip::read::ZipFile;
use zip::result::ZipError;
use zip::{ExtraField, System, ZipArchive};

use super::treatment::no_archive;
use super::tree::{Target, Tree};
use super::writers::{Op, Writer};
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault, shown};
use crate::data::folders::Time;
use crate::data::format::sniff::{LONGEST_TAIL, end_record};
use crate::data::store::sink::ReaderAt;
use crate::data::transfer::buffers::read_fully;
use crate::data::transfer::session::Session;

const MOST_THREADS: usize = 16;

/// Anything may precede the first entry, as a program does in a self-extracting zip.
fn open(file: &File) -> Fallible<ZipArchive<Cursor<'_>>> {
    let size = file.metadata().map_err(Fault::corrupt)?.len();
    let read = |start, length: u64| {
        let mut bytes = vec![0; length as usize];
        file.read_exact_at(&mut bytes, start).map(|()| bytes).map_err(Fault::from_decoder)
    };
    let starts_with_entry = read(0, size.min(4))? == b"PK\x03\x04";
    let tail = read(size.saturating_sub(LONGEST_TAIL), size.min(LONGEST_TAIL))?;
    let volume = end_record(&tail).map(|end| u16::from_le_bytes([end[4], end[5]]));
    if volume.is_none() && !starts_with_entry {
        return Err(no_archive());
    }
    let opened = ZipArchive::new(Cursor(BufReader::new(ReaderAt { file, offset: 0 })));
    match (opened, volume) {
        // The library has found the end of another zip, which is stored in this one.
        (Ok(archive), _) if starts_with_entry && archive.offset() > 0 => Err(Fault::cut_short()),
        (Ok(archive), _) => Ok(archive),
        (Err(_), None) => Err(Fault::cut_short()),
        (Err(_), Some(1..)) => {
            Err(Error::data("it is the last volume of a split zip, which trainit cannot unpack")
                .hint("join the volumes with `zip -s 0`, or copy them with `unpack: never`")
                .into())
        }
        (Err(error), _) => Err(fault(error)),
    }
}

pub fn unpack(session: &Session, file: &File, tree: &mut Tree, cores: usize) -> Fallible<()> {
    let mut archive = open(file)?;
    let mut files = Vec::new();
    for index in 0..archive.len() {
        session.check()?;
        let mut entry = archive.by_index(index).map_err(fault)?;
        // Without the UTF-8 flag a name is nominally CP437, but Unix programs store raw bytes.
        let mut name = match str::from_utf8(entry.name_raw()) {
            Ok(name) => name.as_bytes().to_vec(),
            Err(_) => entry.name().map_err(fault)?.as_bytes().to_vec(),
        };
        // Windows PowerShell 5 separates folders with backslashes.
        if matches!(entry.system(), System::Dos | System::WindowsNTFS | System::VFAT)
            && !name.contains(&b'/')
        {
            name.iter_mut().filter(|byte| **byte == b'\\').for_each(|byte| *byte = b'/');
        }
        let mode = entry.unix_mode().filter(|mode| mode & 0o777 != 0);
        let time = time(&entry);
        tree.count(1, entry.size())?;
        if entry.is_dir() {
            tree.folder(&name, mode.map_or(0o755, |mode| mode | 0o700), time)?;
        } else if entry.is_symlink() {
            let mut target = Vec::new();
            let read = entry.by_ref().take(8192).read_to_end(&mut target);
            read.map_err(|error| fault(error.into()))?;
            tree.symlink(&name, &target, time)?;
        } else if let Some(path) = tree.file(&name, entry.size(), time)? {
            files.push((index, path, mode, time));
        }
    }
    // Of two entries for one path the later counts, whichever thread would be first.
    let mut seen = HashSet::new();
    let mut files: Vec<_> = files.iter().rev().filter(|(_, path, ..)| seen.insert(path)).collect();
    files.reverse();

    let Target { root, options, early_flush, .. } = *tree.target;
    let state = || Ok((archive.clone(), Writer::new(root, options)));
    session.for_each(&files, cores.min(MOST_THREADS), state, |session, (archive, writer), file| {
        let &(index, ref path, mode, time) = *file;
        let mut entry = archive.by_index(index).map_err(fault)?;
        early_flush.add_file();
        writer.apply(Op::Create(path.clone(), mode))?;
        let mut offset = 0;
        loop {
            session.check()?;
            let bytes = session.buffers.fill(|buffer| read_fully(&mut entry, buffer));
            let bytes = bytes.map_err(|error| fault(error.into()))?;
            let end = offset + bytes.len() as u64;
            if end > entry.size() || (bytes.is_empty() && end < entry.size()) {
                return Err(Fault::corrupt(format!("{} is not of its stated size", shown(path))));
            }
            if bytes.is_empty() {
                return writer.apply(Op::Close(time));
            }
            writer.apply(Op::Write(bytes, offset))?;
            offset = end;
        }
    })
}

fn fault(error: ZipError) -> Fault {
    match error {
        ZipError::Io(error) if error.kind() != ErrorKind::Unsupported => Fault::from_decoder(error),
        ZipError::InvalidArchive(_) => Fault::corrupt(format!("{error}; it may be cut short")),
        _ => {
            let message = format!("it is a zip of a kind that trainit cannot unpack: {error}");
            let hint =
                "zip it again in the usual way, with no password, or copy it with `unpack: never`";
            Error::data(message).hint(hint).into()
        }
    }
}

/// The Unix time where the entry has one; else its DOS time, which has no zone, as UTC.
fn time(entry: &ZipFile<Cursor>) -> Time {
    let unix = entry.extra_data_fields().find_map(|field| match field {
        ExtraField::ExtendedTimestamp(times) => times.mod_time().map(i64::from),
        _ => None,
    });
    let dos = || {
        let at = entry.last_modified()?;
        let date =
            chrono::NaiveDate::from_ymd_opt(at.year().into(), at.month().into(), at.day().into())?;
        let time = date.and_hms_opt(at.hour().into(), at.minute().into(), at.second().into())?;
        Some(time.and_utc().timestamp())
    };
    Time { seconds: unix.or_else(dos).unwrap_or(0), nanos: 0 }
}

/// A buffered reader with a position of its own in a file that threads share.
struct Cursor<'a>(BufReader<ReaderAt<'a>>);

impl Clone for Cursor<'_> {
    fn clone(&self) -> Self {
        Self(BufReader::new(ReaderAt { offset: 0, ..*self.0.get_ref() }))
    }
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Seek for Cursor<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }

    fn stream_position(&mut self) -> io::Result<u64> {
        self.0.stream_position()
    }
}
