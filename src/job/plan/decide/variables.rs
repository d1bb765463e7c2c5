//! Whose variables a job gets: the frameworks', the platform's, the user's and the host's.

use super::{Deciding, VISIBLE_GPUS};
use crate::base::cluster::Role;
use crate::base::sourced::{Origin, Sourced, Vars};
use crate::job::plan::fitting::Sighting;
use crate::job::plan::placeholders::HostVars;
use crate::job::platform::Site;
use crate::job::settings::{Framework, Launcher, RoleSettings, Variables};

impl Deciding<'_> {
    pub(super) fn frameworks(
        &self,
        distributed: bool,
        sighting: &Sighting,
    ) -> Vec<Sourced<Framework>> {
        let from = |list: &[Framework], origin: &Origin| {
            list.iter().map(|&f| Sourced::new(f, origin)).collect()
        };
        let mut frameworks: Vec<_> = match (&self.settings.framework, &self.preset.frameworks) {
            (Some(chosen), _) => return from(&chosen.value.0, &chosen.origin),
            (None, Some(preset)) => return from(preset, &self.preset.origin),
            (None, None) if distributed => {
                from(&[Framework::Torch, Framework::Jax], &Origin::Default)
            }
            (None, None) => return Vec::new(),
        };
        frameworks.extend(from(&self.said.frameworks, &"the platform".into()));
        if sighting.call.as_ref().is_some_and(|call| call.is_paddle())
            && !self.said.frameworks.contains(&Framework::Paddle)
        {
            frameworks.push(Sourced::new(Framework::Paddle, "the command"));
        }
        frameworks
    }

    pub(super) fn platform_vars(&self, site: &Site, launcher: Launcher) -> Vars {
        let mut vars = self.said.vars.clone();
        if launcher != Launcher::Node {
            vars.extend(self.said.rank_vars.clone());
        }
        let role = site.cluster.members[site.cluster.me].role;
        let devices = site.entry.as_ref().and_then(|host| host.devices.as_ref());
        // A launcher that runs mpirun may pass its variables on to the ranks.
        let visible = match role {
            Role::Ps | Role::Controller if !self.said.managed => {
                Some(Sourced::new(String::new(), format!("a {role} needs no GPU")))
            }
            _ => devices.map(|devices| Sourced::new(devices.join(","), "`devices` of this host")),
        };
        vars.extend(visible.map(|visible| (VISIBLE_GPUS.into(), visible)));
        vars
    }

    pub(super) fn user_vars(&self, settings: &RoleSettings, role: Role) -> (Variables, Vars) {
        let mut variables = self.settings.variables(settings);
        // The job's list of GPUs is for the nodes that train.
        let sees_gpus = !matches!(role, Role::Ps | Role::Controller);
        variables.entries.retain(|it| sees_gpus || it.is_of_role || it.name != VISIBLE_GPUS);
        let previews = variables.entries.iter().map(|entry| {
            let value = variables.preview_of(&entry.name, self.facts).unwrap_or_default();
            let origin = Origin::Env(entry.is_of_role.then_some(role));
            (entry.name.clone(), Sourced::new(value, origin))
        });
        let previews = previews.collect();
        (variables, previews)
    }

    pub(super) fn host_vars(&self, site: &Site) -> HostVars {
        let names = self
            .settings
            .hosts
            .iter()
            .flat_map(|hosts| &hosts.value)
            .flat_map(|host| host.vars.keys());
        let own = |name: &String| site.entry.as_ref()?.vars.get(name).cloned();
        names.map(|name| (name.clone(), own(name))).collect()
    }
}
