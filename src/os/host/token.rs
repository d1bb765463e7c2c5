//! Keeps the job's token out of the environment, so that no helper program can inherit it.

use std::ffi::OsString;
use std::sync::OnceLock;

use crate::base::secret::TOKEN_VARIABLE;

static TOKEN: OnceLock<Option<OsString>> = OnceLock::new();

/// # Safety
/// No other thread may be running.
pub unsafe fn take() {
    TOKEN.get_or_init(|| std::env::var_os(TOKEN_VARIABLE));
    // SAFETY: the caller vouches that no other thread reads the environment.
    unsafe { std::env::remove_var(TOKEN_VARIABLE) };
}

/// The variable as this process got it: for its settings, and for the copies of trainit it starts.
pub fn variable() -> Option<(OsString, OsString)> {
    Some((TOKEN_VARIABLE.into(), TOKEN.get()?.clone()?))
}
