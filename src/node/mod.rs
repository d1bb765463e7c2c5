//! Runs this node's share of a job, from the join to the exit code.

mod ending;
mod helper_socket;
mod hooks;
mod joining;
pub mod launcher;
pub mod logs;
pub mod mpi;
mod prepare;
pub mod process;
mod signals;
mod ssh;
pub mod status;
pub mod steps;
mod supervisor;
mod telemetry;
mod timeline;
mod wind_up;

use std::pin::pin;
use std::rc::Rc;

use nix::unistd::Pid;

pub use self::hooks::{Hooks, NoHooks, Recorder};
use self::logs::Patience;
use self::process::spawn::has_terminal;
pub use self::timeline::{Phase, rounded};
use crate::base::error::Context;
use crate::job::plan::Job;
use crate::os::init::{self, IfKilled, Relay};

/// Two pipes, two log files, its process and, under MPI, two sockets; and one to spare.
const FILES_A_RANK: usize = 8;
/// A link, a call back, and the two ends of a shell.
const FILES_A_PEER: usize = 4;

/// Becomes the init of the job and returns its exit code. No thread may have been started yet.
pub fn run(job: Job, hooks: Box<dyn Hooks>) -> u8 {
    let (hooks, oom_kills) = (Rc::<dyn Hooks>::from(hooks), job.facts.oom_kills());
    let last_words = |exit| ending::of_killed_supervisor(&job, &*hooks, exit, oom_kills);
    let if_killed = IfKilled { has_copies: false, last_words: &last_words };
    supervise(job.is_lone(), &if_killed, async |relay| {
        let ranks = job.procs.max(job.mpi.num_procs.unwrap_or(0)) as usize;
        init::open_files::make_room_for(
            ranks * FILES_A_RANK + job.cluster.members.len() * FILES_A_PEER,
        );
        supervisor::run(job.clone(), hooks.clone(), relay).await
    })
}

/// For a `supervisor` whose children are copies of trainit.
pub fn under_init(passes_on_terminal: bool, supervisor: impl AsyncFnOnce(&Relay) -> u8) -> u8 {
    let last_words = |exit| -> Vec<init::Chore> {
        vec![Box::new(move || tracing::error!("trainit's supervisor of the nodes {exit}"))]
    };
    supervise(
        passes_on_terminal,
        &IfKilled { has_copies: true, last_words: &last_words },
        supervisor,
    )
}

/// Runs `supervisor` in init's child, on one thread, with messages that never block.
fn supervise(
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
async fn heeding_stops(relay: &Relay, work: impl Future<Output = ()>) -> bool {
    let mut work = pin!(work);
    tokio::select! {
        () = &mut work => return false,
        () = relay.next_stop() => logs::set_patience(Patience::Stopped),
    }
    work.await;
    true
}
