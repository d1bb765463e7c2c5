//! `Content-Encoding: gzip`. Sizes, ranges and retries count the bytes as they are sent, so a
//! store only tells that an object is encoded (`Store::is_encoded`), and `Input` undoes it.

use std::io::Write;
use std::path::Path;

use bytes::{Buf, Bytes};
use flate2::write::MultiGzDecoder;

use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault};

const MAGIC: [u8; 2] = [0x1f, 0x8b];
/// Decoded bytes are handed on in pieces of about this size, however well they were packed.
const PIECE: usize = 256 << 10;

/// Whether this value of `Content-Encoding` names gzip.
pub fn is_gzip(content_encoding: &str) -> bool {
    let gzip = |name: &str| ["gzip", "x-gzip"].iter().any(|it| name.eq_ignore_ascii_case(it));
    content_encoding.split(',').map(str::trim).any(gzip)
}

/// Servers put the header on `.gz` files too, and those are wanted as they are.
pub fn must_be_undone(name: &Path, content_encoding: &str) -> bool {
    let ending = name.extension().unwrap_or_default().to_ascii_lowercase();
    let says_gzip = ["gz", "gzip", "tgz", "taz", "bgz", "svgz"].iter().any(|it| ending == *it);
    is_gzip(content_encoding) && !says_gzip
}

/// Bytes that only claim to be gzip pass through unchanged.
#[derive(Default)]
pub struct Decoder {
    sent: Bytes,
    state: State,
}

#[derive(Default)]
enum State {
    #[default]
    Undecided,
    Plain,
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
}

impl Decoder {
    pub fn feed(&mut self, bytes: Bytes) {
        self.sent =
            if self.sent.is_empty() { bytes } else { [&self.sent[..], &bytes].concat().into() };
        if matches!(self.state, State::Undecided) && self.sent.len() >= MAGIC.len() {
            self.state = match self.sent.starts_with(&MAGIC) {
                true => State::Gzip(Box::new(MultiGzDecoder::new(Vec::new()))),
                false => State::Plain,
            };
        }
    }

    /// The next decoded piece, or `None` until more is fed.
    pub fn next(&mut self) -> Fallible<Option<Bytes>> {
        let piece = match &mut self.state {
            State::Undecided => Bytes::new(),
            State::Plain => std::mem::take(&mut self.sent),
            State::Gzip(gzip) => {
                while !self.sent.is_empty() && gzip.get_ref().len() < PIECE {
                    let taken = gzip.write(&self.sent).map_err(damaged)?;
                    if taken == 0 {
                        return Err(damaged(std::io::ErrorKind::InvalidData.into()));
                    }
                    self.sent.advance(taken);
                }
                gzip.flush().map_err(damaged)?;
                std::mem::take(gzip.get_mut()).into()
            }
        };
        Ok(Some(piece).filter(|piece| !piece.is_empty()))
    }

    /// What is left once everything was fed and taken. Fails if the end is missing.
    pub fn finish(self) -> Fallible<Option<Bytes>> {
        let rest = match self.state {
            State::Gzip(gzip) => gzip.finish().map_err(damaged)?.into(),
            _ => self.sent,
        };
        Ok(Some(rest).filter(|rest| !rest.is_empty()))
    }
}

fn damaged(cause: std::io::Error) -> Fault {
    Error::data(format!("it was sent as gzip, which is cut short or corrupt: {cause}"))
        .hint("upload it again")
        .into()
}

#[cfg(test)]
mod tests {
    use flate2::Compression;
    use flate2::write::GzEncoder;

    use super::*;

    fn decode(sent: &[u8], step: usize) -> Fallible<Vec<u8>> {
        let (mut decoder, mut plain) = (Decoder::default(), Vec::new());
        for bytes in sent.chunks(step) {
            decoder.feed(Bytes::copy_from_slice(bytes));
            while let Some(piece) = decoder.next()? {
                assert!(piece.len() < 2 * PIECE);
                plain.extend(piece);
            }
        }
        plain.extend(decoder.finish()?.unwrap_or_default());
        Ok(plain)
    }

    #[test]
    fn every_member_is_decoded_in_small_pieces_and_a_cut_is_refused() {
        let plain = b"a,b\n".repeat(400_000);
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(&plain).unwrap();
        let sent = encoder.finish().unwrap().repeat(2);
        for step in [1, 700, sent.len()] {
            assert!(decode(&sent, step).unwrap() == plain.repeat(2));
            for cut in [2, 11, sent.len() / 2 + 5, sent.len() - 20, sent.len() - 1] {
                assert!(decode(&sent[..cut], step).is_err(), "{cut}");
            }
            for mislabelled in [&b""[..], b"\x1f", b"a,b"] {
                assert_eq!(decode(mislabelled, step).unwrap(), mislabelled);
            }
        }
    }
}
