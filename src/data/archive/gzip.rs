//! gzip as the program reads it: any number of members, then perhaps zeros that pad a tape block.

use std::io::{self, ErrorKind, Read};

use flate2::Crc;

use super::inflate::{Inflater, invalid};

const HAS_HEADER_SUM: u8 = 2;
const HAS_EXTRA: u8 = 4;
const HAS_NAME: u8 = 8;
const HAS_COMMENT: u8 = 16;

pub struct Gzip<R> {
    inflater: Inflater<R>,
    /// Of the member under way, if there is one.
    sum: Option<Crc>,
    /// How much of the inflater's output has been handed on.
    handed_on: usize,
}

impl<R: Read> Gzip<R> {
    pub fn new(input: R) -> Self {
        Self { inflater: Inflater::new(input), sum: None, handed_on: 0 }
    }

    fn number(&mut self, bytes: u32) -> io::Result<u32> {
        (0..bytes).try_fold(0, |number, index| {
            let byte = self.inflater.byte()?.ok_or(ErrorKind::UnexpectedEof)?;
            Ok(number | u32::from(byte) << (8 * index))
        })
    }

    fn skip(&mut self, bytes: u32) -> io::Result<()> {
        (0..bytes).try_for_each(|_| self.number(1).map(drop))
    }

    /// Returns false if there is no further member.
    fn start_member(&mut self) -> io::Result<bool> {
        let first = loop {
            match self.inflater.byte()? {
                None => return Ok(false),
                Some(0) => {}
                Some(byte) => break byte,
            }
        };
        if first != 0x1f || self.number(2)? != 0x088b {
            return Err(invalid("something other than gzip follows"));
        }
        let flags = self.number(1)? as u8;
        self.skip(6)?;
        if flags & HAS_EXTRA != 0 {
            self.number(2).and_then(|length| self.skip(length))?;
        }
        for text in [HAS_NAME, HAS_COMMENT] {
            while flags & text != 0 && self.number(1)? != 0 {}
        }
        self.skip(if flags & HAS_HEADER_SUM != 0 { 2 } else { 0 })?;
        self.inflater.start_stream();
        (self.sum, self.handed_on) = (Some(Crc::new()), 0);
        Ok(true)
    }
}

impl<R: Read> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.handed_on == self.inflater.output().len() {
            let Some(sum) = &mut self.sum else {
                if self.start_member()? { continue } else { return Ok(0) }
            };
            self.handed_on = self.inflater.decode()?;
            let new = &self.inflater.output()[self.handed_on..];
            sum.update(new);
            if new.is_empty() {
                let found = (sum.sum(), sum.amount());
                self.sum = None;
                if found != (self.number(4)?, self.number(4)?) {
                    return Err(invalid("its checksum does not match"));
                }
            }
        }
        let length = (&self.inflater.output()[self.handed_on..]).read(buffer)?;
        self.handed_on += length;
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::read::MultiGzDecoder;
    use flate2::{Compression, GzBuilder};
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// Hands its bytes out a few at a time.
    struct Trickle<'a>(&'a [u8], usize);

    impl Read for Trickle<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let length = self.1.min(buffer.len());
            self.0.read(&mut buffer[..length])
        }
    }

    fn read(mut decoder: impl Read) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        decoder.read_to_end(&mut bytes).ok().map(|_| bytes)
    }

    /// Pieces of noise, skewed so that some codes are long, and of repeats at every distance.
    fn content(pieces: &[(u8, usize, u64)]) -> Vec<u8> {
        let mut bytes = vec![0];
        for &(kind, length, mut state) in pieces {
            let distance =
                1 + state as usize % bytes.len().min([1, 40, 32_768][usize::from(kind % 3)]);
            for _ in 0..length {
                state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                bytes.push(match kind {
                    0..3 => bytes[bytes.len() - distance],
                    3 => (state >> 56) as u8,
                    _ => state.leading_zeros() as u8 * 4 + (state >> 40) as u8 % 4,
                });
            }
        }
        bytes
    }

    proptest! {
        #![proptest_config(Config { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn it_agrees_with_zlib_on_whole_cut_and_damaged_streams(
            pieces in prop::collection::vec((0..5u8, prop_oneof![8 => 0..300usize, 1 => 0..200_000usize], any::<u64>()), 0..30),
            level in 0..10u32,
            step in prop_oneof![1..3000usize, Just(usize::MAX)],
            damage in prop::collection::vec((any::<usize>(), 0..8u8), 4),
        ) {
            let plain = content(&pieces);
            let builder = GzBuilder::new().filename("name").comment("comment").extra([1, 2]);
            let mut encoder = builder.write(Vec::new(), Compression::new(level));
            for part in plain.chunks(plain.len() / 2 + 1) {
                encoder.write_all(part).and_then(|()| encoder.flush()).unwrap();
            }
            let packed = encoder.finish().unwrap();
            let twice = [&packed[..], &packed, &[0; 9]].concat();
            prop_assert!(read(Gzip::new(Trickle(&twice, step))) == Some(plain.repeat(2)));
            for (number, (place, bit)) in damage.into_iter().enumerate() {
                // Half of the damage falls in the first block's header.
                let body = packed.len() - 27;
                let place = 27 + place % if number % 2 == 0 { body } else { body.min(60) };
                prop_assert!(read(Gzip::new(Trickle(&packed[..place], step))).is_none());
                let mut damaged = packed.clone();
                damaged[place] ^= 1 << bit;
                prop_assert!(read(Gzip::new(&damaged[..])) == read(MultiGzDecoder::new(&damaged[..])));
            }
        }
    }
}
