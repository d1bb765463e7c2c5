//! What a node keeps while it takes part.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use crate::base::error::{Error, Result};
use crate::data::checkpoint::folder::{Bookkeeping, Folder};
use crate::data::checkpoint::host::Setup;
use crate::data::checkpoint::messages::{Introduction, JobMark};
use crate::data::checkpoint::post::Outbox;
use crate::data::fault::{Fallible, Fault};
use crate::data::vault::Vault;

pub struct Member {
    pub setup: Arc<Setup>,
    pub vault: Option<Vault>,
    pub outbox: Outbox,
    pub book: RefCell<Option<Bookkeeping>>,
    /// `None` where another node keeps the folder.
    pub folder: Arc<Mutex<Option<Folder>>>,
    pub folder_replaced: Notify,
    /// The leader's questions are answered in turn, apart from its uploads.
    pub turn: tokio::sync::Mutex<()>,
    pub introduction: RefCell<Option<Introduction>>,
    pub job: RefCell<Option<JobMark>>,
    /// The leader has looked since this node last called it.
    pub may_call: Cell<bool>,
    /// Whether a save was under way when this attempt was stopped.
    pub was_saving: Cell<Option<bool>>,
    /// The paths that this process has fetched ahead, or tried to. The first restore takes them.
    pub fetched_ahead: RefCell<HashSet<PathBuf>>,
    pub restoring: RefCell<CancellationToken>,
    pub sending: RefCell<CancellationToken>,
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Fallible<T> + Send + 'static,
) -> Result<T> {
    spawn_blocking(work).await.map_err(Fault::from).flatten().map_err(Fault::into_error)
}

impl Member {
    pub fn new(setup: Arc<Setup>, vault: Option<Vault>, outbox: Outbox) -> Self {
        let (book, folder, folder_replaced, turn, introduction, job, may_call) = Default::default();
        let (was_saving, fetched_ahead, restoring, sending) = Default::default();
        Self {
            setup,
            vault,
            outbox,
            book,
            folder,
            folder_replaced,
            turn,
            introduction,
            job,
            may_call,
            was_saving,
            fetched_ahead,
            restoring,
            sending,
        }
    }

    pub fn url(&self) -> Option<String> {
        self.vault.as_ref().map(|vault| vault.identity.clone())
    }

    pub fn book(&self) -> Result<Bookkeeping> {
        self.book.borrow().clone().ok_or_else(|| Error::infrastructure("this node is not prepared"))
    }

    /// `None` on a node that keeps no folder.
    pub async fn with_folder<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Folder) -> Fallible<T> + Send + 'static,
    ) -> Result<Option<T>> {
        let folder = self.folder.clone();
        blocking(move || folder.lock().as_mut().map(work).transpose()).await
    }

    pub fn stop_sending(&self) {
        self.sending.take().cancel();
    }

    pub fn stop_restoring(&self) {
        self.restoring.take().cancel();
    }

    /// Those of a restore and of an upload that are asked for now.
    pub fn cancellations(&self) -> [CancellationToken; 2] {
        [&self.restoring, &self.sending].map(|token| token.borrow().clone())
    }
}
