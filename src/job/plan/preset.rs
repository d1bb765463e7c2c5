//! The defaults of `trainit train`.

use std::path::PathBuf;

use super::command::{Arg, Sidecar};
use super::job::{LogPrefix, Mpi};
use crate::base::sourced::{Origin, Vars};
use crate::job::framework::Framework;
use crate::job::launcher::Launcher;
use crate::job::platform::Description;
use crate::job::settings::LogLevel;

/// The user's settings outrank these, and they outrank the platform's description.
#[derive(Debug, Clone, Default)]
pub struct Preset {
    /// What `trainit plan` gives as the origin of these values.
    pub origin: Origin,
    /// Runs unless the user gives a command.
    pub command: Vec<Arg>,
    pub vars: Vars,
    pub sidecars: Vec<Sidecar>,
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
    /// Replaces what `platform::describe` finds, as when a job spans only some of the hosts.
    pub description: Option<Description>,
}
