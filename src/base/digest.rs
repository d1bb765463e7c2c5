//! Short fingerprints that tell whether something has changed.

use std::io::{self, Read};

use ring::digest::{Context, SHA256};

const LENGTH: usize = 12;

pub struct Digest(Context);

impl Default for Digest {
    fn default() -> Self {
        Self(Context::new(&SHA256))
    }
}

impl Digest {
    pub fn of(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
        Self::over(parts).finish()
    }

    pub fn over(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let mut digest = Self::default();
        for part in parts {
            digest.add(part);
        }
        digest
    }

    /// The length goes in too, so that `ab`, `c` differs from `a`, `bc`.
    pub fn add(&mut self, part: impl AsRef<[u8]>) -> &mut Self {
        self.0.update(&part.as_ref().len().to_le_bytes());
        self.0.update(part.as_ref());
        self
    }

    pub fn add_reader(&mut self, mut reader: impl Read) -> io::Result<&mut Self> {
        let mut content = Context::new(&SHA256);
        let mut buffer = vec![0; 64 * 1024];
        loop {
            match reader.read(&mut buffer)? {
                0 => return Ok(self.add(content.finish())),
                length => content.update(&buffer[..length]),
            }
        }
    }

    /// The first 128 bits.
    pub fn number(self) -> u128 {
        u128::from_be_bytes(self.0.finish().as_ref().first_chunk().copied().unwrap_or_default())
    }

    pub fn finish(self) -> String {
        hex::encode(&self.0.finish().as_ref()[..LENGTH])
    }
}
