//! Tells the leader when the folder has changed, and what is in it.

use std::collections::HashSet;
use std::future::pending;
use std::time::Duration;

use tokio::io::unix::AsyncFd;
use tokio::time::sleep;

use super::state::{Member, blocking};
use crate::base::error::Result;
use crate::data::checkpoint::folder::{Bookkeeping, Folder};
use crate::data::checkpoint::messages::{Call, Looked, Message};
use crate::data::checkpoint::sight::Ranks;
use crate::data::names::{Name, name_of};

/// Events are taken in batches: often while a save is written, and seldom if only logs are.
const BUSY_PAUSE: Duration = Duration::from_millis(40);

const IDLE_PAUSE: Duration = Duration::from_millis(250);

/// A process that a signal ends may still flush its files for this long.
const LAST_FLUSH: Duration = Duration::from_millis(150);

impl Member {
    /// Tells the leader whenever there is something new to look at.
    pub async fn watch(&self) {
        loop {
            let replaced = self.folder_replaced.notified();
            let events = self.with_folder(|folder| Ok(folder.watch.events())).await;
            let watching = async {
                let Ok(Some(events)) = events else { return pending().await };
                // SAFETY: an `OwnedFd` stays open, and the same, until it is dropped.
                let events = events.and_then(|events| unsafe { AsyncFd::register(events) }.ok());
                loop {
                    let look = |it: &mut Folder| Ok((it.catch_up(), it.watch.pause()));
                    let (is_stirred, pause) =
                        self.with_folder(look).await.ok().flatten().unwrap_or_default();
                    if is_stirred {
                        self.stir();
                    }
                    match (pause, &events) {
                        (None, Some(events)) => {
                            sleep(if is_stirred { BUSY_PAUSE } else { IDLE_PAUSE }).await;
                            let _ = events.readable().await.map(|mut ready| ready.clear_ready());
                        }
                        _ => sleep(pause.unwrap_or(IDLE_PAUSE)).await,
                    }
                }
            };
            tokio::select! {
                () = replaced => {}
                () = watching => {}
            }
        }
    }

    pub fn stir(&self) {
        if self.may_call.take() {
            self.outbox.send(&[self.setup.leader], Message::Call(Call::Stirred));
        }
    }

    pub async fn take_for_logs(&self, names: Vec<Name>) {
        let take = move |folder: &mut Folder| {
            names.iter().for_each(|name| folder.watch.take_for_log(name));
            Ok(())
        };
        drop(self.with_folder(take).await);
        self.stir();
    }

    pub async fn look(
        &self,
        book: Bookkeeping,
        hold: Vec<(u32, Name)>,
        is_last: bool,
    ) -> Result<Looked> {
        self.may_call.set(true);
        let (folder, setup, was_saving) =
            (self.folder.clone(), self.setup.clone(), self.was_saving.get());
        let look = move || {
            // Before the listing: a file that is closed in between is then listed as it ended up.
            let before = setup.host.ranks();
            let open = setup.host.writing(&book.root, !hold.is_empty());
            let open =
                open.iter().filter_map(|path| path.strip_prefix(&book.root).ok()).map(name_of);
            let mut looked = Looked {
                writing: Vec::from_iter(HashSet::<Name>::from_iter(open)),
                ..Looked::default()
            };
            let (mut was_saving, mut went_on, mut is_cut_off) = (was_saving, false, false);
            if let Some(folder) = folder.lock().as_mut() {
                if is_last {
                    folder.watch.rescan();
                }
                if let Some((at, open)) = setup.host.stopped_at() {
                    folder.catch_up();
                    was_saving =
                        was_saving.or(Some(folder.unjudged_since.is_some_and(|since| since <= at)));
                    let open = Vec::from_iter(
                        open.iter().filter_map(|it| it.strip_prefix(&book.root).ok()).map(name_of),
                    );
                    went_on = folder.watch.last_write(&[]) > at + LAST_FLUSH;
                    // Unless the script wrote on, it has left what it had open as it was.
                    is_cut_off = open.iter().any(|name| folder.is_unjudged(name))
                        && !went_on
                        && folder.watch.last_write(&open) <= at;
                }
                looked.sight = folder.sight();
                let own = hold.iter().filter(|(place, _)| *place == folder.place).map(|it| &it.1);
                let own = Vec::from_iter(own.filter(|_| setup.settings.url.is_some()));
                folder.hold(&own);
            } else {
                looked.sight.still = Duration::MAX;
            }
            looked.ranks = match (before, setup.host.ranks()) {
                (Ranks::Stopped(mut how), _) => {
                    how.is_cut_off = is_cut_off;
                    (how.was_saving, how.went_on) = (was_saving == Some(true), went_on);
                    Ranks::Stopped(how)
                }
                (Ranks::Running, Ranks::Running) => Ranks::Running,
                // Also if they ended during the look, which then shows neither state.
                _ => Ranks::Broken,
            };
            Ok((looked, was_saving))
        };
        let (looked, was_saving) = blocking(look).await?;
        self.was_saving.set(was_saving);
        Ok(looked)
    }
}
