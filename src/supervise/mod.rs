//! Runs this node's share of a job, from the join to the exit code.

mod ending;
mod hooks;
mod joining;
mod node;
mod prepare;
mod signals;
pub mod status;
mod timeline;
mod wind_up;

use std::rc::Rc;

use nix::unistd::Pid;

pub use self::hooks::{Hooks, NoHooks};
pub use self::timeline::{Phase, Timeline, rounded};
use crate::error::Context;
use crate::init::{self, Relay};
use crate::launch::has_terminal;
use crate::logs::{self, Patience};
use crate::plan::Job;

/// Becomes the init of the job and returns its exit code. No thread may have been started yet.
pub fn run(job: Job, hooks: Box<dyn Hooks>) -> u8 {
    under_init(job.is_lone(), async |relay| node::run(job, Rc::from(hooks), relay).await)
}

/// Runs `supervisor` in init's child, on one thread, with messages that never block.
pub fn under_init(passes_on_terminal: bool, supervisor: impl AsyncFnOnce(&Relay) -> u8) -> u8 {
    let report = |result: std::io::Result<u8>| {
        result.or_infrastructure("starting the supervisor").unwrap_or_else(|error| {
            tracing::error!("{error}");
            error.exit_code()
        })
    };
    let child = |pipe, family| {
        if !(passes_on_terminal && has_terminal()) {
            // Outside init's group it survives a SIGKILL to that group, and can end the ranks.
            nix::unistd::setpgid(Pid::this(), Pid::this())?;
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let relay = runtime.block_on(async { Relay::new(pipe, family) })?;
        logs::messages::queue_from_now_on();
        let tasks = tokio::task::LocalSet::new();
        let code = tasks.block_on(&runtime, supervisor(&relay));
        runtime.block_on(async {
            // The tasks hold the run directory, which goes when they do.
            drop(tasks);
            flush_logs(&relay).await;
        });
        // A name look-up may still be blocked on its thread.
        runtime.shutdown_background();
        Ok(code)
    };
    report(init::run(|pipe, family| report(child(pipe, family))))
}

/// A stop cuts short the wait for a reader that does not read.
async fn flush_logs(relay: &Relay) {
    tokio::select! {
        () = logs::flush() => return,
        () = relay.next_stop() => logs::set_patience(Patience::Stopped),
    }
    logs::flush().await;
}
