//! One node's life, from the join to the exit code.

mod ending;
mod helper_socket;
mod joining;
pub mod launcher;
pub mod logs;
pub mod mpi;
pub mod process;
mod signals;
mod ssh;
mod state;
pub mod status;
pub mod steps;
mod supervisor;
mod telemetry;
mod under_init;
mod wind_up;

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use self::launcher::stand_in;
pub use self::state::{Phase, rounded};
use self::steps::{LifeCycle, Step};
pub use self::under_init::under_init;
use crate::gang::MOST_SPARES;
use crate::job::plan::Job;
use crate::job::programs::{REMOTE_SHELL, is_program};
use crate::os::init::{self, IfKilled};

/// Two pipes, two log files, its process, two sockets under MPI, two for a standby, and one to spare.
const FILES_A_RANK: usize = 10;
/// A link, a call back, and the two ends of a shell.
const FILES_A_PEER: usize = 4;

/// Becomes the init of the job and returns its exit code. No thread may have been started yet.
pub fn run(job: Job, of_platform: Option<Box<dyn Step>>) -> u8 {
    let (steps, oom_kills) = (LifeCycle::new(&job, of_platform), job.facts.oom_kills());
    let job = Arc::new(job);
    let last_words = |exit| ending::of_killed_supervisor(&job, &steps, exit, oom_kills);
    let if_killed = IfKilled { has_copies: false, last_words: &last_words };
    under_init::supervise(job.is_lone(), &if_killed, async |relay| {
        let ranks = job.ranks.count.max(job.mpi.num_procs.unwrap_or(0)) as usize;
        let held = if job.checkpoint.is_some() { crate::data::checkpoint::MOST_HELD } else { 0 };
        let spares = job.cluster.elastic.filter(|size| size.is_open).map_or(0, |_| MOST_SPARES);
        let peers = job.cluster.members.len() + if job.is_expendable() { 0 } else { spares };
        init::open_files::make_room_for(held + ranks * FILES_A_RANK + peers * FILES_A_PEER);
        supervisor::run(job.clone(), steps.clone(), relay).await
    })
}

/// Runs this process as one of the helpers that mpirun, sshd or the user's tools start, if that is
/// what it was called as.
pub fn run_helper(arguments: &[OsString]) -> Option<u8> {
    let program = Path::new(arguments.first()?).file_name()?.to_str()?;
    let result = match (program, arguments.get(1).and_then(|word| word.to_str())) {
        (REMOTE_SHELL | "ssh", _) => Ok(ssh::run_agent(&arguments[1..])),
        _ if is_program(program) => stand_in::run(program, arguments),
        (_, Some("__rank")) => mpi::run_shim(),
        (_, Some("__login")) => ssh::run_login(arguments.get(2)),
        _ => return None,
    };
    Some(result.unwrap_or_else(|error| {
        tracing::error!("{error}");
        error.exit_code()
    }))
}
