//! The number of training nodes.

use super::inputs::Inputs;
use crate::base::sourced::{Lookup, Sourced};
use crate::job::platform::description::{MAX_NODES, Task};

pub fn count(inputs: &mut Inputs, listed: u32, list: &Lookup<Vec<Task>>) -> Option<Sourced<u32>> {
    let Inputs { platform, settings, .. } = *inputs;
    let by_list = Lookup::new((listed > 0).then_some(listed), &list.origin);
    let must_match = match &settings.hosts {
        Some(_) => Lookup::from(&settings.nnodes),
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
    let size = Lookup::from(&settings.nnodes).or(by_list).or(platform.num_nodes.clone());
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
