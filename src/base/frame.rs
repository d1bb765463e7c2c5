//! Several streams on one connection. A frame is a tag, a big-endian `u32` length and a payload.

use std::io;

pub type Header = [u8; 5];

pub fn encode(tag: u8, payload: &[u8]) -> Vec<u8> {
    [&[tag][..], &(payload.len() as u32).to_be_bytes(), payload].concat()
}

/// The tag, and room for the payload. Stray text reads as a huge length, and is refused.
pub fn begin([tag, length @ ..]: Header, max_bytes: usize) -> io::Result<(u8, Vec<u8>)> {
    match u32::from_be_bytes(length) as usize {
        length if length <= max_bytes => Ok((tag, vec![0; length])),
        _ => Err(garbled()),
    }
}

pub fn garbled() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the session's data is garbled")
}
