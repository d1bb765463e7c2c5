//! DEFLATE decoding (RFC 1951), where most of the time of staging goes.
//!
//! The libraries that are fast enough either cannot stream (libdeflate) or need an assembler and
//! autotools to build (ISA-L). This decoder owns both of its buffers and keeps a margin after each,
//! so its one loop never has to stop inside a symbol. The tests compare it with zlib-rs.

use std::io::{self, ErrorKind, Read};

use super::huffman::{self, END, LITERAL, LONGER, RARE, SIZE, Table};

const WINDOW: usize = 32 << 10;
const OUTPUT: usize = WINDOW + (256 << 10);
const INPUT: usize = 64 << 10;
/// More than a block's header, and than one turn of the loop reads or writes.
const MARGIN: usize = 1024;
const SYMBOL_BITS: u32 = 11;
const DISTANCE_BITS: u32 = 8;
const COPY: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Header,
    Stored(usize),
    Coded,
}

struct Memory {
    input: [u8; INPUT + MARGIN],
    output: [u8; OUTPUT + MARGIN],
    symbols: Table,
    distances: Table,
}

pub struct Inflater<R> {
    reader: R,
    memory: Box<Memory>,
    /// The next bit of the input, and the end of the bytes that are there.
    bit: usize,
    filled: usize,
    reader_ended: bool,
    /// The end of the output, which starts with the window.
    written: usize,
    state: State,
    last_block: bool,
}

pub fn invalid(what: &'static str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, what)
}

impl<R: Read> Inflater<R> {
    pub fn new(reader: R) -> Self {
        let memory = Box::new(Memory {
            input: [0; INPUT + MARGIN],
            output: [0; OUTPUT + MARGIN],
            symbols: [0; SIZE],
            distances: [0; SIZE],
        });
        let (state, last_block) = (State::Header, false);
        Self {
            reader,
            memory,
            bit: 0,
            filled: 0,
            reader_ended: false,
            written: 0,
            state,
            last_block,
        }
    }

    /// The next whole byte before or after a stream.
    pub fn byte(&mut self) -> io::Result<Option<u8>> {
        self.bit = self.bit.next_multiple_of(8);
        self.fill()?;
        Ok((self.bit / 8 < self.filled).then(|| self.take(8) as u8))
    }

    pub fn start_stream(&mut self) {
        (self.written, self.state, self.last_block) = (0, State::Header, false);
    }

    pub fn output(&self) -> &[u8] {
        &self.memory.output[..self.written]
    }

    /// Decodes some more, and returns where in `output` it starts. At the stream's end there is none.
    pub fn decode(&mut self) -> io::Result<usize> {
        if self.written >= OUTPUT {
            self.memory.output.copy_within(self.written - WINDOW..self.written, 0);
            self.written = WINDOW;
        }
        let start = self.written;
        while self.written < OUTPUT && !(self.last_block && self.state == State::Header) {
            self.fill()?;
            let result = match self.state {
                State::Header => self.header(),
                State::Stored(left) => self.stored(left),
                State::Coded => self.coded(),
            };
            // What was made of the bytes past the end means nothing, not even as an error.
            if self.bit > self.filled * 8 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            result?;
        }
        Ok(start)
    }

    /// Makes sure of a margin of input, unless the reader has ended.
    fn fill(&mut self) -> io::Result<()> {
        let next = self.bit / 8;
        if self.reader_ended || self.filled - next >= MARGIN {
            return Ok(());
        }
        self.memory.input.copy_within(next..self.filled, 0);
        (self.filled, self.bit) = (self.filled - next, self.bit % 8);
        while self.filled < MARGIN && !self.reader_ended {
            let length = self.reader.read(&mut self.memory.input[self.filled..INPUT])?;
            self.filled += length;
            self.reader_ended = length == 0;
        }
        Ok(())
    }

    fn peek(&self) -> u64 {
        load(&self.memory.input, self.bit / 8) >> (self.bit % 8)
    }

    fn take(&mut self, count: u32) -> usize {
        let value = low(self.peek(), count);
        self.bit += count as usize;
        value
    }

