//! Starting and stopping this node's processes: ranks, sshd and mpirun.

mod desk;
mod diagnose;
mod environment;
pub mod evidence;
mod hostname;
mod lookout;
mod mpi;
mod program;
mod rank_files;
mod remote;
mod run_dir;
mod shell;
mod spawn;
mod stand_in;
mod steps;
mod stop;
mod tools;
mod watched;
mod workload;

use std::ffi::OsString;
use std::path::Path;

pub use self::environment::Environment;
pub use self::mpi::Mpirun;
pub use self::program::Program;
pub use self::remote::BETTER_CAUSE_WAIT;
pub use self::run_dir::{RunDir, own_path};
pub use self::spawn::{Command, Spawner, has_terminal, pid_of};
pub use self::steps::{Step, Steps};
pub use self::stop::{Halt, Tree};
pub use self::tools::{Tools, try_sshd};
pub use self::workload::{Event, Launch, Workload};
use crate::error::Result;

/// Runs this process as one of the helpers that mpirun, sshd or the user's tools start, if that is
/// what it was called as.
pub fn run_helper(arguments: &[OsString]) -> Option<u8> {
    let program = Path::new(arguments.first()?).file_name()?.to_str()?;
    let result: Result<u8> = match (program, arguments.get(1).and_then(|word| word.to_str())) {
        (shell::AGENT | "ssh", _) => Ok(shell::run_agent(&arguments[1..])),
        _ if crate::launchers::is_program(program) => stand_in::run(program, arguments),
        (_, Some("__rank")) => mpi::run_shim(),
        (_, Some("__login")) => shell::run_login(arguments.get(2)),
        _ => return None,
    };
    Some(result.unwrap_or_else(|error| {
        tracing::error!("{error}");
        error.exit_code()
    }))
}
