//! Messages, output and tars, as frames on one byte stream.

use std::io::{self, Read, Write};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::frame::{self, Header, garbled};
use crate::node::logs::Stream;

pub const CHUNK: usize = 64 * 1024;
const MAX_FRAME: usize = 64 * 1024 * 1024;

pub type Tar<'a> = tar::Builder<&'a mut dyn Write>;

#[derive(Debug, PartialEq)]
pub enum Frame<M> {
    Message(M),
    Output(Stream, Vec<u8>),
    /// A piece of a tar. An empty one ends it.
    Data(Vec<u8>),
}

pub fn receive<M: DeserializeOwned>(from: &mut impl Read) -> io::Result<Frame<M>> {
    let mut header = Header::default();
    from.read_exact(&mut header)?;
    let (kind, mut payload) = frame::begin(header, MAX_FRAME)?;
    from.read_exact(&mut payload)?;
    match kind {
        b'M' => serde_json::from_slice(&payload).map(Frame::Message).map_err(|_| garbled()),
        b'1' => Ok(Frame::Output(Stream::Stdout, payload)),
        b'2' => Ok(Frame::Output(Stream::Stderr, payload)),
        b'D' => Ok(Frame::Data(payload)),
        _ => Err(garbled()),
    }
}

/// The sending end. Clones may be used from several threads; frames stay whole.
#[derive(Clone)]
pub struct Sender(Arc<Mutex<dyn Write + Send>>);

impl Sender {
    pub fn new(to: impl Write + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(to)))
    }

    pub fn message(&self, message: &impl Serialize) -> io::Result<()> {
        self.frame(b'M', &serde_json::to_vec(message)?)
    }

    pub fn output(&self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        self.frame(if stream == Stream::Stdout { b'1' } else { b'2' }, bytes)
    }

    /// Sends the tar that `fill` builds. If that fails, the end mark is withheld, so that the
    /// other side does not use what it got.
    pub fn archive(&self, fill: impl FnOnce(&mut Tar) -> io::Result<()>) -> io::Result<()> {
        let mut pieces = io::BufWriter::with_capacity(CHUNK, Pieces(self));
        let mut builder = tar::Builder::new(&mut pieces as &mut dyn Write);
        fill(&mut builder)?;
        builder.into_inner()?.flush()?;
        self.frame(b'D', &[])
    }

    fn frame(&self, kind: u8, payload: &[u8]) -> io::Result<()> {
        self.unframed(&frame::encode(kind, payload))
    }

    /// For the handshake, which a shell reads.
    pub fn unframed(&self, bytes: &[u8]) -> io::Result<()> {
        self.0.lock().write_all(bytes)
    }
}

struct Pieces<'a>(&'a Sender);

impl Write for Pieces<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(CHUNK)];
        if !piece.is_empty() {
            self.0.frame(b'D', piece)?;
        }
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Unpacks the tar whose pieces `next` yields. Nothing is written outside `dest`.
pub fn unpack(next: impl FnMut() -> io::Result<Vec<u8>>, dest: &std::path::Path) -> io::Result<()> {
    let mut pieces = Assembled { next, piece: io::Cursor::default(), ended: false };
    let unpacked = tar::Archive::new(&mut pieces).unpack(dest).map_err(with_causes);
    // Also after a failure, so that the next frame read is the next message.
    io::copy(&mut pieces, &mut io::sink())?;
    unpacked
}

/// `tar` names the file in one error and the reason, such as a full disk, in its source.
fn with_causes(error: io::Error) -> io::Error {
    let mut last: &dyn std::error::Error = &error;
    while let Some(source) = last.source() {
        last = source;
    }
    let (outer, inner) = (error.to_string(), last.to_string());
    if outer == inner { error } else { io::Error::new(error.kind(), format!("{outer}: {inner}")) }
}

struct Assembled<F> {
    next: F,
    piece: io::Cursor<Vec<u8>>,
    ended: bool,
}

impl<F: FnMut() -> io::Result<Vec<u8>>> Read for Assembled<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.ended && self.piece.position() == self.piece.get_ref().len() as u64 {
            // After an error there is nothing more to wait for.
            self.ended = true;
            self.piece = io::Cursor::new((self.next)()?);
            self.ended = self.piece.get_ref().is_empty();
        }
        self.piece.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stray_text_is_refused_before_anything_is_allocated() {
        let error = receive::<()>(&mut &b"Welcome to the cluster\n"[..]).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }
}
