//! The complete environment of a process to be started.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::base::sourced::Vars;
use crate::job::settings::Rehearsal;
use crate::os::host::{DEFAULT_PATH, Facts, programs_on};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(from = "Vec<(OsString, OsString)>", into = "Vec<(OsString, OsString)>")]
pub struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    pub fn inherited(facts: &Facts) -> Self {
        let inherited = facts.heritable_env().filter(|(name, _)| *name != Rehearsal::VARIABLE);
        Self(inherited.map(|(name, value)| (name.clone(), value.clone())).collect())
    }

    /// What a helper was started with.
    pub fn of_this_process() -> Self {
        Self(std::env::vars_os().collect())
    }

    pub fn get(&self, name: impl AsRef<OsStr>) -> Option<&OsStr> {
        self.0.get(name.as_ref()).map(OsString::as_os_str)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.0.iter()
    }

    pub fn set(&mut self, name: impl Into<OsString>, value: impl Into<OsString>) {
        self.0.insert(name.into(), value.into());
    }

    /// The user's value wins.
    pub fn default_to(&mut self, name: &str, value: impl Into<OsString>) {
        self.0.entry(name.into()).or_insert_with(|| value.into());
    }

    pub fn with(mut self, vars: &Vars) -> Self {
        vars.iter().for_each(|(name, var)| self.set(name, &var.value));
        self
    }

    /// Puts `item` first in a list that is separated by colons.
    pub fn prepend(&mut self, name: &str, item: &Path) {
        let rest = if name == "PATH" { Some(self.path()) } else { self.get(name) };
        let mut list = item.as_os_str().to_owned();
        if let Some(rest) = rest.filter(|rest| !rest.is_empty()) {
            list.push(":");
            list.push(rest);
        }
        self.set(name, list);
    }

    /// Every program of that name on `PATH`, in order.
    pub fn programs(&self, name: &str) -> impl Iterator<Item = PathBuf> {
        programs_on(self.path(), name)
    }

    fn path(&self) -> &OsStr {
        self.get("PATH").unwrap_or(DEFAULT_PATH.as_ref())
    }
}

impl From<Vec<(OsString, OsString)>> for Environment {
    fn from(pairs: Vec<(OsString, OsString)>) -> Self {
        Self(pairs.into_iter().collect())
    }
}

impl From<Environment> for Vec<(OsString, OsString)> {
    fn from(environment: Environment) -> Self {
        environment.0.into_iter().collect()
    }
}
