//! Arguments that one trainit gives another in variables. Every user of a machine can read a
//! command line, and a flag may hold a secret.

use std::ffi::{OsStr, OsString};

/// One for each argument, so that the kernel's limits are the same as for a command line.
fn variable(position: usize) -> String {
    format!("__TRAINIT_ARG_{position}")
}

/// The variables that add `args` to the command line of a trainit that inherits them.
pub fn variables<A: AsRef<OsStr>>(
    args: impl IntoIterator<Item = A>,
) -> impl Iterator<Item = (String, A)> {
    (0..).map(variable).zip(args)
}

/// Removes this process's hidden arguments from its environment, so that no child inherits them.
///
/// # Safety
/// No other thread may be running.
pub unsafe fn take() -> Vec<OsString> {
    let take_one = |name: String| {
        // SAFETY: the caller vouches that no other thread reads the environment.
        std::env::var_os(&name).inspect(|_| unsafe { std::env::remove_var(&name) })
    };
    (0..).map(variable).map_while(take_one).collect()
}