    fn header(&mut self) -> io::Result<()> {
        self.last_block = self.take(1) == 1;
        let mut lengths = [0u8; 320];
        let (symbols, distances) = match self.take(2) {
            0 => {
                self.bit = self.bit.next_multiple_of(8);
                let length = self.take(16);
                self.state = State::Stored(length);
                let agrees = length ^ self.take(16) == 0xffff;
                return if agrees {
                    Ok(())
                } else {
                    Err(invalid("a stored block's length is damaged"))
                };
            }
            1 => {
                for (range, length) in
                    [(0..144, 8), (144..256, 9), (256..280, 7), (280..288, 8), (288..320, 5)]
                {
                    lengths[range].fill(length);
                }
                (288, 32)
            }
            2 => {
                let counts = (self.take(5) + 257, self.take(5) + 1);
                self.code_lengths(&mut lengths[..counts.0 + counts.1]).ok_or_else(bad_codes)?;
                counts
            }
            _ => return Err(invalid("a block is of an unknown type")),
        };
        let (first, second) = lengths[..symbols + distances].split_at(symbols);
        let memory = &mut *self.memory;
        self.state = State::Coded;
        let usable =
            huffman::build(&mut memory.symbols, SYMBOL_BITS, first, huffman::literal_or_length)
                && huffman::build(&mut memory.distances, DISTANCE_BITS, second, huffman::distance);
        if usable { Ok(()) } else { Err(bad_codes()) }
    }

    fn code_lengths(&mut self, lengths: &mut [u8]) -> Option<()> {
        const ORDER: [usize; 19] =
            [16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15];
        let mut own = [0u8; 19];
        for &symbol in &ORDER[..self.take(4) + 4] {
            own[symbol] = self.take(3) as u8;
        }
        huffman::build(&mut self.memory.symbols, 7, &own, |symbol| symbol << 16).then_some(())?;
        let mut done = 0usize;
        while done < lengths.len() {
            let entry =
                Some(self.memory.symbols[low(self.peek(), 7)]).filter(|entry| entry & RARE == 0)?;
            self.bit += (entry & 63) as usize;
            let (length, count) = match entry >> 16 {
                16 => (lengths[done.checked_sub(1)?], self.take(2) + 3),
                17 => (0, self.take(3) + 3),
                18 => (0, self.take(7) + 11),
                length => (length as u8, 1),
            };
            lengths.get_mut(done..done + count)?.fill(length);
            done += count;
        }
        Some(())
    }

    fn stored(&mut self, left: usize) -> io::Result<()> {
        let start = self.bit / 8;
        let length = left.min(self.filled - start).min(OUTPUT - self.written);
        if length == 0 && left > 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let Memory { input, output, .. } = &mut *self.memory;
        output[self.written..][..length].copy_from_slice(&input[start..][..length]);
        self.bit += 8 * length;
        self.written += length;
        self.state = if left == length { State::Header } else { State::Stored(left - length) };
        Ok(())
    }

    fn coded(&mut self) -> io::Result<()> {
        // The loop reads ahead. Only at the very end may that go past the bytes that are there.
        let stop = if self.reader_ended { self.filled + 16 } else { self.filled - 32 };
        let (memory, bit, written) = (&mut *self.memory, &mut self.bit, &mut self.written);
        if fastest_symbols(memory, bit, stop, written).map_err(invalid)? {
            self.state = State::Header;
        }
        Ok(())
    }
}

fn bad_codes() -> io::Error {
    invalid("a block's codes are damaged")
}

#[inline(always)]
fn load(input: &[u8; INPUT + MARGIN], at: usize) -> u64 {
    input.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |bytes| u64::from_le_bytes(*bytes))
}

#[inline(always)]
fn low(bits: u64, count: u32) -> usize {
    (bits & ((1 << (count & 63)) - 1)) as usize
}

type Ended = Result<bool, &'static str>;

fn fastest_symbols(
    memory: &mut Memory,
    bit: &mut usize,
    stop: usize,
    written: &mut usize,
) -> Ended {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("bmi2") && is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "bmi2,avx2")]
        fn modern(memory: &mut Memory, bit: &mut usize, stop: usize, written: &mut usize) -> Ended {
            symbols(memory, bit, stop, written)
        }
        // SAFETY: the processor has just been found to have both features.
        return unsafe { modern(memory, bit, stop, written) };
    }
    symbols(memory, bit, stop, written)
}

