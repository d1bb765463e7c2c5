//! The size of an elastic job, and this node's place in one whose nodes are not listed.

use super::inputs::Inputs;
use crate::base::cluster::{Elastic, Role, Stranger};
use crate::base::sourced::{Lookup, Sourced};
use crate::job::platform::description::Task;
use crate::job::platform::identity;

/// The range that the user or the platform gives, within the `listed` training nodes if there are any.
pub fn range(inputs: &mut Inputs, listed: u32) -> Option<Sourced<Elastic>> {
    let Inputs { platform, settings, list, .. } = *inputs;
    let (min, max, origin) = match &settings.nnodes {
        Some(Sourced { value, origin }) => (value.min?, value.max, origin),
        None => (platform.min_nodes?, platform.num_nodes.value?, &platform.num_nodes.origin),
    };
    if max == 1 {
        let problem = format!("{origin} is 1:1, but no spare can take the place of the leader");
        inputs.problems.advise(problem, "pass --nnodes 1 to run alone, or 1:2 to let a node join");
    }
    if (1..min).contains(&listed) {
        let problem =
            format!("{} lists {listed} training nodes, but {origin} needs {min}", list.origin);
        inputs.problems.add(problem);
    }
    if platform.copies.is_some() {
        let problem = format!("{origin} is a range, but the platform starts a copy for each rank");
        inputs
            .problems
            .advise(problem, "start one copy a node, as with `srun --ntasks-per-node=1`");
    }
    let (is_open, max) = (listed == 0, if listed == 0 { max } else { max.min(listed) });
    let size = Elastic { min, max, is_open, stranger: None, leads_by_address: false };
    Some(Sourced::new(size, origin))
}

/// For a training node of an open job. One that has no rank, or a higher one than the job has
/// places, is planned as the last. `nodes` begins with the leader.
pub fn locate(inputs: &Inputs, nodes: &[Task], size: &mut Elastic) -> Option<Sourced<Vec<usize>>> {
    let Inputs { platform, settings, facts, .. } = *inputs;
    let role = settings.role.as_ref().map(|role| role.value).or(platform.role);
    if !size.is_open || role.is_some_and(|role| role != Role::Worker) {
        return None;
    }
    let rank = Lookup::from(&settings.node_rank).or(platform.node_rank.clone());
    let leader = [nodes[0].host.as_deref()];
    size.leads_by_address = rank.value.is_none()
        && !settings.lead_is_taken
        && !(identity::find(&leader, &inputs.own_names(), facts).is_empty()
            && identity::resolve(&leader, facts).is_empty());
    let (place, origin) = match rank.value {
        _ if size.leads_by_address => (0, "the leader's address is its own".into()),
        Some(place) => (place.min(size.max - 1), rank.origin),
        None => (size.max - 1, "known once the nodes have met".into()),
    };
    // Above the listed nodes' ids, and within what any reader of JSON keeps exact.
    let id = || rand::random_range(1 << 32..1 << 53);
    size.stranger = (place > 0).then(|| Stranger { id: id(), rank: rank.value });
    Some(Sourced::new(vec![place as usize], origin))
}
