//! The job's ports, its control channel and its interface.

use super::inputs::Inputs;
use crate::base::sourced::{Lookup, Origin, Sourced, value};
use crate::job::launcher::Launcher;
use crate::job::plan::job::{Admission, Network, Ranks};
use crate::job::platform::chosen_port;
use crate::job::settings::value::{Switch, Value};
use crate::job::settings::{RemoteShell, is_service_link};

const BASE_PORT: u16 = 29500;
const GANG_PORT: u16 = 29300;

pub fn decide(inputs: &mut Inputs, launcher: Launcher, ranks: &Ranks) -> Network {
    let Inputs { settings, platform, .. } = *inputs;
    let base_port = base_port(inputs, ranks.is_distributed);
    let gang_port = Lookup::from(&settings.gang_port).or(platform.gang_port.clone());
    let gang_port = gang_port.or_default(GANG_PORT);
    let has_gang = has_gang(inputs, launcher, ranks.is_managed);
    if has_gang && gang_port.value == base_port.value {
        let Sourced { value: port, origin: one } = &gang_port;
        let other = &base_port.origin;
        let message =
            format!("port {port} is both the gang's ({one}) and the framework's ({other})");
        inputs.problems.advise(message, "change --gang-port or --base-port");
    }
    let gang = has_gang.then(|| gang(inputs, launcher));
    let Lookup { value: interface, origin } = interface(inputs);
    let remote_shell = value(&settings.remote_shell).unwrap_or(RemoteShell::Auto);
    inputs.origins.push(("base_port", base_port.origin.clone()));
    inputs.origins.extend([("gang_port", gang_port.origin.clone()), ("interface", origin)]);
    Network { base_port, gang_port, gang, interface, remote_shell }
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

fn has_gang(inputs: &mut Inputs, launcher: Launcher, managed: bool) -> bool {
    let joining = inputs.local.cluster.members.iter().filter(|member| member.joins).count();
    let has_peers = joining > 1 && inputs.me().joins;
    let wanted = match value(&inputs.settings.gang).unwrap_or(Switch::Auto) {
        Switch::Auto => !managed,
        switch => switch == Switch::On,
    };
    if has_peers && !wanted && launcher.needs_remote_shell {
        let problem = format!("launcher {} needs the gang to reach the other nodes", launcher.name);
        inputs.problems.advise(problem, "pass --gang on, and run trainit on every node");
    }
    has_peers && wanted
}

fn gang(inputs: &mut Inputs, launcher: Launcher) -> Admission {
    let (settings, cluster, name) = (inputs.settings, &inputs.local.cluster, launcher.name);
    let trust_network = value(&settings.trust_network).unwrap_or(false);
    let has_unlisted = cluster.members.iter().any(|member| member.joins && member.host.is_none());
    let is_unproven = cluster.shared_hosts || has_unlisted;
    if is_unproven && launcher.needs_remote_shell && settings.token.is_none() && !trust_network {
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
    // Bytes go to any admitted node, and --trust-network admits whoever asks.
    let is_authenticated = settings.token.is_some() || !(is_unproven || trust_network);
    let sharing = value(&settings.share_downloads).unwrap_or(Switch::Auto);
    if sharing == Switch::On && !is_authenticated {
        let message = "downloads cannot be shared, as nothing proves who the other nodes are";
        let hint = "give every node the same secret in TRAINIT_TOKEN or --token-file";
        inputs.problems.advise(message, hint);
    }
    let shares_downloads = is_authenticated && sharing != Switch::Off;
    Admission { token: settings.token.clone(), trust_network, shares_downloads }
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
