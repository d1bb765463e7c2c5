//! Walks the entries of a tar. The `tar` crate decodes each header; the walk is ours because the
//! crate's own copies all content, reads extended headers of any size, accepts a missing end, and
//! knows none of the sparse formats that bsdtar and `tar --posix` write.

use bytes::Bytes;
use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use super::pax::{Pax, multi_volume, number};
use super::tree::Tree;
use super::writers::Op;
use crate::data::fault::{Fallible, Fault};
use crate::data::folders::Time;
use crate::data::format::tar_header::{BLOCK, is_header};

const LONGEST_HEADER: u64 = 8 << 20;
const MOST_SPARSE_RUNS: usize = 1 << 20;

/// Gives the decompressed tar piece by piece. No piece is empty.
pub type NextChunk<'a> = &'a mut dyn FnMut() -> Fallible<Option<Bytes>>;

/// What follows the end is ignored, as tar ignores it, unless the stream was `joined` from
/// several files: then it may be a file that was no part.
pub fn unpack(next_chunk: NextChunk, tree: &mut Tree, joined: bool) -> Fallible<()> {
    let mut walk = Walk { next_chunk, chunk: Bytes::new(), tree };
    let (mut global, mut extended) = (Pax::default(), None);
    // After the end marker the stream is read on, to reach the checksum and any further tar.
    let mut ended = false;
    while let Some(block) = walk.block()? {
        let zeros = block == [0; BLOCK];
        if zeros || !is_header(&block) {
            if (!zeros && !ended) || extended.is_some() {
                return Err(Fault::corrupt("an entry's header is damaged"));
            }
            if !zeros && joined {
                return Err(Fault::corrupt("something else follows its end"));
            }
            ended = true;
            walk.tree.count(0, BLOCK as u64)?;
            continue;
        }
        ended = false;
        let header = Header::from_byte_slice(&block);
        let kind = header.entry_type().as_byte();
        if !matches!(kind, b'L' | b'K' | b'x' | b'X' | b'g') {
            walk.entry(header, extended.take().unwrap_or_else(|| global.clone()))?;
            continue;
        }
        let text = walk.extension(header)?;
        let pax =
            if kind == b'g' { &mut global } else { extended.get_or_insert_with(|| global.clone()) };
        let name = || text.split(|&byte| byte == 0).next().map(<[u8]>::to_vec);
        match kind {
            b'L' => pax.path = name(),
            b'K' => pax.link = name(),
            _ => pax.read(&text)?,
        }
    }
    if ended { Ok(()) } else { Err(Fault::cut_short()) }
}

/// For a sparse file, its size, and the offset and length of each run of data in turn.
type Sparse = Option<(u64, Vec<u64>)>;

struct Walk<'a, 't> {
    next_chunk: NextChunk<'a>,
    chunk: Bytes,
    tree: &'a mut Tree<'t>,
}

impl Walk<'_, '_> {
    /// At least one byte and at most `most`, unless the tar has ended.
    fn take(&mut self, most: u64) -> Fallible<Option<Bytes>> {
        if self.chunk.is_empty() {
            // Each batch then holds on to one chunk, so the writers' queues bound the memory.
            self.tree.writers.send_batches()?;
            let Some(chunk) = (self.next_chunk)()? else { return Ok(None) };
            self.chunk = chunk;
        }
        Ok(Some(self.chunk.split_to(most.min(self.chunk.len() as u64) as usize)))
    }

    fn pass(
        &mut self,
        mut length: u64,
        mut to: impl FnMut(&mut Tree, Bytes) -> Fallible<()>,
    ) -> Fallible<()> {
        while length > 0 {
            let bytes = self.take(length)?.ok_or_else(Fault::cut_short)?;
            length -= bytes.len() as u64;
            to(self.tree, bytes)?;
        }
        Ok(())
    }

    fn skip(&mut self, length: u64) -> Fallible<()> {
        self.pass(length, |_, _| Ok(()))
    }

    fn block(&mut self) -> Fallible<Option<[u8; BLOCK]>> {
        let (mut block, mut filled) = ([0; BLOCK], 0);
        while filled < BLOCK {
            let Some(bytes) = self.take((BLOCK - filled) as u64)? else {
                // A part of a header means that data was lost. Stray padding does not.
                let is_padding = block[0] == 0 || filled < 8;
                return if is_padding { Ok(None) } else { Err(Fault::cut_short()) };
            };
            block[filled..][..bytes.len()].copy_from_slice(&bytes);
            filled += bytes.len();
        }
        Ok(Some(block))
    }

    fn extension(&mut self, header: &Header) -> Fallible<Vec<u8>> {
        let size = header.entry_size().map_err(Fault::corrupt)?;
        if size > LONGEST_HEADER {
            return Err(Fault::corrupt("an extended header is longer than 8 MiB"));
        }
        self.tree.count(0, size + BLOCK as u64)?;
        let mut text = Vec::with_capacity(size as usize);
        self.pass(size, |_, bytes| {
            text.extend_from_slice(&bytes);
            Ok(())
        })?;
        self.skip(padding(size))?;
        Ok(text)
    }

