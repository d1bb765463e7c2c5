//! The decompressed bytes of a tar, handed out as slices of shared chunks.

use std::io::Read;

use bytes::Bytes;

use crate::data::fault::{Fallible, Fault};
use crate::data::format::codec::Codec;
use crate::data::source::input::Input;
use crate::data::transfer::buffers::read_fully;
use crate::data::transfer::session::Session;

type NextChunk<'a> = Box<dyn FnMut() -> Fallible<Option<Bytes>> + 'a>;

pub struct Stream<'a> {
    next_chunk: NextChunk<'a>,
    chunk: Bytes,
}

impl<'a> Stream<'a> {
    pub fn new(session: &'a Session, codec: Option<Codec>, input: &'a mut Input) -> Fallible<Self> {
        let next_chunk: NextChunk = match codec {
            None => Box::new(move || input.next_chunk()),
            Some(codec) => {
                let mut decoder: Box<dyn Read> =
                    codec.decoder(input).map_err(Fault::from_decoder)?;
                Box::new(move || {
                    session.check()?;
                    let chunk = session.buffers.fill(|buffer| read_fully(&mut decoder, buffer));
                    Ok(Some(chunk.map_err(Fault::from_decoder)?).filter(|chunk| !chunk.is_empty()))
                })
            }
        };
        Ok(Self { next_chunk, chunk: Bytes::new() })
    }

    /// Whether the next `take` has to fetch a chunk.
    pub fn is_drained(&self) -> bool {
        self.chunk.is_empty()
    }

    /// At least one byte and at most `most`, unless the stream has ended.
    pub fn take(&mut self, most: u64) -> Fallible<Option<Bytes>> {
        if self.chunk.is_empty() {
            let Some(chunk) = (self.next_chunk)()? else { return Ok(None) };
            self.chunk = chunk;
        }
        Ok(Some(self.chunk.split_to(most.min(self.chunk.len() as u64) as usize)))
    }
}
