//! The operations that move data.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use tokio::sync::mpsc::UnboundedSender;

use super::checkpoint::{Checkpoints, Setup};
use super::probe::{self, Extent};
use super::request::{Request, Staged};
use super::share::{Sharing, SharingSetup};
use super::store::hub;
use super::transfer::{Engine, LimitSettings};
use super::upload::{self, Output, Peers, UploadContext};
use super::{dest, stage};
use crate::base::error::Result;
use crate::base::secret::redact_url;
use crate::os::host::Facts;

/// Make one for a node or a command, and clone it. It starts nothing until it is used, and keeps
/// no thread while it is idle. Its operations share a runtime, connections and credentials.
///
/// Each operation runs on threads of its own. Dropping its future cancels the work.
#[derive(Clone)]
pub struct Client {
    engine: Arc<Engine>,
    sharing: Arc<OnceLock<Arc<Sharing>>>,
}

impl Client {
    pub fn new(facts: &Facts, limits: LimitSettings) -> Self {
        Self { engine: Engine::new(facts, limits).into(), sharing: Arc::default() }
    }

    /// From now on it downloads together with the other nodes of a job.
    pub fn share(&self, setup: SharingSetup) -> &Sharing {
        self.sharing.get_or_init(|| Sharing::new(setup).into())
    }

    pub fn sharing(&self) -> Option<&Arc<Sharing>> {
        self.sharing.get()
    }

    /// The bytes done and the bytes in all (zero if unknown) of the transfer under way, if any.
    pub fn progress(&self) -> Option<(u64, u64)> {
        self.engine.shown.done_and_total()
    }

    /// For after the user's programs have run, which may have signed in anew.
    pub fn forget_credentials(&self) {
        self.engine.forget_credentials();
    }

    pub async fn stage(&self, requests: &[Request]) -> Result<Vec<Staged>> {
        if requests.is_empty() {
            return Ok(Vec::new());
        }
        let (requests, sharing) = (requests.to_vec(), self.sharing().cloned());
        let staging = self.engine.detach(move |session| {
            let requests = hub::placed(&requests, &session.facts)?;
            Ok((stage::run(session, &requests, sharing.as_ref())?, requests))
        });
        let (staged, requests) = staging.await?;
        dest::flush_later(requests.into_iter().map(|request| request.dest).collect());
        Ok(staged)
    }

    /// Gives up a job's claim on what it has staged, so that another share can take its place.
    pub async fn release(&self, requests: Vec<Request>) {
        if !requests.is_empty() {
            let facts = self.engine.facts();
            let release = move || {
                // One that cannot be placed was never staged.
                let placed = requests.chunks(1).flat_map(|one| hub::placed(one, &facts));
                placed.for_each(|one| dest::release(&one));
            };
            // It fails only if the runtime is shutting down.
            let _ = tokio::task::spawn_blocking(release).await;
        }
    }

    /// Checks that a source can be read, and writes nothing. A git repository has no extent.
    pub async fn probe(&self, request: &Request) -> Result<Option<Extent>> {
        let (name, request) = (redact_url(&request.source), request.clone());
        let probed = self.engine.detach(move |session| probe::run(session, &request)).await;
        probed.map_err(|error| error.context(name))
    }

    /// Checks that every output's URL can be written, by writing there.
    pub async fn try_outputs(&self, outputs: &[Output]) -> Result<()> {
        if outputs.is_empty() {
            return Ok(());
        }
        let outputs = outputs.to_vec();
        self.engine.detach(move |session| upload::try_writing(session, &outputs)).await
    }

    /// Uploads every output together with the other nodes.
    pub async fn upload(
        &self,
        outputs: &[Output],
        context: UploadContext,
        peers: Peers,
    ) -> Result<()> {
        let outputs = outputs.to_vec();
        self.engine.detach(move |session| upload::outputs(session, &outputs, &context, peers)).await
    }

    /// Starts to keep a job's checkpoints. `outgoing` takes pieces of text for other nodes.
    pub fn keep_checkpoints(
        &self,
        setup: Setup,
        outgoing: UnboundedSender<(Vec<usize>, String)>,
    ) -> Result<Checkpoints> {
        Checkpoints::start(self.engine.clone(), self.sharing().cloned(), setup, outgoing)
    }

    /// Uploads one file, quietly, to exactly `url`. `env` applies to this upload alone.
    pub async fn upload_file(
        &self,
        file: &Path,
        url: &str,
        env: &[(String, String)],
    ) -> Result<()> {
        let (file, url, env) = (file.to_owned(), url.to_owned(), env.to_vec());
        self.engine.detach(move |session| upload::file(session, &file, &url, &env)).await
    }
}
