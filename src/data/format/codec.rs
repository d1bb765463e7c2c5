//! Compressed streams as the programs read them: any number of members, then perhaps zeros that
//! pad a tape block. The libraries' own readers of several members refuse the zeros.

use std::io::{self, BufRead, ErrorKind, Read};

use bzip2::bufread::BzDecoder;
use flate2::bufread::GzDecoder;
use liblzma::bufread::XzDecoder;
use liblzma::stream::Stream;
use zstd::stream::raw::{self, DParameter, Operation};

use super::lz4::{self, Lz4};
use super::trailer::{skip_zeros, something_follows};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Codec {
    Gzip,
    Zstd,
    Bzip2,
    Xz,
    Lzma,
    Lz4,
}

impl Codec {
    pub fn of(head: &[u8]) -> Option<Self> {
        match head {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            _ if lz4::starts(head) => Some(Self::Lz4),
            // The second is the skippable frame that pzstd starts with.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [b'B', b'Z', b'h', b'1'..=b'9', ..] => Some(Self::Bzip2),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            _ => starts_like_lzma(head).then_some(Self::Lzma),
        }
    }

    /// Decodes every member of the input, and verifies their checksums.
    pub fn decoder<'a>(self, input: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::Gzip => Box::new(Members {
                current: Some(GzDecoder::new(input)),
                input: GzDecoder::get_mut,
                may_start: |byte| byte == 0x1f,
                next: |ended| Ok(GzDecoder::new(ended.into_inner())),
            }),
            Self::Zstd => Box::new(Members {
                current: Some(ZstdFrame::new(input)?),
                input: |frame| &mut frame.input,
                may_start: |byte| matches!(byte, 0x28 | 0x50..0x60),
                next: |ended| Ok(ZstdFrame { ended: false, ..ended }),
            }),
            Self::Bzip2 => Box::new(Members {
                current: Some(BzDecoder::new(input)),
                input: BzDecoder::get_mut,
                may_start: |byte| byte == b'B',
                next: |ended| Ok(BzDecoder::new(ended.into_inner())),
            }),
            Self::Xz | Self::Lzma => Box::new(Members {
                current: Some(xz_or_lzma(input)?),
                input: XzDecoder::get_mut,
                // The second is the usual first byte of lzma.
                may_start: |byte| matches!(byte, 0xfd | 0x5d),
                next: |ended| xz_or_lzma(ended.into_inner()),
            }),
            Self::Lz4 => Box::new(Lz4::new(input)),
        })
    }
}

/// The format has no magic number, but encoders write few of the possible headers.
fn starts_like_lzma(head: &[u8]) -> bool {
    let Some(&[properties, a, b, c, d, ref size @ .., 0]) = head.first_chunk::<14>() else {
        return false;
    };
    let (window, size) = (u32::from_le_bytes([a, b, c, d]), u64::from_le_bytes(*size));
    let is_round = window >= 4096
        && (window >> window.trailing_zeros() <= 3 || window.is_multiple_of(1 << 20));
    properties < 225 && is_round && (size == u64::MAX || (1..1 << 44).contains(&size))
}

struct Members<M, R> {
    /// A decoder that stops at the end of one member, and has read nothing beyond it.
    current: Option<M>,
    input: fn(&mut M) -> &mut R,
    /// Whether another member may start with this byte.
    may_start: fn(u8) -> bool,
    next: fn(M) -> io::Result<M>,
}

impl<M: Read, R: BufRead> Read for Members<M, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.current {
            let length = member.read(buffer)?;
            if length > 0 || buffer.is_empty() {
                return Ok(length);
            }
            self.current = match skip_zeros((self.input)(member))?.map(self.may_start) {
                None => None,
                Some(true) => self.current.take().map(self.next).transpose()?,
                Some(false) => return Err(something_follows()),
            };
        }
        Ok(0)
    }
}

fn xz_or_lzma<R: BufRead>(mut input: R) -> io::Result<XzDecoder<R>> {
    let stream = match input.fill_buf()?.first() {
        Some(0xfd) => Stream::new_stream_decoder(u64::MAX, 0)?,
        _ => Stream::new_lzma_decoder(u64::MAX)?,
    };
    Ok(XzDecoder::new_stream(input, stream))
}

/// Keeps its window for the next frame, of which a file may have millions.
struct ZstdFrame<R> {
    input: R,
    context: raw::Decoder<'static>,
    ended: bool,
}

impl<R> ZstdFrame<R> {
    fn new(input: R) -> io::Result<Self> {
        let mut context = raw::Decoder::new()?;
        context.set_parameter(DParameter::WindowLogMax(31))?;
        Ok(Self { input, context, ended: false })
    }
}

impl<R: BufRead> Read for ZstdFrame<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !self.ended && !buffer.is_empty() {
            let bytes = self.input.fill_buf()?;
            let (starved, step) = (bytes.is_empty(), self.context.run_on_buffers(bytes, buffer)?);
            self.input.consume(step.bytes_read);
            self.ended = step.remaining == 0;
            if step.bytes_written > 0 {
                return Ok(step.bytes_written);
            }
            if starved && !self.ended {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(0)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufReader, Write};

    use flate2::{Compression, GzBuilder};
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn pack(plain: &[u8]) -> Vec<u8> {
        let mut encoder = GzBuilder::new().filename("name").write(Vec::new(), Compression::fast());
        encoder.write_all(plain).unwrap();
        encoder.finish().unwrap()
    }

    fn unpack(packed: &[u8], step: usize) -> Result<Vec<u8>, ErrorKind> {
        let mut plain = Vec::new();
        let input = BufReader::with_capacity(step, packed);
        let read = Codec::Gzip.decoder(input).unwrap().read_to_end(&mut plain);
        read.map(|_| plain).map_err(|error| error.kind())
    }

    proptest! {
        #![proptest_config(Config { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn every_member_is_read_and_a_cut_or_damaged_end_is_refused(
            members in prop::collection::vec(prop_oneof![Just(vec![]), prop::collection::vec(0..9u8, 1..3000)], 1..5),
            padding in prop_oneof![Just(0), 1..600usize],
            step in 1..2000usize,
            cut in any::<usize>(),
        ) {
            let mut packed: Vec<u8> = members.iter().flat_map(|plain| pack(plain)).collect();
            let followed = |tail: &[u8]| unpack(&[&packed, &vec![0; padding], tail].concat(), step);
            prop_assert_eq!(followed(b""), Ok(members.concat()));
            prop_assert_eq!(followed(b"\n"), Err(ErrorKind::InvalidData));
            let last = pack(&members[0]);
            let part = &last[..1 + cut % (last.len() - 1)];
            prop_assert_eq!(followed(part), Err(ErrorKind::UnexpectedEof));
            let in_trailer = packed.len() - 1 - cut % 8;
            packed[in_trailer] ^= 1;
            prop_assert_eq!(unpack(&packed, step), Err(ErrorKind::InvalidInput));
        }
    }
}
