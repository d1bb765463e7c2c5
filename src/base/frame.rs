//! Several streams on one connection. A frame is a tag, a big-endian `u32` length and a payload.

use std::io;

pub type Header = [u8; 5];

pub fn encode(tag: u8, payload: &[u8]) -> Vec<u8> {
    [&header(tag, payload.len()), payload].concat()
}

pub fn header(tag: u8, length: usize) -> Header {
    let [a, b, c, d] = (length as u32).to_be_bytes();
    [tag, a, b, c, d]
}

/// The tag, and room for the payload.
pub fn begin(header: Header, max_bytes: usize) -> io::Result<(u8, Vec<u8>)> {
    parse(header, max_bytes).map(|(tag, length)| (tag, vec![0; length]))
}

/// The tag and the length. Stray text reads as a huge length, and is refused.
pub fn parse([tag, length @ ..]: Header, max_bytes: usize) -> io::Result<(u8, usize)> {
    match u32::from_be_bytes(length) as usize {
        length if length <= max_bytes => Ok((tag, length)),
        _ => Err(garbled()),
    }
}

pub fn garbled() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the session's data is garbled")
}
