//! Look-up tables for the prefix codes of DEFLATE (RFC 1951).
//!
//! An entry holds all that its symbol means: in bits 0 to 5 how many bits to consume, extra bits
//! included; in 8 to 11 how many of them are the code; flags; and from 16 up the literal, the
//! base of the length or distance, or where a second table for longer codes starts.

pub const LITERAL: u32 = 1 << 31;
/// An end of block, a second table, or an unused code.
pub const RARE: u32 = 1 << 15;
pub const LONGER: u32 = 1 << 14;
pub const END: u32 = 1 << 13;

/// Room for the first table and all second ones, which complete codes bound at 2342 entries.
pub const SIZE: usize = 4096;
pub type Table = [u32; SIZE];

pub fn literal_or_length(symbol: u32) -> u32 {
    match symbol {
        0..256 => LITERAL | symbol << 16,
        256 => RARE | END,
        257..265 => (symbol - 254) << 16,
        265..285 => {
            let extra = (symbol - 261) / 4;
            (((4 + (symbol - 261) % 4) << extra) + 3) << 16 | extra
        }
        285 => 258 << 16,
        _ => RARE,
    }
}

pub fn distance(symbol: u32) -> u32 {
    match symbol {
        0..4 => (symbol + 1) << 16,
        4..30 => {
            let extra = symbol / 2 - 1;
            (((2 + symbol % 2) << extra) + 1) << 16 | extra
        }
        _ => RARE,
    }
}

/// Fills `table` for the code with these lengths; its first part is indexed by `root` bits.
/// Returns false if they describe no usable code.
pub fn build(table: &mut Table, root: u32, lengths: &[u8], meaning: impl Fn(u32) -> u32) -> bool {
    let mut counts = [0u32; 16];
    lengths.iter().for_each(|&length| counts[usize::from(length)] += 1);
    let (mut first_codes, mut used) = ([0u32; 16], 0);
    for length in 1..16 {
        first_codes[length] = used << 1;
        used = first_codes[length] + counts[length];
    }
    // Encoders leave a code incomplete only when it has one symbol, or none.
    if used != 1 << 15 && (counts[1] > 1 || counts[2..].iter().any(|&count| count > 0)) {
        return false;
    }
    let first = 1usize << root;
    table[..first].fill(RARE);
    // Codes are stored with their first bit lowest.
    let codes = || {
        let mut next = first_codes;
        (0u32..).zip(lengths).filter(|(_, length)| **length > 0).map(move |(symbol, &length)| {
            let code = &mut next[usize::from(length)];
            *code += 1;
            (symbol, u32::from(length), ((*code - 1).reverse_bits() >> (32 - length)) as usize)
        })
    };
    for (_, length, code) in codes().filter(|&(_, length, _)| length > root) {
        let pointer = &mut table[code % first];
        *pointer = (*pointer).max(RARE | LONGER | (length - root) << 8 | root);
    }
    let mut free = first;
    for (symbol, mut length, mut code) in codes() {
        let (mut start, mut size) = (0, first);
        if length > root {
            let pointer = &mut table[code % first];
            size = 1 << (*pointer >> 8 & 15);
            if *pointer >> 16 == 0 {
                *pointer |= (free as u32) << 16;
                free += size;
            }
            (start, length, code) = ((*pointer >> 16) as usize, length - root, code >> root);
        }
        let entry = meaning(symbol) + (length << 8 | length);
        let Some(slots) = table.get_mut(start + code..start + size) else { return false };
        slots.iter_mut().step_by(1 << length).for_each(|slot| *slot = entry);
    }
    true
}
