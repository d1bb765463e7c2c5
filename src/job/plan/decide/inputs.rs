//! What a job is decided from, and what is found wrong on the way.

use std::path::PathBuf;

use crate::base::cluster::Member;
use crate::base::sourced::{Lookup, Origin, value};
use crate::job::plan::preset::Preset;
use crate::job::platform::{Description, LocalMember};
use crate::job::settings::value::Nproc;
use crate::job::settings::{Problems, RoleSettings, Settings};
use crate::os::host::Facts;

pub struct Inputs<'a> {
    pub settings: &'a Settings,
    pub facts: &'a Facts,
    pub preset: &'a Preset,
    pub platform: &'a Description,
    pub local: &'a LocalMember,
    pub role: RoleSettings,
    pub problems: Problems,
    pub warnings: Vec<String>,
    pub origins: Vec<(&'static str, Origin)>,
}

impl<'a> Inputs<'a> {
    pub fn me(&self) -> &'a Member {
        &self.local.cluster.members[self.local.cluster.me]
    }

    /// Whether the platform starts a copy of trainit for each rank.
    pub fn has_copies(&self) -> bool {
        self.platform.copies.is_some() && self.me().role.trains()
    }

    /// The ranks that the user asks of this node.
    pub fn nproc(&self) -> Lookup<Nproc> {
        let origin = format!("`nproc-per-node` of role {}", self.me().role);
        Lookup::new(self.role.nproc_per_node, origin).or((&self.settings.nproc_per_node).into())
    }

    pub fn may_have_several_ranks(&self) -> bool {
        self.local.cluster.members.len() > 1 || self.nproc().value.is_some()
    }

    /// Under `--platform none`.
    pub fn runs_alone(&self) -> bool {
        value(&self.settings.platform).is_some_and(|name| name.trim().eq_ignore_ascii_case("none"))
    }

    pub fn workdir(&self) -> Option<PathBuf> {
        value(&self.settings.workdir).or(self.preset.workdir.clone())
    }
}
