//! Buffers that are used again, since fresh ones cost a page fault for every 4 KiB.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

/// Small enough to stay in a core's cache, large enough to make hand-overs rare.
pub const CHUNK: usize = 512 << 10;

#[derive(Clone, Default)]
pub struct Buffers(Arc<Mutex<Vec<Vec<u8>>>>);

struct Lent {
    buffer: Vec<u8>,
    home: Buffers,
}

impl Buffers {
    /// Lets `fill` write to a buffer, and returns as many bytes as it says it wrote.
    pub fn fill<E>(&self, fill: impl FnOnce(&mut [u8]) -> Result<usize, E>) -> Result<Bytes, E> {
        let spare = self.0.lock().pop();
        let mut lent = Lent { buffer: spare.unwrap_or_else(|| vec![0; CHUNK]), home: self.clone() };
        let length = fill(&mut lent.buffer)?;
        Ok(Bytes::from_owner(lent).slice(..length))
    }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let buffer = std::mem::take(&mut self.buffer);
        self.home.0.lock().push(buffer);
    }
}

/// Hands on a range of a file, in pieces that stay in a core's cache.
pub fn read_range(
    file: &File,
    range: Range<u64>,
    mut each: impl FnMut(&[u8]),
) -> std::io::Result<()> {
    const PIECE: u64 = 256 << 10;
    let mut buffer = vec![0; PIECE.min(range.end - range.start) as usize];
    for start in range.clone().step_by(PIECE as usize) {
        let piece = &mut buffer[..PIECE.min(range.end - start) as usize];
        file.read_exact_at(piece, start)?;
        each(piece);
    }
    Ok(())
}

/// Reads until the buffer is full or the input ends.
pub fn read_fully(input: &mut impl std::io::Read, buffer: &mut [u8]) -> std::io::Result<usize> {
    let mut length = 0;
    while length < buffer.len() {
        match input.read(&mut buffer[length..]) {
            Ok(0) => break,
            Ok(more) => length += more,
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(length)
}
