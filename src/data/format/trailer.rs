//! What may follow a member of a compressed stream: zeros that pad a tape block, and no junk.

use std::io::{self, BufRead, ErrorKind};

/// Returns the byte after the zeros, and leaves it unread.
pub fn skip_zeros(input: &mut impl BufRead) -> io::Result<Option<u8>> {
    loop {
        let bytes = input.fill_buf()?;
        let zeros = bytes.iter().take_while(|&&byte| byte == 0).count();
        if zeros == 0 {
            return Ok(bytes.first().copied());
        }
        input.consume(zeros);
    }
}

pub fn something_follows() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "something else follows the compressed data")
}
