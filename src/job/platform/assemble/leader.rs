//! Which node leads, and which node the others dial.

use super::inputs::Inputs;
use crate::base::cluster::{Role, is_local_host};
use crate::base::sourced::{Lookup, Origin};
use crate::job::platform::description::{Task, count_trainers};
use crate::job::platform::identity;
use crate::job::settings::Address;

/// Puts the named leader first. Returns the place it had, and who named it.
pub fn put_first(inputs: &mut Inputs, nodes: &mut [Task]) -> (usize, Origin) {
    let Inputs { platform, settings, list, .. } = *inputs;
    let from_platform = settings.hosts.is_none().then(|| platform.leader.clone());
    let leader = Lookup::from(&settings.leader).or(from_platform.unwrap_or_default());
    let Some(Address { host, .. }) = leader.value else {
        let origin = nodes[0].host.as_ref().map(|_| list.origin.clone());
        return (0, origin.unwrap_or("known once the nodes have met".into()));
    };
    let is_leader = |node: &Task| {
        let listed = node.host.as_deref().unwrap_or_default();
        identity::same_name(listed, &host)
            || identity::extends(listed, &host)
            || identity::extends(&host, listed)
    };
    let place = nodes[..count_trainers(nodes)].iter().position(is_leader).unwrap_or(0);
    if place > 0 && nodes[0].role == Role::Chief {
        inputs.problems.add(format!("{} names {host}, but the chief leads", leader.origin));
        return (0, leader.origin);
    }
    nodes[..=place].rotate_right(1);
    // The listed name is the better one where the other is loopback.
    let listed = nodes[0].host.take().filter(|own| is_local_host(&host) && !is_local_host(own));
    nodes[0].host = listed.or(Some(host));
    (place, leader.origin)
}

/// The node that the others dial.
pub fn hub(inputs: &mut Inputs, nodes: &[Task], me: Option<usize>) -> usize {
    let is_server = |node: &Task| node.role == Role::Ps && node.joins;
    let server = nodes.iter().position(is_server).filter(|&at| nodes[at].host.is_some());
    let hub = server.filter(|_| nodes[0].host.is_none() || inputs.platform.open_total.is_some());
    // The leader needs no name for itself. But a variable that it lacks, all nodes lack.
    let leads = me == Some(0)
        && (nodes.len() == 1 || !matches!(inputs.platform.leader.origin, Origin::Variable(_)));
    let alone = inputs.platform.managed || me.is_some_and(|me| !nodes[me].joins);
    if hub.is_none() && nodes[0].host.is_none() && !leads && !alone {
        inputs.gap("the leader", &inputs.platform.leader.origin, "--leader HOST");
    }
    hub.unwrap_or(0)
}

/// Loopback among real hosts means nothing to the other nodes, so the join has to find such a
/// node's address. That cannot work for the hub, which the join starts from.
pub fn unlist_loopback(
    inputs: &mut Inputs,
    nodes: &mut [Task],
    hub: usize,
    me: usize,
    list: &Origin,
) {
    let mut hosts = nodes.iter().filter_map(|node| node.host.as_deref());
    let Some(other) = hosts.find(|host| !is_local_host(host)) else { return };
    if let Some(host) = nodes[hub].host.as_deref().filter(|host| is_local_host(host))
        // A platform may tell only the leader to use loopback, but all get the user's list.
        && (hub != me || inputs.settings.hosts.is_some())
    {
        let message =
            format!("{list} puts the leader at `{host}`, where `{other}` cannot reach it");
        let hint = "name it as the other nodes know it, in the list or with --leader";
        inputs.problems.advise(message, hint);
    }
    for (_, node) in nodes.iter_mut().enumerate().filter(|(place, _)| *place != hub) {
        node.host.take_if(|host| is_local_host(host));
    }
}
