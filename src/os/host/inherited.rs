//! The environment that this process was started with. The live one may gain a variable that is
//! meant for a library of this process alone, such as the path of its HDFS tokens.

use std::ffi::{OsStr, OsString};
use std::process::Command;
use std::sync::LazyLock;

static VARIABLES: LazyLock<Vec<(OsString, OsString)>> =
    LazyLock::new(|| std::env::vars_os().collect());

/// Call it once the variables that no child may inherit have been taken out.
pub fn remember() {
    LazyLock::force(&VARIABLES);
}

pub fn variables() -> impl Iterator<Item = (OsString, OsString)> {
    VARIABLES.iter().cloned()
}

pub fn var(name: &str) -> Option<&'static str> {
    VARIABLES.iter().find(|(other, _)| other == name)?.1.to_str()
}

/// A command that inherits these variables, and not the live ones.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(variables());
    command
}
