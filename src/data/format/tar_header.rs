//! Tells a tar's header by its checksum.

use std::ops::Range;

use tar::Header;

pub const BLOCK: usize = 512;

pub fn is_header(block: &[u8; BLOCK]) -> bool {
    const FIELD: Range<usize> = 148..156;
    let Ok(expected) = Header::from_byte_slice(block).cksum() else { return false };
    let sum = |value: fn(u8) -> i32| {
        let of = |bytes: &[u8]| bytes.iter().map(|&byte| value(byte)).sum::<i32>();
        of(block) - of(&block[FIELD]) + of(b"        ")
    };
    // Some old programs summed signed bytes.
    sum(i32::from) == expected as i32 || sum(|byte| (byte as i8).into()) == expected as i32
}
