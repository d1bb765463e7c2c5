//! The order of the leader's work: a meeting before each attempt, looks during it, and the end.

use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use tokio::sync::mpsc::UnboundedReceiver;
use tracing::warn;

use super::meeting::Abort;
use super::state::{Leader, title};
use super::uploads::Waited;
use super::verdicts::{Ending, Watcher};
use crate::base::error::Error;
use crate::base::outcome::Outcome;
use crate::data::checkpoint::judge::Writers;
use crate::data::checkpoint::messages::{Ask, Call, Notice};
use crate::data::checkpoint::study::say;

impl Leader {
    /// Returns when the job has ended, with whether its last save is safe.
    pub async fn conduct(&self, mut calls: UnboundedReceiver<Call>) -> Outcome {
        // There is a watcher only while the folders are those of an attempt that has been restored.
        let (mut watcher, mut met, mut next) = (None::<Watcher>, None, None);
        let mut everybody = Vec::new();
        let succeeded = loop {
            let due = watcher.as_ref().and_then(|watcher| watcher.due);
            let due = async move {
                match due {
                    Some(due) => tokio::time::sleep_until(due.into()).await,
                    None => pending().await,
                }
            };
            let call = match next.take() {
                Some(call) => Some(call),
                None => tokio::select! {
                    biased;
                    call = calls.recv() => Some(call.unwrap_or(Call::Finish { succeeded: false })),
                    () = due => None,
                },
            };
            match (call, &mut watcher) {
                (Some(Call::Finish { succeeded }), _) => break succeeded,
                // Parameter servers start first, and each of them calls.
                (Some(Call::Begin(attempt)), _) if met < Some(attempt.number) => {
                    let (number, is_elastic) = (attempt.number, attempt.is_elastic);
                    (watcher, met) = (None, Some(number));
                    everybody.clone_from(&attempt.nodes);
                    let overtaken = async {
                        loop {
                            match calls.recv().await {
                                Some(Call::Begin(later)) if later.number <= number => {}
                                Some(Call::Stirred) => {}
                                call => return call,
                            }
                        }
                    };
                    let resume = tokio::select! {
                        met = self.meet(attempt) => match met {
                            Ok(resume) => Ok(resume),
                            // The gang then halts the others, and may go on without that node.
                            Err(Abort::NodeFailed(node, failure)) if is_elastic => {
                                let go = Notice::Go { attempt: number, job: None, resume: Err(failure) };
                                self.nodes.tell(&[node], go);
                                continue;
                            }
                            Err(Abort::Failed(failure) | Abort::NodeFailed(_, failure)) => Err(failure),
                            Err(Abort::NodeLost) => continue,
                        },
                        call = overtaken => {
                            next = call;
                            continue;
                        }
                    };
                    if resume.is_ok() {
                        watcher.insert(Watcher::default()).stir();
                    }
                    let job = self.job.borrow().clone().filter(|_| resume.is_ok());
                    self.nodes.tell(&everybody, Notice::Go { attempt: number, job, resume });
                }
                (Some(Call::Secure { leaving }), _) => {
                    if watcher.is_some() {
                        // The next meeting would take a stop's save for a dead writer's.
                        self.last_look(false).await;
                        next = self.wait_for_files_of(&leaving, &mut calls).await;
                    }
                    self.nodes.tell(&[self.setup.me], Notice::Secured);
                }
                (Some(Call::Stirred), Some(watcher)) => watcher.stir(),
                (None, Some(watcher)) => watcher.look(self).await,
                _ => {}
            }
        };
        self.nodes.tell(&everybody, Notice::StopRestoring);
        let ending = match watcher {
            Some(_) => Some(self.last_look(succeeded).await),
            None => None,
        };
        let outcome = self.finish(ending, succeeded).await;
        self.nodes.tell(&everybody, Notice::Over);
        outcome
    }

    /// Until the whole snapshot is stored, or those nodes are gone. Returns a call that came first.
    async fn wait_for_files_of(
        &self,
        leaving: &[usize],
        calls: &mut UnboundedReceiver<Call>,
    ) -> Option<Call> {
        let mut stored = pin!(self.wait_for_uploads(self.setup.final_patience));
        while self.vault.is_some() && !self.nodes.present(leaving).is_empty() {
            tokio::select! {
                // The next meeting comes upon the same trouble, if there is any.
                _ = &mut stored => break,
                () = tokio::time::sleep(Duration::from_millis(100)) => {}
                call = calls.recv() => if !matches!(call, Some(Call::Stirred)) {
                    return call;
                },
            }
        }
        None
    }

    async fn finish(&self, ending: Option<Ending>, succeeded: bool) -> Outcome {
        let stored = match &self.vault {
            // A meeting that has failed has said why, and has waited for the store already.
            Some(_) if ending.is_some() || self.uploads.borrow().failing.is_none() => {
                self.wait_for_uploads(self.setup.final_patience).await
            }
            _ => Waited::Stored,
        };
        let Some(Ending { writers, is_of_all, left_out, obstacle }) = ending else {
            if !matches!(stored, Waited::Stored) {
                warn!("checkpoint: {} is not stored; {}", title(&self.whole()), self.last_safe());
            }
            return Ok(());
        };
        if let Some(first) = left_out.first() {
            let why = obstacle.unwrap_or_else(|| say(&first.name, "is temporary"));
            let is_deliberate = matches!(writers, Writers::Succeeded | Writers::Stopped);
            let files = Vec::from_iter(&left_out);
            let rescued = match self
                .vault
                .as_ref()
                .filter(|_| is_deliberate && matches!(stored, Waited::Stored))
            {
                Some(vault) => Some(self.rescue(vault, "unfinished", &files).await),
                None => None,
            };
            match rescued {
                None => {
                    warn!("checkpoint: the last save is not whole: {why}; {}", self.last_safe())
                }
                Some(Ok(place)) => {
                    warn!("checkpoint: the last save is not whole: {why}; its files are in {place}")
                }
                Some(Err(cause)) => {
                    let cause = format!(
                        "the last save is not whole ({why}), and its files cannot be kept: {cause}"
                    );
                    return Err(Error::infrastructure(cause)
                        .hint("they are in the checkpoint folder")
                        .into());
                }
            }
        }
        if is_of_all {
            let has_succeeded = writers == Writers::Succeeded;
            self.nodes.ask(&self.company().keepers, Ask::Close { has_succeeded }).await;
        }
        let lost = |why: &str| {
            let cause =
                format!("{} is not stored: {why}; {}", title(&self.whole()), self.last_safe());
            Error::infrastructure(cause)
                .hint("run the same command again, to go on from what is safe")
        };
        match stored {
            // It has been the job's failure since.
            Waited::Failed(failure)
                if !succeeded
                    && self.uploads.borrow().fatal.as_ref() == Some(&failure)
                    && writers == Writers::Dead =>
            {
                Ok(())
            }
            Waited::Failed(failure) => Err(failure),
            Waited::Stuck(why) => Err(lost(&why).into()),
            Waited::Stored if succeeded && !is_of_all && self.vault.is_some() => {
                let cause = "a node was lost before its last files were stored";
                Err(Error::infrastructure(cause)
                    .hint("run the same command again, to go on from what is safe")
                    .into())
            }
            Waited::Stored => Ok(()),
        }
    }
}
