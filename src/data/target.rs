//! A store's writing side, with retries.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::base::secret::redact_url;
use crate::data::fault::Fallible;
use crate::data::location::Location;
use crate::data::request::Request;
use crate::data::store::sink::{Draft, Drafted, Outgoing, Sink};
use crate::data::store::{Kind, Listing, Object};
use crate::data::transfer::{Backoff, Session, retry, within};

pub struct Target {
    /// Fit for a log.
    pub name: String,
    /// The same for the same place, however it was signed.
    pub identity: String,
    pub location: Location,
    pub sink: Box<dyn Sink>,
    pub session: Session,
}

impl Target {
    pub fn open(session: &Session, url: &str, env: &[(String, String)]) -> Fallible<Self> {
        Self::with_limits_of(session.with_env(env)?, url)
    }

    pub fn with_limits_of(session: Session, url: &str) -> Fallible<Self> {
        let location = Location::parse(url)?;
        Ok(Self {
            name: redact_url(url),
            identity: location.identity(),
            sink: location.store()?.sink(&session)?,
            location,
            session,
        })
    }

    pub fn at_once(&self) -> usize {
        match self.sink.pace().at_once {
            // Such a sink batches its files, so they do not take a connection each.
            many @ 256.. => many,
            files => files.min(self.session.limits.connections),
        }
    }

    pub async fn retry<T, F: Future<Output = Fallible<T>>>(
        &self,
        attempt: impl FnMut() -> F,
    ) -> Fallible<T> {
        retry(&self.name, &self.session.limits, &self.session.progress, attempt).await
    }

    pub async fn stored(&self, name: &Path) -> Fallible<Option<Object>> {
        let names = [name];
        Ok(self.retry(|| self.sink.stored(&names)).await?.pop().flatten())
    }

    /// The names of all stored files. It gives up early, as a stopped job has little time.
    pub async fn list(&self) -> Fallible<Vec<PathBuf>> {
        let store = self.location.store()?.open(&Request::default(), &self.session)?;
        let listing =
            within(self.session.limits.idle_timeout, self.retry(|| store.list())).await??;
        let Listing::Folder(objects) = listing else { return Ok(Vec::new()) };
        Ok(objects.into_iter().filter(|it| it.kind != Kind::Folder).map(|it| it.name).collect())
    }

    /// An attempt that gets further than any before it renews the allowance.
    pub async fn send(
        &self,
        file: &Arc<Outgoing>,
        name: &Path,
        draft: Option<&Path>,
    ) -> Drafted<'_> {
        let (mut backoff, mut furthest) = (Backoff::new(&self.session.limits), 0);
        loop {
            let total = AtomicU64::new(0);
            let sent = |bytes| {
                total.fetch_add(bytes, Relaxed);
                self.session.progress.add(bytes);
            };
            let result = self.sink.send(file, name, draft, &sent).await;
            let reached = total.into_inner();
            let fault = match result {
                Ok(draft) => {
                    // A small file may be sent only when it is published.
                    self.session.progress.add(file.size.saturating_sub(reached));
                    return Ok(draft);
                }
                Err(fault) => fault,
            };
            self.session.progress.undo(reached);
            // A file that was cut short under the reader is no fault of the disk's.
            file.confirm()?;
            if reached > furthest {
                furthest = reached;
                backoff.renew();
            }
            backoff.pause(fault, &self.name, &self.session.progress).await?;
        }
    }

    pub async fn publish(&self, mut draft: Box<dyn Draft + '_>) -> Fallible<()> {
        let mut backoff = Backoff::new(&self.session.limits);
        while let Err(fault) = draft.publish().await {
            if let Err(fault) = backoff.pause(fault, &self.name, &self.session.progress).await {
                draft.discard().await;
                return Err(fault);
            }
        }
        Ok(())
    }

    /// Returns false if the name is taken.
    pub async fn publish_if_free(&self, mut draft: Box<dyn Draft + '_>) -> Fallible<bool> {
        let mut backoff = Backoff::new(&self.session.limits);
        let result = loop {
            let fault = match draft.publish_if_free().await {
                Ok(true) => return Ok(true),
                Ok(false) => break Ok(false),
                Err(fault) => fault,
            };
            if let Err(fault) = backoff.pause(fault, &self.name, &self.session.progress).await {
                break Err(fault);
            }
        };
        draft.discard().await;
        result
    }
}
