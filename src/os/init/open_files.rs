//! The limit on open files: raised for trainit, and as it was for the programs that it starts.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, rlim_t, setrlimit};

/// For staging, uploads and whatever else does not grow with the job.
const SPARE: rlim_t = 512;

/// The soft and hard limits, if they have been changed.
static ORIGINAL: OnceLock<(rlim_t, rlim_t)> = OnceLock::new();

/// A limit that is high enough is left alone: programs start faster if none has to be restored.
pub fn make_room_for(files: usize) {
    // If this fails, so will a later call that opens a file, and its error is reported.
    if let Ok((soft, hard)) = getrlimit(RLIMIT_NOFILE)
        && soft < hard.min(files as rlim_t + SPARE)
        && setrlimit(RLIMIT_NOFILE, hard, hard).is_ok()
    {
        ORIGINAL.get_or_init(|| (soft, hard));
    }
}

/// Programs that use `select`, or close every possible descriptor, rely on a low limit.
pub fn restore_for(command: &mut Command) {
    if let Some(&(soft, hard)) = ORIGINAL.get() {
        // SAFETY: the closure only makes a system call.
        unsafe { command.pre_exec(move || Ok(setrlimit(RLIMIT_NOFILE, soft, hard)?)) };
    }
}
