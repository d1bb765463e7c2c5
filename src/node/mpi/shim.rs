//! The process that mpirun takes for a rank.
//!
//! It leaves only when the real rank has succeeded. After a failure or during a stop it stays, or
//! mpirun would kill the other ranks before they have saved.

use crate::base::cluster::Placement;
use crate::base::error::{Context, Result};
use crate::base::outcome::{Cause, Exit, Failure};
use crate::node::helper_socket::{self, Reply, Request};
use crate::node::process::environment::Environment;

/// Names the socket over which a rank talks to MPICH's launcher.
pub const PMI_FD: &str = "PMI_FD";

/// What Open MPI 5 ends a rank with, without a word on its stderr, when a peer's socket closes.
pub const LOST_PEER: u8 = 14;

pub fn run() -> Result<u8> {
    let env = Environment::of_this_process();
    let fd = env.get(PMI_FD).and_then(|fd| fd.to_str()?.parse().ok());
    let dir = std::env::current_dir().or_infrastructure("reading the working directory")?.into();
    crate::os::init::release_code();
    let run_dir = helper_socket::run_dir_from_environment()?;
    let reply = helper_socket::ask(&run_dir, &Request::Rank { env, dir }, fd);
    // Any other ending is the supervisor's to report.
    Ok(if matches!(reply, Ok((Reply::RankSucceeded, _))) { 0 } else { 1 })
}

/// Where mpirun placed a shim, from its variables.
pub fn placement(env: &Environment) -> Option<Placement> {
    let number =
        |names: [&str; 2]| names.iter().find_map(|name| env.get(name)?.to_str()?.parse().ok());
    Some(Placement {
        rank: number(["OMPI_COMM_WORLD_RANK", "PMI_RANK"])?,
        world_size: number(["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])?,
        local_rank: number(["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"])?,
        local_size: number(["OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"])?,
    })
}

/// The code that a rank gave to MPICH's `MPI_Abort`, from its stderr. That call expects the
/// launcher to kill the rank. The launcher kills only the shim, so the rank exits with another code.
pub fn aborted_with(stderr: &[String]) -> Option<u8> {
    stderr.iter().find_map(|line| {
        let (_, call) = line.split_once("application called MPI_Abort(")?;
        let code: i32 = call.split_once(')')?.0.rsplit(' ').next()?.parse().ok()?;
        Some((code as u8).max(1))
    })
}

/// For ranks that mpirun has left behind, whatever its own exit code.
pub fn abandoned(summary: String, host: &str) -> Failure {
    Failure::new(Cause::Launcher { exit: Exit::Code(1) }, summary)
        .on(host)
        .hint("see mpirun's lines in the leader's log; a rank may have exited without MPI_Finalize")
}
