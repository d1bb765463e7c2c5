//! The interpreter that runs the script.

use crate::os::host::Facts;

/// The first of the names that is on `PATH`. If neither is, starting the first reports that.
pub fn choose_python(facts: &Facts, names: [&'static str; 2]) -> &'static str {
    names.into_iter().find(|name| facts.program(name).is_some()).unwrap_or(names[0])
}
