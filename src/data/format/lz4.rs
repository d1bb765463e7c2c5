//! lz4 as the program reads it: frames of the present, the legacy and the skippable kind, in any
//! order. The library reads one frame, and does not see where a legacy frame ends.

use std::io::{self, BufRead, ErrorKind, Read};
use std::ops::{Range, RangeInclusive};

use lz4_flex::frame::FrameDecoder;

use super::trailer::{skip_zeros, something_follows};
use crate::data::transfer::buffers::read_fully;

const FRAME: u32 = 0x184d_2204;
const FRAME_BYTES: &[u8] = &FRAME.to_le_bytes();
const LEGACY: u32 = 0x184c_2102;
const SKIPPABLE: RangeInclusive<u32> = 0x184d_2a50..=0x184d_2a5f;
const LEGACY_BLOCK: usize = 8 << 20;
const LONGEST_PACKED_BLOCK: u32 = (LEGACY_BLOCK + LEGACY_BLOCK / 255 + 16) as u32;

enum Place {
    BetweenFrames,
    InFrame,
    InLegacyFrame,
}

/// Hands the library the magic number that has been read already, and then the rest.
struct Rewound<R> {
    magic: &'static [u8],
    input: R,
}

impl<R: Read> Read for Rewound<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.magic.is_empty() { self.input.read(buffer) } else { self.magic.read(buffer) }
    }
}

pub struct Lz4<R: BufRead> {
    frames: FrameDecoder<Rewound<R>>,
    place: Place,
    packed: Vec<u8>,
    block: Vec<u8>,
    unread: Range<usize>,
}

impl<R: BufRead> Lz4<R> {
    pub fn new(input: R) -> Self {
        let (frames, place) =
            (FrameDecoder::new(Rewound { magic: &[], input }), Place::BetweenFrames);
        Self { frames, place, packed: Vec::new(), block: Vec::new(), unread: 0..0 }
    }

    fn input(&mut self) -> &mut R {
        &mut self.frames.get_mut().input
    }

    /// Zero for padding of any length, and at the end.
    fn word(&mut self) -> io::Result<u32> {
        let mut bytes = [0; 4];
        match (read_fully(self.input(), &mut bytes)?, u32::from_le_bytes(bytes)) {
            (4, word) | (_, word @ 0) => Ok(word),
            _ => Err(ErrorKind::UnexpectedEof.into()),
        }
    }

    fn enter_frame(&mut self, magic: u32) -> io::Result<()> {
        self.place = match magic {
            FRAME => {
                self.frames.get_mut().magic = FRAME_BYTES;
                Place::InFrame
            }
            LEGACY => Place::InLegacyFrame,
            _ if SKIPPABLE.contains(&magic) => {
                let length = self.word()?.into();
                if io::copy(&mut self.input().take(length), &mut io::sink())? < length {
                    return Err(ErrorKind::UnexpectedEof.into());
                }
                Place::BetweenFrames
            }
            _ => return Err(something_follows()),
        };
        Ok(())
    }

    fn read_legacy_block(&mut self, length: u32) -> io::Result<()> {
        self.packed.resize(length as usize, 0);
        self.frames.get_mut().read_exact(&mut self.packed)?;
        self.block.resize(LEGACY_BLOCK, 0);
        let length = lz4_flex::block::decompress_into(&self.packed, &mut self.block);
        self.unread = 0..length.map_err(|cause| io::Error::new(ErrorKind::InvalidData, cause))?;
        Ok(())
    }
}

impl<R: BufRead> Read for Lz4<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() && !buffer.is_empty() {
            match self.place {
                Place::BetweenFrames => match skip_zeros(self.input())? {
                    None => return Ok(0),
                    Some(_) => self.word().and_then(|magic| self.enter_frame(magic))?,
                },
                Place::InFrame => match self.frames.read(buffer)? {
                    0 => self.place = Place::BetweenFrames,
                    length => return Ok(length),
                },
                Place::InLegacyFrame => match self.word()? {
                    0 => self.place = Place::BetweenFrames,
                    length @ ..=LONGEST_PACKED_BLOCK => self.read_legacy_block(length)?,
                    magic => self.enter_frame(magic)?,
                },
            }
        }
        let length = (&self.block[self.unread.clone()]).read(buffer)?;
        self.unread.start += length;
        Ok(length)
    }
}

fn split_word(bytes: &[u8]) -> Option<(u32, &[u8])> {
    bytes.split_first_chunk().map(|(word, rest)| (u32::from_le_bytes(*word), rest))
}

/// The magic number of the first frame that is not skippable, and what follows it.
fn first_frame(mut head: &[u8]) -> Option<(u32, &[u8])> {
    loop {
        let (magic, rest) = split_word(head)?;
        if !SKIPPABLE.contains(&magic) {
            return Some((magic, rest));
        }
        head = split_word(rest).and_then(|(length, rest)| rest.get(length as usize..))?;
    }
}

pub fn starts(head: &[u8]) -> bool {
    matches!(first_frame(head), Some((FRAME | LEGACY, _)))
}

/// The first bytes of the content, if the first block has as many. The library yields nothing
/// before it has a whole block, and 8 MiB is too much to hold for each file that is looked at.
pub fn peek<const N: usize>(head: &[u8]) -> Option<[u8; N]> {
    const IS_STORED: u32 = 1 << 31;
    const HAS_SIZE: u8 = 1 << 3;
    let (length, block) = match first_frame(head)? {
        (FRAME, rest) => {
            split_word(rest.get(if rest.first()? & HAS_SIZE == 0 { 3 } else { 11 }..)?)
        }
        (_, rest) => split_word(rest),
    }?;
    let block = &block[..block.len().min((length & !IS_STORED) as usize)];
    if length & IS_STORED != 0 {
        return block.first_chunk().copied();
    }
    let (mut bytes, mut plain) = (block.iter().copied(), Vec::with_capacity(N));
    while plain.len() < N {
        let token = bytes.next()?;
        let literals = run_length(token >> 4, &mut bytes)?;
        plain.extend(bytes.by_ref().take(literals.min(N - plain.len())));
        if plain.len() < N {
            let distance = u16::from_le_bytes([bytes.next()?, bytes.next()?]).into();
            for _ in 0..(run_length(token & 15, &mut bytes)? + 4).min(N - plain.len()) {
                plain.push(*plain.get(plain.len().checked_sub(distance)?)?);
            }
        }
    }
    plain.try_into().ok()
}

fn run_length(nibble: u8, bytes: &mut impl Iterator<Item = u8>) -> Option<usize> {
    let (mut length, mut goes_on) = (usize::from(nibble), nibble == 15);
    while goes_on {
        let byte = bytes.next()?;
        (length, goes_on) = (length + usize::from(byte), byte == 255);
    }
    Some(length)
}
