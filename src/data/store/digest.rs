//! The hashes that an object's bytes must have.

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::base::error::Error;
use crate::data::fault::Fault;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Digest {
    Sha256([u8; 32]),
    /// git's SHA-1 of `blob SIZE\0` and the bytes. The object must be listed with its size.
    GitBlob([u8; 20]),
}

/// Hashes an object's bytes, which it must be given in order.
#[derive(Clone)]
pub struct Check {
    wanted: Digest,
    is_given: bool,
    context: Context,
}

#[derive(Debug)]
pub struct Mismatch {
    /// Whether the user gave the digest, and not the store.
    pub is_given: bool,
    /// Such as "its sha256 is 12ab, not 34cd".
    cause: String,
}

impl Check {
    /// Against the `sha256` setting.
    pub fn given(sha256: [u8; 32]) -> Self {
        Self { is_given: true, ..Self::listed(Digest::Sha256(sha256), 0) }
    }

    /// Against what the store says of an object of this size.
    pub fn listed(wanted: Digest, size: u64) -> Self {
        let mut context;
        match wanted {
            Digest::Sha256(_) => context = Context::new(&SHA256),
            Digest::GitBlob(_) => {
                context = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
                context.update(format!("blob {size}\0").as_bytes());
            }
        }
        Self { wanted, is_given: false, context }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.context.update(bytes);
    }

    pub fn finish(self) -> Result<(), Mismatch> {
        let (kind, wanted) = match &self.wanted {
            Digest::Sha256(wanted) => ("sha256", &wanted[..]),
            Digest::GitBlob(wanted) => ("git hash", &wanted[..]),
        };
        let found = self.context.finish();
        if found.as_ref() == wanted {
            return Ok(());
        }
        let cause = format!("its {kind} is {}, not {}", hex::encode(found), hex::encode(wanted));
        Err(Mismatch { is_given: self.is_given, cause })
    }
}

impl From<Mismatch> for Fault {
    fn from(Mismatch { is_given, cause }: Mismatch) -> Self {
        match is_given {
            true => Error::data(cause).hint("if the data was meant to change, update `sha256`"),
            false => Error::data(format!("{cause} as listed"))
                .hint("the store, or a proxy on the way, has a damaged copy: try again, or upload it again"),
        }
        .into()
    }
}