    fn entry(&mut self, header: &Header, mut pax: Pax) -> Fallible<()> {
        let name = pax.sparse_name.take().or(pax.path.take());
        let name = name.map_or_else(|| header.path_bytes(), Into::into);
        let link =
            || pax.link.clone().or(header.link_name_bytes().map(Into::into)).unwrap_or_default();
        let (mode, time) = mode_and_time(header, &pax);
        self.tree.count(1, 0)?;
        let kind = header.entry_type();
        // These carry no content, whatever their size field says.
        match kind {
            EntryType::Directory => return self.tree.folder(&name, mode, time),
            // Before there was a type for folders, the slash alone marked one.
            EntryType::Regular | EntryType::Continuous if name.ends_with(b"/") => {
                return self.tree.folder(&name, mode, time);
            }
            EntryType::Link => return self.tree.hard_link(&name, &link()),
            EntryType::Symlink => return self.tree.symlink(&name, &link(), time),
            EntryType::Char | EntryType::Block | EntryType::Fifo => return self.tree.device(&name),
            _ => {}
        }
        let size = pax.size.map_or_else(|| stated_size(header), Ok)?;
        self.tree.count(0, size)?;
        match kind.as_byte() {
            b'V' => {}
            b'M' => return Err(multi_volume()),
            kind if kind == b'D' || name.ends_with(b"/") => self.tree.folder(&name, mode, time)?,
            _ => return self.file(header, pax, &name, size),
        }
        self.skip(size)?;
        self.skip(padding(size))
    }

    fn file(&mut self, header: &Header, pax: Pax, name: &[u8], stored: u64) -> Fallible<()> {
        let (mode, time) = mode_and_time(header, &pax);
        let mut left = stored;
        let sparse = self.sparse_map(header, pax, &mut left)?;
        let whole = [0, stored];
        let (size, map) = sparse.as_ref().map_or((stored, &whole[..]), |(size, map)| (*size, map));
        if let Some(path) = self.tree.file(name, size, time)? {
            self.tree.target.early_flush.add_file();
            self.tree.writers.push(Op::Create(path, Some(mode)))?;
            for &[mut offset, length] in map.as_chunks().0 {
                let fits = offset.checked_add(length).is_some_and(|end| end <= size);
                left = left.checked_sub(length).filter(|_| fits).ok_or_else(bad_sparse_map)?;
                self.pass(length, |tree, bytes| {
                    let start = offset;
                    offset += bytes.len() as u64;
                    tree.writers.push(Op::Write(bytes, start))
                })?;
            }
            if sparse.is_some() {
                self.tree.count(0, size.saturating_sub(stored))?;
                self.tree.writers.push(Op::Resize(size))?;
            }
            self.tree.writers.push(Op::Close(time))?;
        }
        self.skip(left)?;
        self.skip(padding(stored))
    }

    fn sparse_map(&mut self, header: &Header, pax: Pax, left: &mut u64) -> Fallible<Sparse> {
        if let Some(gnu) = header.as_gnu().filter(|_| header.entry_type().is_gnu_sparse()) {
            let mut map = Vec::new();
            add_runs(&mut map, &gnu.sparse)?;
            let mut more = gnu.is_extended();
            while more {
                let mut extension = GnuExtSparseHeader::new();
                *extension.as_mut_bytes() = self.block()?.ok_or_else(Fault::cut_short)?;
                self.tree.count(0, BLOCK as u64)?;
                add_runs(&mut map, extension.sparse())?;
                more = extension.is_extended();
            }
            return Ok(Some((gnu.real_size().map_err(Fault::corrupt)?, map)));
        }
        let Some(size) = pax.sparse_size else { return Ok(None) };
        if !pax.map_precedes_content {
            return Ok(Some((size, pax.sparse_map)));
        }
        // Lines of decimal numbers: how many runs there are, then the map.
        let (mut numbers, mut digits) = (Vec::<u64>::new(), Vec::new());
        let complete = |numbers: &[u64]| {
            numbers.first().is_some_and(|&runs| (numbers.len() as u64 - 1) / 2 == runs)
        };
        while !complete(&numbers) {
            *left = left.checked_sub(BLOCK as u64).ok_or_else(bad_sparse_map)?;
            for byte in self.block()?.ok_or_else(Fault::cut_short)? {
                match byte {
                    _ if complete(&numbers) => break,
                    _ if digits.len() > 20 || numbers.len() > 2 * MOST_SPARSE_RUNS => {
                        return Err(bad_sparse_map());
                    }
                    b'\n' => numbers.push(number(&std::mem::take(&mut digits))?),
                    _ => digits.push(byte),
                }
            }
        }
        Ok(Some((size, numbers.split_off(1))))
    }
}

fn mode_and_time(header: &Header, pax: &Pax) -> (u32, Time) {
    // A time before 1970 is stored in two's complement.
    let seconds = header.mtime().unwrap_or(0) as i64;
    (header.mode().unwrap_or(0o644), pax.mtime.unwrap_or(Time { seconds, nanos: 0 }))
}

/// A volume label leaves the field blank.
fn stated_size(header: &Header) -> Fallible<u64> {
    let is_blank = header.as_old().size.iter().all(|byte| matches!(byte, 0 | b' '));
    if is_blank { Ok(0) } else { header.entry_size().map_err(Fault::corrupt) }
}

fn add_runs(map: &mut Vec<u64>, runs: &[GnuSparseHeader]) -> Fallible<()> {
    for run in runs.iter().filter(|run| !run.is_empty()) {
        map.extend([run.offset().map_err(Fault::corrupt)?, run.length().map_err(Fault::corrupt)?]);
    }
    if map.len() > 2 * MOST_SPARSE_RUNS { Err(bad_sparse_map()) } else { Ok(()) }
}

fn bad_sparse_map() -> Fault {
    Fault::corrupt("a sparse file's map is damaged, or has over a million runs")
}

fn padding(size: u64) -> u64 {
    size.wrapping_neg() % BLOCK as u64
}
