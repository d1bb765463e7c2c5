//! Runs this node's share of a job, from the join to the exit code.

mod ending;
mod hooks;
mod joining;
mod node;
mod prepare;
mod signals;
mod steps;
mod timeline;

use std::rc::Rc;

pub use self::hooks::{Hooks, NoHooks};
pub use self::steps::{Step, Steps};
pub use self::timeline::{Phase, Timeline};
use crate::error::Context;
use crate::init::{self, Relay};
use crate::logs;
use crate::plan::Job;

/// Becomes the init of the job and returns its exit code. No thread may have been started yet.
pub fn run(job: Job, hooks: Box<dyn Hooks>) -> u8 {
    under_init(async |relay| node::run(job, Rc::from(hooks), relay).await)
}

/// Runs `supervisor` in init's child, on one thread, with messages that never block.
pub fn under_init(supervisor: impl AsyncFnOnce(Relay) -> u8) -> u8 {
    let report = |result: std::io::Result<u8>| {
        result.or_infrastructure("starting the supervisor").unwrap_or_else(|error| {
            tracing::error!("{error}");
            error.exit_code()
        })
    };
    let child = |pipe, init| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let relay = runtime.block_on(async { Relay::new(pipe, init) })?;
        logs::messages::queue_from_now_on();
        let tasks = tokio::task::LocalSet::new();
        let code = tasks.block_on(&runtime, supervisor(relay));
        runtime.block_on(async {
            // The tasks hold the run directory, which goes when they do.
            drop(tasks);
            logs::flush().await;
        });
        // A name look-up may still be blocked on its thread.
        runtime.shutdown_background();
        Ok(code)
    };
    report(init::run(|pipe, init| report(child(pipe, init))))
}
