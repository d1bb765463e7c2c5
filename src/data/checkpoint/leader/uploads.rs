//! Brings the newest whole snapshot into the store, again and again, and never holds the job up.

use std::time::{Duration, Instant};

use tokio::time::sleep;
use tracing::{info, warn};

use super::round::{Round, Uploader};
use super::state::{Leader, Reminder, rounded, title};
use crate::base::outcome::Failure;
use crate::data::vault::Vault;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const LONG_UPLOAD: Duration = Duration::from_secs(120);

pub enum Waited {
    Stored,
    Stuck(String),
    Failed(Failure),
}

impl Leader {
    pub async fn upload_forever(&self) {
        let Some(vault) = &self.vault else { return };
        let mut uploader = Uploader::new(self, vault);
        let mut reminder = Reminder::default();
        loop {
            let revision = self.revision.get();
            if revision == self.uploads.borrow().settled {
                self.revised.notified().await;
                continue;
            }
            let round = tokio::select! {
                round = uploader.round() => round,
                () = self.remind_of_long_upload(vault) => continue,
            };
            if !self.in_flight.take().is_empty() {
                self.release(Vec::new());
            }
            let failure = match round {
                Err(failure) => failure,
                Ok(round) => {
                    reminder = Reminder::default();
                    self.uploads.send_modify(|uploads| uploads.failing = None);
                    match round {
                        Round::Again => {}
                        Round::Settled(stuck) => self
                            .uploads
                            .send_modify(|it| (it.settled, it.stuck) = (revision, stuck)),
                        Round::Rival(number) => return self.give_way(vault, number).await,
                    }
                    continue;
                }
            };
            let since = self.uploads.borrow().failing.as_ref().map_or_else(Instant::now, |it| it.0);
            let why = format!("cannot upload to {}: {}", vault.name, failure.summary);
            if reminder.is_due(since.elapsed(), Duration::ZERO) {
                warn!("checkpoint: {why}; trying again; {}", self.last_safe());
            }
            self.announce(|standing| standing.trouble = Some(why));
            self.uploads.send_modify(|uploads| uploads.failing = Some((since, failure)));
            sleep((since.elapsed() / 4).clamp(FIRST_PAUSE, LONGEST_PAUSE)).await;
        }
    }

    async fn remind_of_long_upload(&self, vault: &Vault) {
        let (began, mut reminder) = (Instant::now(), Reminder::default());
        loop {
            sleep(Duration::from_secs(10)).await;
            if reminder.is_due(began.elapsed(), LONG_UPLOAD) {
                let why = format!(
                    "an upload to {} has been under way for {}",
                    vault.name,
                    rounded(began.elapsed())
                );
                info!("checkpoint: {why}; {}", self.last_safe());
                self.announce(|standing| standing.trouble = Some(why));
            }
        }
    }

    /// Until the whole snapshot is stored, or the store has been failing for `patience`.
    pub async fn wait_for_uploads(&self, patience: Duration) -> Waited {
        let (began, mut changes) = (Instant::now(), self.uploads.subscribe());
        loop {
            let uploads = changes.borrow_and_update().clone();
            match (uploads.fatal, uploads.failing) {
                (Some(failure), _) => return Waited::Failed(failure),
                _ if uploads.settled == self.revision.get() => {
                    return uploads.stuck.map_or(Waited::Stored, Waited::Stuck);
                }
                (_, Some((since, failure))) if since.max(began).elapsed() >= patience => {
                    let url = self.vault.as_ref().map_or("", |vault| &vault.name);
                    let (save, safe) = (title(&self.whole()), self.last_safe());
                    let summary =
                        format!("cannot store {save} at {url}: {}; {safe}", failure.summary);
                    let hint = "the save is whole in the checkpoint folder, and the same command on the same disks uploads it";
                    return Waited::Failed(Failure { summary, ..failure }.hint(hint));
                }
                // The sender lives as long as this leader.
                _ => drop(changes.changed().await),
            }
        }
    }
}
