//! trainit under the other names by which mpirun, sshd and the user's tools start it.

use std::ffi::OsString;
use std::path::Path;

use super::launcher::stand_in;
use super::{mpi, ssh};
use crate::base::error::Result;
use crate::job::programs::{REMOTE_SHELL, is_program};

/// Runs this process as one of the helpers that mpirun, sshd or the user's tools start, if that is
/// what it was called as.
pub fn run_helper(arguments: &[OsString]) -> Option<u8> {
    let program = Path::new(arguments.first()?).file_name()?.to_str()?;
    let result: Result<u8> = match (program, arguments.get(1).and_then(|word| word.to_str())) {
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
