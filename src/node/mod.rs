//! One node's life, from the join to the exit code.

mod ending;
mod helper_modes;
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

use std::sync::Arc;

pub use self::helper_modes::run_helper;
pub use self::state::{Phase, rounded};
use self::steps::{LifeCycle, Step};
pub use self::under_init::under_init;
use crate::job::plan::Job;
use crate::os::init::{self, IfKilled};

/// Two pipes, two log files, its process and, under MPI, two sockets; and one to spare.
const FILES_A_RANK: usize = 8;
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
        init::open_files::make_room_for(
            ranks * FILES_A_RANK + job.cluster.members.len() * FILES_A_PEER,
        );
        supervisor::run(job.clone(), steps.clone(), relay).await
    })
}
