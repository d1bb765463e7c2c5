//! The job's ports, its control channel and its interface.

use super::{Deciding, or_default, value};
use crate::base::cluster::Cluster;
use crate::base::error::Error;
use crate::base::sourced::Sourced;
use crate::job::plan::job::Gang;
use crate::job::platform::{Told, sets_port};
use crate::job::settings::value::{Switch, Value, choice_name};
use crate::job::settings::{Address, Launcher, is_service_link};

const BASE_PORT: u16 = 29500;
const GANG_PORT: u16 = 29300;

impl Deciding<'_> {
    pub(super) fn base_port(&mut self, distributed: bool) -> Sourced<u16> {
        let Self { settings, said, preset, facts, .. } = *self;
        let in_leader = |leader: Told<Address>| {
            Told::new(leader.value.and_then(|leader| leader.port), leader.origin)
        };
        let set = settings.env_value("MASTER_PORT", facts);
        let inherited =
            set.as_deref().or(facts.var("MASTER_PORT").filter(|_| !sets_port(settings)));
        let inherited = inherited.filter(|port| !is_service_link("MASTER_PORT", port));
        let inherited = inherited.filter(|port| distributed && !port.contains("%{"));
        let inherited = inherited.map(u16::parse).transpose();
        let inherited = inherited.map_err(|why| self.problems.add(format!("MASTER_PORT: {why}")));
        let port = Told::from(&settings.base_port)
            .or(in_leader((&settings.leader).into()))
            .or(Told::new(preset.base_port, &preset.origin))
            .or(Told::new(inherited.ok().flatten(), "MASTER_PORT"))
            .or(said.base_port.clone())
            .or(in_leader(said.leader.clone()));
        or_default(port, BASE_PORT)
    }

    pub(super) fn gang_port(&self) -> Sourced<u16> {
        or_default(Told::from(&self.settings.gang_port).or(self.said.gang_port.clone()), GANG_PORT)
    }

    pub(super) fn gang(
        &mut self,
        cluster: &Cluster,
        launcher: Launcher,
        port: &Sourced<u16>,
        base_port: &Sourced<u16>,
        managed: bool,
    ) -> Option<Gang> {
        let settings = self.settings;
        let joining = || cluster.members.iter().filter(|member| member.joins);
        let wanted = match value(&settings.gang).unwrap_or(Switch::Auto) {
            Switch::Auto => !managed,
            switch => switch == Switch::On,
        };
        let name = choice_name(&launcher);
        if joining().count() < 2 || !cluster.members[cluster.me].joins {
            return None;
        }
        if !wanted {
            if launcher.needs_remote_shell() {
                let problem = Error::settings(format!(
                    "launcher {name} needs the gang to reach the other nodes"
                ));
                self.problems.push(problem.hint("pass --gang on, and run trainit on every node"));
            }
            return None;
        }
        if port.value == base_port.value {
            let message = format!(
                "port {} is both the gang's ({}) and the framework's ({})",
                port.value, port.origin, base_port.origin
            );
            self.problems.push(Error::settings(message).hint("change --gang-port or --base-port"));
        }
        let trust_network = value(&settings.trust_network).unwrap_or(false);
        let doubt = match () {
            () if cluster.shared_hosts => Some("other users share these hosts"),
            () if joining().any(|member| member.host.is_none()) => {
                Some("the nodes' addresses are not listed")
            }
            () => None,
        };
        if let Some(doubt) = doubt
            .filter(|_| launcher.needs_remote_shell() && settings.token.is_none() && !trust_network)
        {
            let message = format!(
                "launcher {name} runs commands on other nodes, and {doubt}, so an address proves nothing"
            );
            let hint = "give every node the same secret in TRAINIT_TOKEN or --token-file, or pass --trust-network";
            self.problems.push(Error::settings(message).hint(hint));
        }
        Some(Gang { port: port.value, token: settings.token.clone(), trust_network })
    }

    pub(super) fn interface(&mut self) -> Told<String> {
        let known: Vec<_> =
            self.facts.interfaces.iter().map(|interface| &*interface.name).collect();
        if let Some(Sourced { value: name, origin }) = &self.settings.interface
            && !known.contains(&&**name)
        {
            let problem = format!("{origin}: this node has no interface `{name}`");
            let hint = format!("it has {}", known.join(", "));
            // A plan may be made on another machine than the job's.
            match self.facts.online {
                true => self.problems.push(Error::settings(problem).hint(hint)),
                false => self.warnings.push(format!("{problem}; {hint}")),
            }
        }
        Told::from(&self.settings.interface).or(self.said.interface.clone())
    }
}
