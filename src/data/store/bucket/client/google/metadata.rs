//! The token of the machine's own service account, from Google's metadata server.
//!
//! Off Google's cloud nothing answers, and a public bucket should not wait for that. So a read goes
//! without a token if none comes soon. If the bucket then refuses, the server gets its full time.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use object_store::gcp::GcpCredentialProvider;

use crate::data::fault::Fallible;
use crate::data::store::bucket::client::tokens::{self, Transport};
use crate::data::transfer::within;

const QUICK_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Metadata {
    provider: GcpCredentialProvider,
    /// The provider's.
    transport: Transport,
    has_given: AtomicBool,
    seems_absent: AtomicBool,
}

impl Metadata {
    pub fn new(provider: GcpCredentialProvider, transport: Transport) -> Self {
        Self { provider, transport, has_given: false.into(), seems_absent: false.into() }
    }

    pub async fn token(&self) -> Fallible<String> {
        let token = self.provider.get_credential().await.map_err(tokens::fault)?;
        self.has_given.store(true, Relaxed);
        Ok(token.bearer.clone())
    }

    pub async fn token_for_reading(&self) -> Fallible<Option<String>> {
        if self.has_given.load(Relaxed) {
            return self.token().await.map(Some);
        }
        if self.seems_absent.load(Relaxed) {
            return Ok(None);
        }
        match within(QUICK_TIMEOUT, self.token()).await {
            Ok(Ok(token)) => Ok(Some(token)),
            Ok(Err(fault)) if self.transport.was_busy() => Err(fault),
            _ => {
                self.seems_absent.store(true, Relaxed);
                Ok(None)
            }
        }
    }
}
