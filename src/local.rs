//! Several copies of trainit on this machine, supervised as one.

use std::ffi::OsString;

/// One copy's arguments (without the program name) and extra variables.
pub struct Copy {
    pub args: Vec<OsString>,
    pub env: Vec<(String, String)>,
}

/// Runs the copies, passes signals on to them and returns the job's exit code.
pub fn run_copies(_copies: Vec<Copy>) -> u8 {
    todo!()
}

/// Rehearses a job on `nodes` nodes. Each gets `run_args`, the arguments of `trainit run`.
pub fn rehearse(_nodes: u32, _run_args: Vec<OsString>) -> u8 {
    todo!()
}
