//! Starts processes off the event loop, one at a time, so that none slips past a stop.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use tokio::process::Child;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::base::error::{Context, Error, Result};
use crate::node::process::off_loop;

/// A start that takes longer is stuck on a volume.
const START_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Starts {
    turn: Arc<Mutex<()>>,
    /// Each token is replaced when it is cancelled, so later starts are not affected.
    queued: RefCell<CancellationToken>,
    under_way: RefCell<CancellationToken>,
}

impl Starts {
    /// A stop that waits for this start goes on only at the caller's next `await`, so the caller
    /// has time to mark the process as internal.
    pub async fn run(
        &self,
        start: impl FnOnce() -> Result<Child> + Send + 'static,
    ) -> Result<Child> {
        let queued = self.queued.borrow().clone();
        let turn = queued.run_until_cancelled(self.turn.clone().lock_owned()).await;
        let turn = turn.ok_or_else(|| Error::infrastructure("the job is stopping"))?;
        let under_way = self.under_way.borrow().clone();
        let start = move || {
            let mut started = start();
            if under_way.is_cancelled() {
                // It has done no work yet, and the stop may be over. It may have ended already.
                let _ = started.as_mut().map(Child::start_kill);
            }
            (started, turn)
        };
        off_loop::run(start).await.or_infrastructure("starting a process")?.0
    }

    /// Refuses the queued starts, and gives the one that is under way a moment to finish.
    pub(super) async fn settle(&self) {
        self.queued.take().cancel();
        let _turn = tokio::time::timeout(START_WAIT, self.turn.lock()).await;
        self.abandon();
    }

    /// If the start that is under way ever finishes, its process is killed.
    pub(super) fn abandon(&self) {
        self.under_way.take().cancel();
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    fn shell(script: &str) -> Result<Child> {
        Ok(tokio::process::Command::new("/bin/sh").args(["-c", script]).spawn().unwrap())
    }

    #[tokio::test]
    async fn a_stop_refuses_queued_starts_and_a_stuck_one_dies_when_it_gets_through() {
        let (starts, (release, stuck)) = (Starts::default(), std::sync::mpsc::channel());
        let (late, queued, ()) = futures::join!(
            starts.run(move || {
                stuck.recv().unwrap();
                shell("exec sleep 60")
            }),
            starts.run(|| panic!("it was started after the stop")),
            async {
                starts.settle().await;
                release.send(()).unwrap();
            }
        );
        assert_eq!(late.unwrap().wait().await.unwrap().signal(), Some(libc::SIGKILL));
        assert_eq!(queued.unwrap_err().message, "the job is stopping");
        assert!(starts.run(|| shell("sleep 0.1")).await.unwrap().wait().await.unwrap().success());
    }
}
