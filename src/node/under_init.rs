//! Makes this process an init, and runs an event loop in its child.

use std::pin::pin;

use nix::unistd::Pid;

use super::logs::{self, Mode};
use super::process::command::has_terminal;
use crate::base::error::Context;
use crate::os::init::{self, IfKilled, Relay};

/// For a `supervisor` whose children are copies of trainit.
pub fn under_init(passes_on_terminal: bool, supervisor: impl AsyncFnOnce(&Relay) -> u8) -> u8 {
    let last_words = |exit| -> Vec<init::Chore> {
        vec![Box::new(move || tracing::error!("trainit's supervisor of the nodes {exit}"))]
    };
    let if_killed = IfKilled { has_copies: true, last_words: &last_words };
    supervise(passes_on_terminal, &if_killed, supervisor)
}

/// Runs `supervisor` in init's child, on one thread, with messages that never block.
pub fn supervise(
    passes_on_terminal: bool,
    if_killed: &IfKilled,
    supervisor: impl AsyncFnOnce(&Relay) -> u8,
) -> u8 {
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
            heeding_stops(&relay, logs::flush()).await;
        });
        // A name look-up may still be blocked on its thread.
        runtime.shutdown_background();
        if logs::volume::is_in_use() {
            init::announce_exit(code);
        }
        Ok(code)
    };
    report(init::run(|pipe, family| report(child(pipe, family)), if_killed))
}

/// A stop cuts short the waits of `work` for readers and volumes. Returns whether one came.
pub async fn heeding_stops(relay: &Relay, work: impl Future<Output = ()>) -> bool {
    let mut work = pin!(work);
    tokio::select! {
        () = &mut work => return false,
        () = relay.next_stop() => logs::set_mode(Mode::Stopped),
    }
    work.await;
    true
}
