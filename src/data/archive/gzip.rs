//! gzip as the program reads it: any number of members, then perhaps zeros that pad a tape block.
//! flate2's own reader of several members refuses the zeros.

use std::io::{self, BufRead, ErrorKind, Read};

use flate2::bufread::GzDecoder;

const FIRST_BYTE: u8 = 0x1f;

pub struct Gzip<R> {
    member: Option<GzDecoder<R>>,
}

impl<R: BufRead> Gzip<R> {
    pub fn new(input: R) -> Self {
        Self { member: Some(GzDecoder::new(input)) }
    }
}

impl<R: BufRead> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.member {
            let length = member.read(buffer)?;
            if length > 0 || buffer.is_empty() {
                return Ok(length);
            }
            let more = find_member(member.get_mut())?;
            let ended = self.member.take().filter(|_| more);
            self.member = ended.map(|ended| GzDecoder::new(ended.into_inner()));
        }
        Ok(0)
    }
}

/// Skips zeros, and returns whether another member follows.
fn find_member(input: &mut impl BufRead) -> io::Result<bool> {
    loop {
        let bytes = input.fill_buf()?;
        let zeros = bytes.iter().take_while(|&&byte| byte == 0).count();
        match bytes.first() {
            None => return Ok(false),
            Some(0) => input.consume(zeros),
            Some(&FIRST_BYTE) => return Ok(true),
            Some(_) => {
                let what = "something other than gzip follows";
                return Err(io::Error::new(ErrorKind::InvalidData, what));
            }
        }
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
        let read = Gzip::new(BufReader::with_capacity(step, packed)).read_to_end(&mut plain);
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
