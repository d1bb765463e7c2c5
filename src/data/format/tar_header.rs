//! Tells a tar's header by its checksum.

use std::ops::Range;

use tar::Header;

pub const BLOCK: usize = 512;

pub fn is_header(block: &[u8; BLOCK]) -> bool {
    const FIELD: Range<usize> = 148..156;
    let Ok(expected) = Header::from_byte_slice(block).cksum() else { return false };
    let field = &block[FIELD];
    let unsigned = sum(block) - sum(field) + sum(b"        ");
    // Some old programs summed signed bytes.
    let high = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte >= 128).count() as u32;
    expected == unsigned || expected == unsigned.wrapping_sub(256 * (high(block) - high(field)))
}

/// Of at most a block, eight bytes at a time, in four counters of 16 bits.
fn sum(bytes: &[u8]) -> u32 {
    const EVEN: u64 = 0x00ff_00ff_00ff_00ff;
    let mut counters = 0;
    for word in bytes.as_chunks().0 {
        let word = u64::from_le_bytes(*word);
        counters += (word & EVEN) + (word >> 8 & EVEN);
    }
    [0, 16, 32, 48].iter().map(|shift| u32::from((counters >> shift) as u16)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sum_may_be_of_signed_or_unsigned_bytes() {
        for byte in [1, b'a', 0x80, 0xff] {
            let is_accepted = |sum: i32| {
                let mut block = [byte; BLOCK];
                block[400..].fill(b'z');
                block[148..156]
                    .copy_from_slice(format!("{:06o}\0 ", sum + 8 * 32 + 112 * 122).as_bytes());
                is_header(&block)
            };
            assert!(is_accepted(392 * i32::from(byte)));
            assert!(byte == 0x80 || is_accepted(392 * i32::from(byte as i8)));
            assert!(!is_accepted(392 * i32::from(byte) + 1));
        }
    }
}
