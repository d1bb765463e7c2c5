//! Tells an archive's format from its content, and decides whether to unpack it.

use std::io::{self, BufRead, Read};

use super::gzip::Gzip;
use super::tar::{BLOCK, is_header};
use crate::data::Unpack;
use crate::data::buffers::read_fully;
use crate::data::fault::{Attempt, Fault};
use crate::data::source::Item;
use crate::error::Error;

/// A bzip2 block yields nothing until all of it, under 1 MiB, has arrived.
const LONGEST_HEAD: usize = 2 << 20;
const COMPRESSED_TAR_NAMES: [&str; 10] = [
    ".tar.gz",
    ".tgz",
    ".tar.zst",
    ".tar.zstd",
    ".tzst",
    ".tar.bz2",
    ".tbz2",
    ".tbz",
    ".tar.xz",
    ".txz",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Codec {
    Gzip,
    Zstd,
    Bzip2,
    Xz,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Tar(Option<Codec>),
    /// Starts with a block of zeros, or cannot be decoded: a tar only if its name says so.
    Doubtful(Option<Codec>),
    Zip,
    Other,
}

impl Codec {
    fn of(head: &[u8]) -> Option<Self> {
        match head {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            // The second is the skippable frame that pzstd starts with.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [b'B', b'Z', b'h', b'1'..=b'9', ..] => Some(Self::Bzip2),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            _ => None,
        }
    }

    /// Decodes every member of the input, and verifies their checksums.
    pub fn decoder<'a>(self, input: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::Gzip => Box::new(Gzip::new(input)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(input)?;
                decoder.window_log_max(31)?;
                Box::new(decoder)
            }
            Self::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(input)),
            Self::Xz => Box::new(liblzma::bufread::XzDecoder::new_multi_decoder(input)),
        })
    }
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
    let judge = |block: &[u8; BLOCK], codec| match block {
        block if is_header(block) => Format::Tar(codec),
        block if block == &[0; BLOCK] => Format::Doubtful(codec),
        _ => Format::Other,
    };
    let plain = head.first_chunk().map_or(Format::Other, |block| judge(block, None));
    match Codec::of(head) {
        _ if plain != Format::Other => (plain, false),
        None if head.starts_with(b"PK\x03\x04") || head.starts_with(b"PK\x05\x06") => {
            (Format::Zip, false)
        }
        None => (Format::Other, false),
        Some(codec) => {
            let (mut block, mut rest) = ([0; BLOCK], head);
            let decoder = codec.decoder(&mut rest);
            let read = decoder.and_then(|mut decoder| read_fully(&mut decoder, &mut block));
            match read {
                Ok(BLOCK) => (judge(&block, Some(codec)), false),
                Ok(_) => (Format::Other, true),
                Err(_) => (Format::Doubtful(Some(codec)), rest.is_empty()),
            }
        }
    }
}

fn name_ends(item: &Item, endings: &[&str]) -> bool {
    let name = item.object().name.as_os_str().as_encoded_bytes();
    endings.iter().any(|ending| {
        let start = name.len().checked_sub(ending.len());
        start.is_some_and(|start| name[start..].eq_ignore_ascii_case(ending.as_bytes()))
    })
}

fn unpacks_all(item: &Item) -> bool {
    item.source.single || item.source.request.unpack == Unpack::Always
}

/// Whether the name promises an archive of a kind that this source unpacks.
pub fn has_archive_name(item: &Item) -> bool {
    // macOS leaves `._NAME` beside a file, and PyTorch's examples call checkpoints `.pth.tar`.
    let file_name = item.object().name.file_name().unwrap_or_default();
    if file_name.as_encoded_bytes().starts_with(b"._") || name_ends(item, &[".pth.tar", ".pt.tar"])
    {
        return false;
    }
    name_ends(item, &COMPRESSED_TAR_NAMES)
        || (unpacks_all(item) && name_ends(item, &[".tar", ".zip"]))
}

/// The format to unpack the object as, or `Other` to leave it as it is.
pub fn treatment(item: &Item, found: Format) -> Attempt<Format> {
    let insisted = item.source.single && item.source.request.unpack == Unpack::Always;
    let promised = insisted || has_archive_name(item);
    match found {
        Format::Tar(codec) if codec.is_some() || promised || unpacks_all(item) => Ok(found),
        Format::Doubtful(codec) if promised => Ok(Format::Tar(codec)),
        Format::Zip if promised => Ok(found),
        _ if promised => Err(Fault::Fatal(
            Error::data("it is neither a tar nor a zip archive, or is cut short or corrupt")
                .hint("check that it is not an error page; `unpack: never` copies it as it is"),
        )),
        _ => Ok(Format::Other),
    }
}
