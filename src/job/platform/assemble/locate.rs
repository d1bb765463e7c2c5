//! Which of the job's nodes this machine is.

use std::collections::HashSet;

use super::inputs::Inputs;
use crate::base::cluster::Role;
use crate::base::sourced::{Origin, Sourced};
use crate::job::platform::description::Task;
use crate::job::platform::identity;

/// Indices into the list of nodes. The `Vec` is never empty.
type Places = Option<Sourced<Vec<usize>>>;

/// By the user's settings, else by the platform's rank, else by name. In the user's own host list
/// the name comes first, as that list may have another order than the platform's.
pub fn locate(
    inputs: &mut Inputs,
    nodes: &mut Vec<Task>,
    leader_was: usize,
    size: &Sourced<u32>,
) -> Places {
    let Inputs { platform, settings, .. } = *inputs;
    let by_hand = settings.hosts.is_some();
    let role = settings.role.as_ref().map(|role| role.value).or(platform.role.filter(|_| !by_hand));
    if let Some(role) = role.filter(|role| !role.trains())
        && !nodes.iter().any(|node| node.role == role)
    {
        // No other node knows of it, so it runs beside the job and nobody waits for it.
        nodes.push(Task { joins: false, ..Task::unnamed(role) });
        return Some(Sourced::new(vec![nodes.len() - 1], "the only one of its role"));
    }
    let nodes = &nodes[..];
    let of_role = |place: &usize| role.is_none_or(|role| nodes[*place].role == role);
    let at_entry = |entry| (0..nodes.len()).filter(move |&at| nodes[at].entry == Some(entry));

    if let Some(rank) = &settings.node_rank {
        let place = at_rank(inputs, nodes, role, rank, size)?;
        let places = match nodes[place].entry {
            Some(entry) if settings.role.is_none() => at_entry(entry).collect(),
            _ => vec![place],
        };
        return Some(Sourced::new(places, &rank.origin));
    }
    if let Some(Sourced { value: index, origin }) = &settings.host_index {
        let places: Vec<_> = at_entry(*index as usize).filter(of_role).collect();
        if places.is_empty() {
            inputs.problems.add(format!("{origin} is {index}, but `hosts` has no such entry"));
            return None;
        }
        return Some(Sourced::new(places, origin));
    }

    let hosts: Vec<_> =
        (0..nodes.len()).map(|at| nodes[at].host.as_deref().filter(|_| of_role(&at))).collect();
    let by_name = by_hand || platform.node_rank.value.is_none();
    let found = if by_name {
        identity::find(&hosts, &inputs.own_names(), inputs.facts)
    } else {
        Vec::new()
    };
    if let Some(mut rank) = platform.node_rank.clone().sourced().filter(|_| found.is_empty()) {
        // The platform counted before the leader was moved to the front.
        rank.value = match rank.value as usize {
            _ if !role.is_none_or(Role::trains) => rank.value,
            place if place == leader_was => 0,
            place => rank.value + u32::from(place < leader_was),
        };
        let place = at_rank(inputs, nodes, role, &rank, size)?;
        return Some(Sourced::new(vec![place], rank.origin));
    }
    if nodes.len() == 1 {
        let is_assumed = by_hand && found.is_empty();
        let origin = if is_assumed { Origin::OnlyHost } else { "the only node".into() };
        let only = Sourced::new(0, origin);
        return Some(Sourced::new(vec![at_rank(inputs, nodes, role, &only, size)?], only.origin));
    }
    let found = if found.is_empty() { identity::resolve(&hosts, inputs.facts) } else { found };
    accept(inputs, found, nodes, role)
}

/// The places that a search by name has found, unless there are none or they are ambiguous.
fn accept(inputs: &mut Inputs, found: Vec<usize>, nodes: &[Task], role: Option<Role>) -> Places {
    let Inputs { platform, settings, list, .. } = *inputs;
    let mine: Vec<_> = found.iter().map(|&at| &nodes[at]).collect();
    if mine.len() == 1 || (settings.hosts.is_some() && are_roles_of_one_host(&mine)) {
        return Some(Sourced::new(found, "its place among the hosts"));
    }
    let unlisted = nodes.iter().any(|node| node.role.trains() && node.host.is_none());
    if mine.is_empty() && unlisted && role.is_none_or(Role::trains) {
        inputs.gap("this node's rank", &platform.node_rank.origin, "--node-rank I");
        return None;
    }
    let from = match (&settings.node_name, &platform.node_name.value) {
        (Some(given), _) => &given.origin,
        (None, Some(_)) => &platform.node_name.origin,
        (None, None) => &"its host name".into(),
    };
    let this = format!("this node (`{}`, by {from})", inputs.own_names()[0]);
    let (problem, hint) = match mine.len() {
        0 => ("is not among the".into(), "pass --node-rank I, or its listed name as --node-name"),
        count => (format!("matches {count}"), "pass --node-rank I"),
    };
    inputs.problems.advise(format!("{this} {problem} hosts of {}", list.origin), hint);
    None
}

fn at_rank(
    inputs: &mut Inputs,
    nodes: &[Task],
    role: Option<Role>,
    rank: &Sourced<u32>,
    size: &Sourced<u32>,
) -> Option<usize> {
    let Sourced { value: rank, origin } = rank;
    let class = role.filter(|role| !role.trains());
    let in_class = |node: &Task| class.map_or(node.role.trains(), |r| node.role == r);
    let places: Vec<_> = (0..nodes.len()).filter(|&at| in_class(&nodes[at])).collect();
    let Some(&place) = places.get(*rank as usize) else {
        let there = match class {
            Some(role) => format!("the job has {} of role {role}", places.len()),
            None => format!("there are {} training nodes ({})", size.value, size.origin),
        };
        inputs
            .problems
            .advise(format!("{origin} gives rank {rank}, but {there}"), "ranks count from 0");
        return None;
    };
    let actual = nodes[place].role;
    if let Some(asked) = inputs.settings.role.as_ref().filter(|asked| asked.value != actual) {
        let Sourced { value: asked, origin } = asked;
        let message = format!("{origin} is {asked}, but training node {rank} is a {actual}");
        inputs.problems.advise(message, "give roles in --hosts, as ROLE=HOST");
    }
    Some(place)
}

/// One entry may repeat a role, but two entries with one role are two nodes at one address.
fn are_roles_of_one_host(nodes: &[&Task]) -> bool {
    let roles: HashSet<_> = nodes.iter().map(|node| node.role).collect();
    let claims: HashSet<_> = nodes.iter().map(|node| (node.role, node.entry)).collect();
    let hosts: HashSet<_> = nodes.iter().map(|node| &node.host).collect();
    hosts.len() == 1 && claims.len() == roles.len()
}
