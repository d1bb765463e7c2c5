//! Whose variables a job gets: the user's, the platform's and the frameworks'.

use super::inputs::Inputs;
use crate::base::cluster::Role;
use crate::base::sourced::{Origin, Sourced, Vars};
use crate::job::framework::Framework;
use crate::job::launcher::Launcher;
use crate::job::plan::command::Calls;
use crate::job::plan::job::UserVars;

pub const VISIBLE_GPUS: &str = "CUDA_VISIBLE_DEVICES";

pub fn of_user(inputs: &Inputs, role: Role) -> UserVars {
    let Inputs { settings, facts, local, .. } = *inputs;
    let of_role = settings.of_role(role);
    let mut variables = settings.variables(&of_role);
    // The job's list of GPUs is for the nodes that train.
    let sees_gpus = !matches!(role, Role::Ps | Role::Controller);
    variables.entries.retain(|it| sees_gpus || it.is_of_role || it.name != VISIBLE_GPUS);
    let previews = variables.entries.iter().map(|entry| {
        let value = variables.preview_of(&entry.name, facts).unwrap_or_default();
        (entry.name.clone(), Sourced::new(value, Origin::Env(entry.is_of_role.then_some(role))))
    });
    let hosts = settings.hosts.iter().flat_map(|hosts| &hosts.value);
    let own = |name: &String| local.entry.as_ref()?.vars.get(name).cloned();
    let of_host = hosts.flat_map(|host| host.vars.keys()).map(|name| (name.clone(), own(name)));
    UserVars { previews: previews.collect(), of_host: of_host.collect(), variables, role: of_role }
}

pub fn of_platform(inputs: &Inputs, launcher: Launcher) -> Vars {
    let (platform, role) = (inputs.platform, inputs.me().role);
    let mut vars = platform.vars.clone();
    if !launcher.runs_once_a_node {
        vars.extend(platform.rank_vars.clone());
    }
    let devices = inputs.local.entry.as_ref().and_then(|host| host.devices.as_ref());
    let visible = match role {
        // A platform's own launcher pod runs mpirun, which may pass its variables on to the ranks.
        Role::Ps | Role::Controller if !platform.managed => {
            Some(Sourced::new(String::new(), format!("a {role} needs no GPU")))
        }
        _ => devices.map(|devices| Sourced::new(devices.join(","), "`devices` of this host")),
    };
    vars.extend(visible.map(|visible| (VISIBLE_GPUS.into(), visible)));
    vars
}

pub fn frameworks(inputs: &Inputs, is_distributed: bool, calls: &Calls) -> Vec<Sourced<Framework>> {
    let Inputs { settings, preset, platform, .. } = *inputs;
    let from = |list: &[Framework], origin: &Origin| {
        list.iter().map(|&framework| Sourced::new(framework, origin)).collect()
    };
    let mut frameworks: Vec<_> = match (&settings.framework, &preset.frameworks) {
        (Some(chosen), _) => return from(&chosen.value.0, &chosen.origin),
        (None, Some(list)) => return from(list, &preset.origin),
        (None, None) if !is_distributed => return Vec::new(),
        (None, None) => from(&[Framework::Torch, Framework::Jax], &Origin::Default),
    };
    frameworks.extend(from(&platform.frameworks, &"the platform".into()));
    let needed = calls.direct.as_ref().and_then(|call| call.known.framework);
    let missing = needed.filter(|needed| !platform.frameworks.contains(needed));
    frameworks.extend(missing.map(|framework| Sourced::new(framework, "the command")));
    frameworks
}
