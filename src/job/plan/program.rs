//! The command, and the defaults that a platform's own launcher would supply.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use super::job::{LogPrefix, Mpi};
use crate::base::sourced::{Origin, Vars};
use crate::data;
use crate::job::platform::Description;
use crate::job::settings::{EnvFlag, Framework, Launcher, LogLevel, RoleSettings, Settings, Text};
use crate::os::host::Facts;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Arg {
    /// Its placeholders are filled in.
    Template(OsString),
    /// It reaches the program as it is.
    Literal(OsString),
    /// From the job file. `preview` is what can be said of it before the job is decided.
    WithVariables { text: Text, preview: OsString },
}

impl Arg {
    pub fn literal(text: impl Into<OsString>) -> Self {
        Self::Literal(text.into())
    }

    pub fn template(text: impl Into<OsString>) -> Self {
        Self::Template(text.into())
    }

    pub fn text(&self) -> &OsStr {
        let (Self::Template(text)
        | Self::Literal(text)
        | Self::WithVariables { preview: text, .. }) = self;
        text
    }
}

#[derive(Debug, Clone, Default)]
pub struct Program {
    pub command: Vec<Arg>,
    /// For every process on the node. They replace inherited values, and yield to the user's `env`.
    pub vars: Vars,
    pub sidecars: Vec<Sidecar>,
}

/// A helper beside the ranks, such as a parameter server. It is stopped when they have finished.
#[derive(Debug, Clone)]
pub struct Sidecar {
    pub name: String,
    pub argv: Vec<OsString>,
    pub env: Vars,
}

/// The defaults of `trainit train`. The user's settings outrank them, and they outrank the
/// platform's description.
#[derive(Debug, Clone, Default)]
pub struct Preset {
    /// What `trainit plan` gives as the origin of these values.
    pub origin: Origin,
    /// Its command runs unless the user gives one.
    pub program: Program,
    pub launcher: Option<Launcher>,
    pub nproc: Option<u32>,
    pub base_port: Option<u16>,
    /// When given, these alone are set by default, and no network or thread variables are added.
    pub frameworks: Option<Vec<Framework>>,
    /// The user's `mpi-options` come after these.
    pub mpi: Mpi,
    pub workdir: Option<PathBuf>,
    pub log_prefix: Option<LogPrefix>,
    pub log_level: Option<LogLevel>,
    /// Staged besides the user's.
    pub data: Vec<data::Request>,
    /// Replaces what `platform::describe` finds, as when a job spans only some of the hosts.
    pub description: Option<Description>,
}

impl Program {
    /// The user's command, else the preset's; then the flags from variables.
    pub(super) fn with_settings(
        mut self,
        settings: &Settings,
        role: &RoleSettings,
        facts: &Facts,
    ) -> Self {
        let variables = settings.variables(role);
        let arg = |text: &Text| match text.as_plain() {
            Some(plain) => Arg::template(plain),
            None => {
                Arg::WithVariables { text: text.clone(), preview: variables.preview(text, facts) }
            }
        };
        if let Some(command) = &role.command {
            self.command = command.iter().map(arg).collect();
        } else if !settings.command.is_empty() {
            self.command = settings.command.iter().map(arg).collect();
        }
        if self.command.is_empty() {
            return self;
        }
        for (name, flag) in settings.flags_from_env.iter().flat_map(|flags| &flags.value) {
            let set = variables.preview_of(name, facts);
            let inherited = || facts.env.get(OsStr::new(name)).cloned();
            let value =
                set.map(OsString::from).or_else(inherited).filter(|value| !value.is_empty());
            let Some(value) = value else { continue };
            let value_after = |start: &str| match variables.entry(name) {
                Some(_) => arg(&Text::ending_in(start, name)),
                None => Arg::Literal([start.as_ref(), &*value].into_iter().collect()),
            };
            match flag {
                EnvFlag::Switch(flag) => self.command.push(Arg::literal(flag)),
                EnvFlag::Valued(flag) if flag.ends_with('=') => {
                    self.command.push(value_after(flag))
                }
                EnvFlag::Valued(flag) => self.command.extend([Arg::literal(flag), value_after("")]),
            }
        }
        self
    }
}
