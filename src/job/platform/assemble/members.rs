//! Counts the nodes, and turns them into members: one for each copy that the platform starts.

use std::collections::BTreeMap;

use super::inputs::Inputs;
use crate::base::cluster::{Cluster, Member, Role};
use crate::base::sourced::{Lookup, Sourced};
use crate::job::platform::description::{Copies, MAX_NODES, Task};

/// The number of training nodes.
pub fn count_nodes(inputs: &mut Inputs, listed: u32) -> Option<Sourced<u32>> {
    let Inputs { platform, settings, list, .. } = *inputs;
    let by_list = Lookup::new((listed > 0).then_some(listed), &list.origin);
    let asked = Lookup::from(&settings.nnodes).map(|nodes| nodes.max);
    let must_match = match &settings.hosts {
        Some(_) => asked.clone(),
        None if settings.nnodes.is_some() => Lookup::default(),
        None => platform.num_nodes.clone(),
    };
    if let Some(count) = must_match.value.filter(|&count| listed > 0 && count != listed) {
        let (list, counter) = (&list.origin, &must_match.origin);
        let problem = format!("{list} lists {listed} training nodes, but {counter} is {count}");
        inputs.problems.add(problem);
        return by_list.sourced();
    }
    if settings.hosts.is_some() && listed == 0 {
        inputs.problems.add(format!("{} lists no worker", list.origin));
        return None;
    }
    let size = asked.or(by_list).or(platform.num_nodes.clone());
    let placed = settings.leader.is_some() || settings.node_rank.is_some();
    match size.value {
        Some(1..=MAX_NODES) => return size.sourced(),
        Some(count) => {
            let origin = &size.origin;
            inputs.problems.add(format!("{origin} gives {count} nodes; expected 1 to {MAX_NODES}"));
        }
        None if platform.managed => {}
        None if !placed && !platform.describes_a_cluster() => {
            return Some(Sourced::new(1, "no cluster is described"));
        }
        None => inputs.gap("the number of nodes", &size.origin, "--nnodes N"),
    }
    None
}

/// With no size there is no cluster to check, but the user should still learn of every gap.
pub fn report_other_gaps(inputs: &mut Inputs, listed: usize) {
    let Inputs { platform, settings, .. } = *inputs;
    if listed > 0 || platform.tasks.value.is_some() || settings.hosts.is_some() {
        return;
    }
    let rank = Lookup::from(&settings.node_rank).or(platform.node_rank.clone());
    if rank.value.is_none() {
        inputs.gap("this node's rank", &rank.origin, "--node-rank I");
    }
    let leader = Lookup::from(&settings.leader).or(platform.leader.clone());
    if leader.value.is_none() && rank.value != Some(0) {
        inputs.gap("the leader", &leader.origin, "--leader HOST");
    }
}

/// Gives each training node the platform's count. Nodes that the user adds are like its last.
pub fn count_copies(Copies { per_node, .. }: &Copies, nodes: &mut [Task]) {
    let counts = per_node.iter().chain(per_node.last().into_iter().cycle());
    for (node, &count) in nodes.iter_mut().filter(|node| node.role.trains()).zip(counts) {
        node.copies = count;
    }
}

/// This copy's place among those of its node.
pub fn local_rank(inputs: &mut Inputs, me: &Task) -> Option<u32> {
    let copies = inputs.platform.copies.as_ref().filter(|_| me.role.trains());
    let Some(Copies { local_rank: Lookup { value, origin }, .. }) = copies else { return Some(0) };
    inputs.problems.add(match (*value, me.copies) {
        (Some(rank), count) if rank < count => return Some(rank),
        (None, 1) => return Some(0),
        (Some(_), 1) => format!("this node runs one task, but {origin} is not 0"),
        (Some(rank), count) => format!("this node runs {count} tasks, but {origin} is {rank}"),
        (None, count) => format!("this node runs {count} tasks, but {origin} is not set"),
    });
    None
}

/// The members, and for each node the node id of its first member.
pub fn list(nodes: &[Task]) -> (Vec<Member>, Vec<usize>) {
    let (mut members, mut first_ids) = (Vec::new(), Vec::new());
    let mut next_index = BTreeMap::new();
    for (place, task) in nodes.iter().enumerate() {
        first_ids.push(members.len());
        for _ in 0..task.copies {
            let next: &mut u32 = next_index.entry(task.role).or_default();
            let index = std::mem::replace(next, *next + 1);
            let node_rank = if task.role.trains() { place as u32 } else { index };
            let Task { role, host, port, joins, .. } = task.clone();
            members.push(Member { role, index, node_rank, host, port, joins });
        }
    }
    (members, first_ids)
}

/// Where only the total of servers and workers is known, servers take node ids from the front and
/// workers from the back. Every node then knows its own id, and the join settles the rest.
pub fn number_from_both_ends(cluster: &mut Cluster) {
    let me = cluster.members[cluster.me].clone();
    let order = |member: &Member| match member.role {
        Role::Ps => i64::from(member.index) - i64::from(MAX_NODES) * 2,
        _ => -i64::from(member.index),
    };
    cluster.members.sort_by_key(order);
    cluster.me = cluster.members.iter().position(|member| *member == me).unwrap_or(0);
    cluster.hub = 0;
}