/// Decodes until the input reaches `stop`, the output is full, or the block ends (true).
#[inline(always)]
fn symbols(memory: &mut Memory, bit: &mut usize, stop: usize, written: &mut usize) -> Ended {
    let Memory { input, output, symbols, distances } = memory;
    let (mut next, mut out, stop) = (*bit / 8, *written, stop.min(INPUT + 16));
    // Only the low six bits of `count` matter, so a whole entry can be subtracted from it.
    let (mut bits, mut count) = (0u64, 0u32);
    macro_rules! refill {
        () => {
            bits |= load(input, next) << (count & 63);
            next += 7 - (count >> 3 & 7) as usize;
            count |= 56;
        };
    }
    macro_rules! consume {
        ($entry:expr) => {
            bits >>= $entry & 63;
            count = count.wrapping_sub($entry);
        };
    }
    // A length or a distance: the entry's base plus its extra bits.
    macro_rules! number {
        ($entry:expr) => {{
            let extra = low(bits, $entry) >> ($entry >> 8 & 63);
            consume!($entry);
            ($entry >> 16) as usize + extra
        }};
    }
    macro_rules! literal {
        ($entry:expr) => {
            consume!($entry);
            output[out] = ($entry >> 16) as u8;
            out += 1;
        };
    }
    macro_rules! second_table {
        ($table:expr, $entry:expr) => {{
            consume!($entry);
            $table[(($entry >> 16) as usize + low(bits, $entry >> 8 & 15)) % SIZE]
        }};
    }
    refill!();
    consume!((*bit % 8) as u32);
    refill!();
    let mut entry = symbols[low(bits, SYMBOL_BITS)];
    // Each turn starts with 56 bits, and refills before it could use more.
    let ended = loop {
        if next >= stop || out >= OUTPUT {
            break Ok(false);
        }
        if entry & LITERAL != 0 {
            literal!(entry);
            entry = symbols[low(bits, SYMBOL_BITS)];
            if entry & LITERAL != 0 {
                literal!(entry);
                entry = symbols[low(bits, SYMBOL_BITS)];
                if entry & LITERAL != 0 {
                    literal!(entry);
                    entry = symbols[low(bits, SYMBOL_BITS)];
                    refill!();
                    continue;
                }
            }
            refill!();
        }
        if entry & RARE != 0 {
            if entry & LONGER != 0 {
                entry = second_table!(symbols, entry);
            }
            if entry & LITERAL != 0 {
                literal!(entry);
                refill!();
                entry = symbols[low(bits, SYMBOL_BITS)];
                continue;
            }
            if entry & RARE != 0 {
                count = count.wrapping_sub(entry);
                break if entry & END != 0 { Ok(true) } else { Err("a code is not in use") };
            }
            refill!();
        }
        let length = number!(entry);
        entry = distances[low(bits, DISTANCE_BITS)];
        if entry & RARE != 0 {
            if entry & LONGER != 0 {
                entry = second_table!(distances, entry);
            }
            if entry & RARE != 0 {
                break Err("a code is not in use");
            }
        }
        let distance = number!(entry);
        // At most 44 bits have gone, so the next look-up can overlap the refill and the copy.
        entry = symbols[low(bits, SYMBOL_BITS)];
        refill!();
        let Some(from) = out.checked_sub(distance) else {
            break Err("a match lies before the start");
        };
        repeat(output, from, out, length);
        out += length;
    };
    (*bit, *written) = (next * 8 - (count & 63) as usize, out);
    ended
}

/// Copies a match, in pieces that may run past its end.
#[inline(always)]
fn repeat(output: &mut [u8; OUTPUT + MARGIN], from: usize, to: usize, length: usize) {
    let distance = to - from;
    if distance >= length.min(COPY) {
        output.copy_within(from..from + COPY, to);
        let mut done = COPY;
        while done < length {
            output.copy_within(from + done..from + done + COPY, to + done);
            done += COPY;
        }
    } else if distance == 1 {
        let piece = [output[from]; COPY];
        for done in (0..length).step_by(COPY) {
            output[to + done..][..COPY].copy_from_slice(&piece);
        }
    } else {
        // Each copy doubles the part that repeats correctly.
        let mut done = 0;
        while done < length {
            let piece = (distance + done).min(length - done);
            output.copy_within(from..from + piece, to + done);
            done += piece;
        }
    }
}
