//! `trainit fleet`: drives plain machines over ssh. It copies this binary to each host and starts
//! it there as the entrypoint, so it knows nothing of how a node runs.
//!
//! Each part uses only those before it: `protocol`, the host's `agent`, `ssh`, the `operator`'s
//! side and the `commands`. `local` needs none of them.

mod agent;
mod args;
mod commands;
mod console;
mod files;
mod interrupt;
pub mod local;
mod operator;
mod protocol;
mod ssh;

use std::ffi::OsString;
use std::path::Path;

pub use self::args::Args;
use self::ssh::askpass;
use crate::base::outcome::Failure;
use crate::os::host::Facts;

/// The operator's side. Returns the exit code.
pub fn main(args: &Args, facts: &Facts) -> u8 {
    exit_code(commands::perform(args, facts))
}

/// Runs this process as a host's agent, a run's daemon or ssh's askpass, if it was started as one,
/// and returns the exit code.
pub fn internal(argv: &[OsString]) -> Option<u8> {
    let (link, rest) = argv.split_first()?;
    let is_askpass = Path::new(link).ends_with(askpass::PROGRAM_NAME);
    if !is_askpass && rest.first()? != "__fleet" {
        return None;
    }
    crate::os::init::release_signals();
    let done = match rest {
        _ if is_askpass => return Some(askpass::helper(link.as_ref(), rest.first().cloned())),
        [_, part, path] if part == "agent" => agent::serve(path.as_ref()),
        [_, part, path, args @ ..] if part == "keep" => agent::serve_run(path.as_ref(), args),
        _ => Err(crate::base::error::Error::settings("`__fleet` is for trainit's own use")),
    };
    Some(exit_code(done.map(|()| 0).map_err(Failure::from)))
}

fn exit_code(result: Result<u8, Failure>) -> u8 {
    result.unwrap_or_else(|failure| {
        tracing::error!("{failure}");
        failure.exit_code()
    })
}
