//! Fetches a generation: ahead of the meeting, and as the leader orders.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use tokio::time::sleep;
use tracing::{debug, info, warn};

use super::state::{Member, blocking};
use crate::base::error::{ErrorKind, Result};
use crate::base::plural::counted;
use crate::data::checkpoint::folder::{Bookkeeping, Folder, ledger};
use crate::data::checkpoint::messages::Restore;
use crate::data::checkpoint::saves::Catalog;
use crate::data::checkpoint::settings::Resume;
use crate::data::fault::shown;
use crate::data::names::path_of;
use crate::data::vault::Vault;

impl Member {
    /// Finds mistakes, and fetches what this node will probably need while the others still come.
    pub async fn prepare(&self) -> Result<()> {
        let dir = self.setup.settings.dir.clone();
        let book = blocking(move || Bookkeeping::open(&dir)).await?;
        self.book.replace(Some(book.clone()));
        let Some(vault) = &self.vault else { return Ok(()) };
        let ahead = async {
            // The meeting comes upon the same error, if it matters.
            let _ =
                self.fetch_ahead(vault, book).await.inspect_err(|why| debug!("checkpoint: {why}"));
            Ok(())
        };
        tokio::try_join!(vault.try_out(), ahead).map(drop)
    }

    async fn fetch_ahead(&self, vault: &Vault, book: Bookkeeping) -> Result<()> {
        let found = match self.setup.settings.resume {
            Resume::Nothing => None,
            Resume::Latest => vault.open(None, true, false).await?.latest,
            Resume::Generation(number) => vault.open(Some(number), false, false).await?.asked,
        };
        let Some(generation) = found else { return Ok(()) };
        let (setup, url) = (self.setup.clone(), self.url());
        let plan = move || {
            let Some(lock) = book.try_lock()? else { return Ok(None) };
            let Some(fetching) = book.try_lock_for_fetching()? else { return Ok(None) };
            let mut folder = Folder::open(book, lock, &setup.settings, url.as_deref())?;
            let ledger = &folder.ledger;
            if ledger.run == generation.run && ledger.sequence > generation.snapshot.sequence {
                return Ok(None);
            }
            folder.place = setup.likely_place;
            let wanted =
                folder.plan_ahead(&Catalog::new(generation.snapshot), setup.settings.restore)?;
            Ok(Some((wanted, (folder, fetching))))
        };
        // The folder stays locked meanwhile, so nodes that share it fetch nothing twice.
        let Some((wanted, _locks)) = blocking(plan).await? else { return Ok(()) };
        self.fetched_ahead.replace(wanted.iter().map(|file| file.to.clone()).collect());
        vault.fetch(wanted).await.map(drop)
    }

    pub async fn restore(&self, order: Arc<Restore>) -> Result<()> {
        let (began, scope) = (Instant::now(), self.setup.settings.restore);
        let fetched_ahead = Arc::new(self.fetched_ahead.take());
        let mut plan = loop {
            let (own, ahead) = (order.clone(), fetched_ahead.clone());
            let Some(mut plan) = self.with_folder(move |it| it.plan(&own, scope, &ahead)).await?
            else {
                return Ok(());
            };
            let Some(vault) = &self.vault else { break plan };
            vault.offer(std::mem::take(&mut plan.offered));
            let keys = Vec::from_iter(plan.fetch.iter().map(|file| file.stored.key.clone()));
            let is_patient = order.is_restart && began.elapsed() < self.setup.restart_patience;
            let damage = match vault.fetch(std::mem::take(&mut plan.fetch)).await {
                Err(why)
                    if why.kind == ErrorKind::Infrastructure
                        && is_patient
                        && !why.message.contains("disk is full") =>
                {
                    warn!(
                        "checkpoint: cannot fetch from {}: {}; trying again",
                        vault.name, why.message
                    );
                    sleep(Duration::from_secs(1)).await;
                    continue;
                }
                fetched => fetched.map_err(|why| {
                    why.context(format_args!("cannot restore from {}", vault.name))
                })?,
            };
            let say =
                |at: usize, how: &str| format!("{} {how}", shown(&path_of(&plan.names[at].0)));
            let (logs, saves): (Vec<_>, Vec<_>) =
                damage.iter().partition(|it| plan.names[it.index].1);
            if let Some(first) = saves.first() {
                let keys = saves.iter().map(|it| keys[it.index].clone()).collect();
                let how = say(first.index, &first.how);
                return Err(vault.damaged(order.generation.unwrap_or(0), &how, keys).await);
            }
            logs.iter()
                .take(3)
                .for_each(|it| warn!("checkpoint: the log {}", say(it.index, &it.how)));
            break plan;
        };
        let ((files, bytes), is_leader) =
            (std::mem::take(&mut plan.lacking), self.setup.me == self.setup.leader);
        self.with_folder(move |folder| {
            folder.apply(plan, &order)?;
            if !is_leader {
                ledger::forget(&folder.book);
            }
            Ok(())
        })
        .await?;
        if let Some(vault) = self.vault.as_ref().filter(|_| files > 0) {
            info!(
                "checkpoint: restored {} ({}) from {}",
                counted(files, "file"),
                ByteSize(bytes),
                vault.name
            );
        }
        Ok(())
    }
}
