//! The job's ports, its control channel and its interface.

use super::inputs::Inputs;
use crate::base::sourced::{Lookup, Origin, Sourced, value};
use crate::job::launcher::Launcher;
use crate::job::plan::job::{Gang, Network, Ranks};
use crate::job::platform::chosen_port;
use crate::job::settings::value::{Switch, Value};
use crate::job::settings::{RemoteShell, is_service_link};

const BASE_PORT: u16 = 29500;
const GANG_PORT: u16 = 29300;

/// Also returns the origin of the interface.
pub fn decide(inputs: &mut Inputs, launcher: Launcher, ranks: &Ranks) -> (Network, Origin) {
    let Inputs { settings, platform, .. } = *inputs;
    let base_port = base_port(inputs, ranks.is_distributed);
    let gang_port = Lookup::from(&settings.gang_port).or(platform.gang_port.clone());
    let gang_port = gang_port.or_default(GANG_PORT);
    let gang = gang(inputs, launcher, &gang_port, &base_port, ranks.is_managed);
    let Lookup { value: interface, origin } = interface(inputs);
    let remote_shell = value(&settings.remote_shell).unwrap_or(RemoteShell::Auto);
    (Network { base_port, gang_port, gang, interface, remote_shell }, origin)
}

fn base_port(inputs: &mut Inputs, distributed: bool) -> Sourced<u16> {
    let Inputs { settings, platform, preset, facts, .. } = *inputs;
    let set = settings.env_value("MASTER_PORT", facts);
    let inherited =
        set.as_deref().or(facts.var("MASTER_PORT").filter(|_| chosen_port(settings).is_none()));
    let inherited = inherited.filter(|port| !is_service_link("MASTER_PORT", port));
    let inherited = inherited.filter(|port| distributed && !port.contains("%{"));
    let inherited = inherited.map(u16::parse).transpose();
    let inherited = inherited.map_err(|why| inputs.problems.add(format!("MASTER_PORT: {why}")));
    Lookup::from(&chosen_port(settings))
        .or(Lookup::new(preset.base_port, &preset.origin))
        .or(Lookup::new(inherited.ok().flatten(), Origin::variable("MASTER_PORT")))
        .or(platform.base_port.clone())
        .or(platform.leader.clone().and_then(|leader| leader.port))
        .or_default(BASE_PORT)
}

fn gang(
    inputs: &mut Inputs,
    launcher: Launcher,
    port: &Sourced<u16>,
    base_port: &Sourced<u16>,
    managed: bool,
) -> Option<Gang> {
    let (settings, cluster) = (inputs.settings, &inputs.local.cluster);
    let joining = || cluster.members.iter().filter(|member| member.joins);
    let wanted = match value(&settings.gang).unwrap_or(Switch::Auto) {
        Switch::Auto => !managed,
        switch => switch == Switch::On,
    };
    let name = launcher.name;
    if joining().count() < 2 || !cluster.members[cluster.me].joins {
        return None;
    }
    if !wanted {
        if launcher.needs_remote_shell() {
            let problem = format!("launcher {name} needs the gang to reach the other nodes");
            inputs.problems.advise(problem, "pass --gang on, and run trainit on every node");
        }
        return None;
    }
    if port.value == base_port.value {
        let message = format!(
            "port {} is both the gang's ({}) and the framework's ({})",
            port.value, port.origin, base_port.origin
        );
        inputs.problems.advise(message, "change --gang-port or --base-port");
    }
    let trust_network = value(&settings.trust_network).unwrap_or(false);
    let is_unproven = cluster.shared_hosts || joining().any(|member| member.host.is_none());
    if is_unproven && launcher.needs_remote_shell() && settings.token.is_none() && !trust_network {
        let weakness = match cluster.shared_hosts {
            true => "other users share these hosts",
            false => "the nodes' addresses are not listed",
        };
        let message = format!(
            "launcher {name} runs commands on other nodes, and {weakness}, so an address proves nothing"
        );
        let hint = "give every node the same secret in TRAINIT_TOKEN or --token-file, or pass --trust-network";
        inputs.problems.advise(message, hint);
    }
    Some(Gang { token: settings.token.clone(), trust_network })
}

fn interface(inputs: &mut Inputs) -> Lookup<String> {
    let known: Vec<_> = inputs.facts.interfaces.iter().map(|interface| &*interface.name).collect();
    if let Some(Sourced { value: name, origin }) = &inputs.settings.interface
        && !known.contains(&&**name)
    {
        let problem = format!("{origin}: this node has no interface `{name}`");
        let hint = format!("it has {}", known.join(", "));
        // A plan may be made on another machine than the job's.
        match inputs.facts.online {
            true => inputs.problems.advise(problem, hint),
            false => inputs.warnings.push(format!("{problem}; {hint}")),
        }
    }
    Lookup::from(&inputs.settings.interface).or(inputs.platform.interface.clone())
}
