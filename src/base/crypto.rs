//! Random numbers, and the algorithms that every TLS connection uses.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;

use crate::base::error::{Error, Result};

/// 256 bits that nobody can guess.
pub fn random_hex() -> Result<String> {
    let random = ring::rand::generate::<[u8; 32]>(&ring::rand::SystemRandom::new());
    let failed = |_| Error::infrastructure("the kernel gave no random numbers");
    Ok(hex::encode(random.map_err(failed)?.expose()))
}

#[expect(deprecated, reason = "the provider with post-quantum key exchange is a large C library")]
pub fn tls_provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
