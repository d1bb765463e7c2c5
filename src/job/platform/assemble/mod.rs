//! Lays the user's settings over a platform's description, and checks the result.

mod elastic;
mod inputs;
mod leader;
mod locate;
mod members;

use self::inputs::Inputs;
use super::description::{Description, MAX_NODES, Task, count_trainers};
use crate::base::cluster::{Cluster, Role};
use crate::base::error::Result;
use crate::base::sourced::{Lookup, Origin, Sourced, value};
use crate::job::settings::{Address, Host, Problems, Settings};
use crate::os::host::Facts;

/// What stands for the platform in a cluster that the user describes.
pub const BY_HAND: &str = "hosts";

/// A member of the job that runs on this machine, and how that was decided.
#[derive(Debug, Clone)]
pub struct LocalMember {
    pub cluster: Cluster,
    /// Its entry in the user's host list.
    pub entry: Option<Host>,
    /// False where the platform does not say how many nodes there are, and nothing here needs it.
    pub size_known: bool,
    /// The user listed one host, and nothing shows that it is this machine.
    pub is_assumed: bool,
    /// By their names in `trainit plan`.
    pub origins: Vec<(&'static str, Origin)>,
}

/// One member, unless the user's host list gives this machine several roles.
pub fn assemble(
    platform: &Description,
    problems: Problems,
    settings: &Settings,
    facts: &Facts,
) -> Result<Vec<LocalMember>> {
    let by_hand = Lookup::from(&settings.hosts).map(|hosts| tasks_of(&hosts));
    let list = if by_hand.value.is_some() { &by_hand } else { &platform.tasks };
    let mut inputs = Inputs { platform, settings, facts, list, problems };
    let local = local_members(&mut inputs).filter(|_| inputs.problems.is_empty());
    local.ok_or_else(|| match platform.platform {
        Some(name) => inputs.problems.take().context(format!("platform {name}")),
        None => inputs.problems.take(),
    })
}

fn local_members(inputs: &mut Inputs) -> Option<Vec<LocalMember>> {
    let Inputs { platform, settings, list, .. } = *inputs;
    let mut nodes = list.value.clone().unwrap_or_default();
    // Stable, so each role keeps its order, and the chief comes before the workers.
    nodes.sort_by_key(|node| node.role);
    if nodes.iter().filter(|node| node.role == Role::Chief).count() > 1 {
        inputs.problems.add(format!("{} lists more than one chief", list.origin));
    }

    let listed_trainers = count_trainers(&nodes);
    let range = elastic::range(inputs, listed_trainers as u32);
    let size = match &range {
        // Listed nodes beyond the most that take part are spares.
        Some(it) => Some(Sourced::new(it.value.max.max(listed_trainers as u32), &it.origin)),
        None => members::count_nodes(inputs, listed_trainers as u32),
    };
    let mut elastic = range.map(|range| range.value).filter(|size| size.max > 1);
    let size_known = size.is_some();
    let enough = platform.node_rank.value.unwrap_or(0).min(MAX_NODES) + 1;
    let Some(size) = size.or(platform.managed.then(|| Sourced::new(enough, "not told"))) else {
        members::report_other_gaps(inputs, listed_trainers);
        return None;
    };
    let wanted = size.value as usize;
    let extra = vec![Task::unnamed(Role::Worker); wanted.saturating_sub(listed_trainers)];
    nodes.splice(wanted.min(listed_trainers)..listed_trainers, extra);
    platform.copies.iter().for_each(|copies| members::count_copies(copies, &mut nodes));

    let (leader_was, leader_origin) = leader::put_first(inputs, &mut nodes);
    let mine = elastic.as_mut().and_then(|size| elastic::locate(inputs, &nodes, size));
    let mine = mine.or_else(|| locate::locate(inputs, &mut nodes, leader_was, &size));
    let hub = leader::hub(inputs, &nodes, mine.as_ref().map(|mine| mine.value[0]));
    let mine = mine?;
    let me = if mine.value.contains(&hub) { hub } else { mine.value[0] };
    leader::unlist_loopback(inputs, &mut nodes, hub, me, &leader_origin);

    let by_hand = settings.hosts.is_some() || settings.leader.is_some() || wanted > 1;
    // Nodes that the user ranks may come from several of the platform's jobs.
    let redrawn = settings.hosts.is_some() || settings.node_rank.is_some();
    let job_id = value(&settings.job_id).or(platform.job_id.clone().filter(|_| !redrawn));
    let is_assumed = mine.origin == Origin::OnlyHost;
    let origins =
        [("node_rank", mine.origin), ("num_nodes", size.origin), ("leader", leader_origin)];
    let (members, first_ids) = members::list(&nodes);
    let local = |&me: &usize| {
        let mut cluster = Cluster {
            platform: platform.platform.or(by_hand.then_some(BY_HAND)),
            job_id: job_id.clone(),
            me: first_ids[me] + members::local_rank(inputs, &nodes[me])? as usize,
            hub: first_ids[hub],
            members: members.clone(),
            shared_hosts: platform.shared_hosts,
            awaited_port: platform.awaited_port,
            elastic,
        };
        if platform.open_total.is_some() {
            members::number_from_both_ends(&mut cluster);
        }
        let entry = nodes[me].entry.zip(settings.hosts.as_ref());
        let entry = entry.map(|(place, hosts)| hosts.value[place].clone());
        Some(LocalMember { cluster, entry, size_known, is_assumed, origins: origins.to_vec() })
    };
    mine.value.iter().map(local).collect()
}

/// A task for each role of each host.
fn tasks_of(hosts: &[Host]) -> Vec<Task> {
    let mut tasks = Vec::new();
    for (entry, host) in hosts.iter().enumerate() {
        for (offset, &role) in host.roles.iter().enumerate() {
            let port = host.port.and_then(|port| port.checked_add(offset.try_into().ok()?));
            let address = Address { host: host.address.clone(), port };
            tasks.push(Task { entry: Some(entry), ..Task::at(role, address) });
        }
    }
    tasks
}
