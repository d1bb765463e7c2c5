//! Tells an archive's format from its content.

use super::codec::Codec;
use super::foreign::Foreign;
use super::lz4;
use super::tar_header::{BLOCK, is_header};
use crate::data::transfer::buffers::read_fully;

/// A bzip2 block yields nothing until all of it, under 1 MiB, has arrived.
pub const LONGEST_HEAD: usize = 2 << 20;
/// A zip's end record, the longest comment, and as much again for padding.
pub const LONGEST_TAIL: u64 = 128 << 10;
const END_RECORD: usize = 22;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Tar(Option<Codec>),
    /// Starts with a block of zeros, or cannot be decoded: a tar only if its name says so.
    Doubtful(Option<Codec>),
    Zip,
    Foreign(&'static Foreign),
    Other,
}

/// Collects an object's first bytes until they show what it is.
#[derive(Default)]
pub struct Sniffer {
    head: Vec<u8>,
    tried_at: usize,
}

impl Sniffer {
    pub fn feed(&mut self, bytes: &[u8]) -> Option<Format> {
        self.head.extend_from_slice(bytes);
        if self.head.len() < BLOCK.max(2 * self.tried_at).min(LONGEST_HEAD) {
            return None;
        }
        self.tried_at = self.head.len();
        let (format, starved) = sniff(&self.head);
        (!starved || self.head.len() >= LONGEST_HEAD).then_some(format)
    }

    pub fn finish(&self) -> Format {
        sniff(&self.head).0
    }

    pub fn into_head(self) -> Vec<u8> {
        self.head
    }
}

/// The format, and whether more bytes might change the answer.
fn sniff(head: &[u8]) -> (Format, bool) {
    let classify = |block: &[u8; BLOCK], codec| match block {
        block if is_header(block) => Format::Tar(codec),
        block if block == &[0; BLOCK] => Format::Doubtful(codec),
        _ => Format::Other,
    };
    let plain = head.first_chunk().map_or(Format::Other, |block| classify(block, None));
    match Codec::of(head) {
        _ if plain != Format::Other => (plain, false),
        _ if head.starts_with(b"PK\x03\x04") || head.starts_with(b"PK\x05\x06") => {
            (Format::Zip, false)
        }
        None => (Foreign::of(head).map_or(Format::Other, Format::Foreign), false),
        Some(codec) => {
            if let Some(block) = (codec == Codec::Lz4).then(|| lz4::peek(head)).flatten() {
                return (classify(&block, Some(codec)), false);
            }
            let (mut block, mut rest) = ([0; BLOCK], head);
            let decoder = codec.decoder(&mut rest);
            let read = decoder.and_then(|mut decoder| read_fully(&mut decoder, &mut block));
            match read {
                Ok(BLOCK) => (classify(&block, Some(codec)), false),
                Ok(_) => (Format::Other, true),
                Err(_) => (Format::Doubtful(Some(codec)), rest.is_empty()),
            }
        }
    }
}

/// The record that ends a zip, among a file's last bytes.
pub fn end_record(tail: &[u8]) -> Option<&[u8; END_RECORD]> {
    memchr::memmem::rfind_iter(tail, b"PK\x05\x06").find_map(|start| tail[start..].first_chunk())
}
