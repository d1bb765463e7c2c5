//! Lays the user's settings over a platform's description, and checks the result.

mod locate;
mod loopback;

use std::collections::BTreeMap;

use super::description::{Copies, Description, Task, Told};
use super::{BY_HAND, MAX_NODES, hosts, identity};
use crate::base::cluster::{Cluster, Member, Role, is_local_host};
use crate::base::error::{Error, Result};
use crate::base::sourced::{Origin, Sourced};
use crate::job::settings::{Address, Host, Problems, Settings};
use crate::os::host::Facts;

/// A seat that this machine fills, and how that was decided.
#[derive(Debug, Clone)]
pub struct Site {
    pub cluster: Cluster,
    /// Its entry in the user's host list.
    pub entry: Option<Host>,
    /// False where the platform does not say how many nodes there are, and nothing here needs it.
    pub size_known: bool,
    /// The user listed one host, and nothing shows that it is this machine.
    pub is_assumed: bool,
    pub size_origin: Origin,
    pub leader_origin: Origin,
    pub rank_origin: Origin,
}

#[derive(Debug, Clone)]
struct Node {
    task: Task,
    /// The place of its host in the user's list.
    entry: Option<usize>,
}

/// The seats of this machine: one, unless the user's host list gives it several roles.
pub fn assemble(
    said: &Description,
    mut problems: Problems,
    settings: &Settings,
    facts: &Facts,
) -> Result<Vec<Site>> {
    let mut assembly = Assembly { said, settings, facts, problems: &mut problems };
    match assembly.sites() {
        Some(sites) if problems.is_empty() => Ok(sites),
        _ => Err(match said.platform {
            Some(platform) => problems.take().context(format!("platform {platform}")),
            None => problems.take(),
        }),
    }
}

struct Assembly<'a> {
    said: &'a Description,
    settings: &'a Settings,
    facts: &'a Facts,
    problems: &'a mut Problems,
}

impl Assembly<'_> {
    fn sites(&mut self) -> Option<Vec<Site>> {
        let Self { said, settings, .. } = *self;
        let (listed, entries) = match &settings.hosts {
            Some(hosts) => hosts::tasks(hosts),
            None => (said.tasks.clone(), Vec::new()),
        };
        let tasks = listed.value.iter().flatten().cloned().enumerate();
        let mut nodes: Vec<_> =
            tasks.map(|(at, task)| Node { task, entry: entries.get(at).copied() }).collect();
        // Stable, so each role keeps its order, and the chief comes before the workers.
        nodes.sort_by_key(|node| node.task.role);
        if nodes.iter().filter(|node| node.task.role == Role::Chief).count() > 1 {
            self.problems.add(format!("{} lists more than one chief", listed.origin));
        }

        let listed_trainers = trainers(&nodes);
        let size = self.size(listed_trainers as u32, &listed);
        let size_known = size.is_some();
        let size = size.or_else(|| {
            let enough = said.node_rank.value.unwrap_or(0).min(MAX_NODES) + 1;
            said.managed.then(|| Sourced::new(enough, "not told"))
        });
        let Some(size) = size else {
            self.report_other_gaps(listed_trainers);
            return None;
        };
        let wanted = size.value as usize;
        let unnamed = Node { task: Task::unnamed(Role::Worker), entry: None };
        let extra = std::iter::repeat_n(unnamed, wanted.saturating_sub(listed_trainers));
        nodes.splice(wanted.min(listed_trainers)..listed_trainers, extra);

        let (moved, leader_origin) = self.seat_leader(&mut nodes, &listed.origin);
        let mine = self.locate(&mut nodes, moved, &listed.origin, &size);
        let hub = self.hub(&nodes, mine.as_ref().map(|mine| mine.value[0]));
        let mine = mine?;
        let me = if mine.value.contains(&hub) { hub } else { mine.value[0] };
        self.unlist_loopback(&mut nodes, hub, me, &leader_origin);

        let by_hand = settings.hosts.is_some() || settings.leader.is_some() || wanted > 1;
        // Nodes that the user ranks may come from several of the platform's jobs.
        let redrawn = settings.hosts.is_some() || settings.node_rank.is_some();
        let job_id =
            settings.job_id.clone().map(|id| id.value).or(said.job_id.clone().filter(|_| !redrawn));
        let site = |&me: &usize| {
            let (members, seats) = self.members(&nodes, me, moved)?;
            let cluster = Cluster {
                platform: said.platform.or(by_hand.then_some(BY_HAND)),
                job_id: job_id.clone(),
                me: seats[me] + self.local_rank(&nodes[me]) as usize,
                hub: seats[hub],
                members,
                shared_hosts: said.shared_hosts,
                awaited_port: said.awaited_port,
            };
            let entry = nodes[me].entry.zip(settings.hosts.as_ref());
            Some(Site {
                cluster: if said.open_total.is_some() { self.open_seats(cluster) } else { cluster },
                entry: entry.map(|(place, hosts)| hosts.value[place].clone()),
                size_known,
                is_assumed: mine.origin == Origin::OnlyHost,
                size_origin: size.origin.clone(),
                leader_origin: leader_origin.clone(),
                rank_origin: mine.origin.clone(),
            })
        };
        mine.value.iter().map(site).collect()
    }

    /// The number of training nodes.
    fn size(&mut self, listed: u32, list: &Told<Vec<Task>>) -> Option<Sourced<u32>> {
        let Self { said, settings, .. } = *self;
        let by_list = Told::new((listed > 0).then_some(listed), &list.origin);
        let must_match = match &settings.hosts {
            Some(_) => Told::from(&settings.nnodes),
            None if settings.nnodes.is_some() => Told::default(),
            None => said.num_nodes.clone(),
        };
        if let Some(count) = must_match.value.filter(|&count| listed > 0 && count != listed) {
            let (list, counter) = (&list.origin, &must_match.origin);
            self.problems
                .add(format!("{list} lists {listed} training nodes, but {counter} is {count}"));
            return by_list.sourced();
        }
        if settings.hosts.is_some() && listed == 0 {
            self.problems.add(format!("{} lists no worker", list.origin));
            return None;
        }
        let size = Told::from(&settings.nnodes).or(by_list).or(said.num_nodes.clone());
        let placed = settings.leader.is_some() || settings.node_rank.is_some();
        match size.value {
            Some(1..=MAX_NODES) => return size.sourced(),
            Some(count) => {
                let origin = &size.origin;
                self.problems
                    .add(format!("{origin} gives {count} nodes; expected 1 to {MAX_NODES}"));
            }
            None if said.managed => {}
            None if !placed && !said.describes_a_cluster() => {
                return Some(Sourced::new(1, "no cluster is described"));
            }
            None => self.gap("the number of nodes", &size.origin, "--nnodes N"),
        }
        None
    }

    /// With no size there is no cluster to check, but the user should still learn of every gap.
    fn report_other_gaps(&mut self, listed: usize) {
        let Self { said, settings, .. } = *self;
        if listed > 0 || said.tasks.value.is_some() || settings.hosts.is_some() {
            return;
        }
        let rank = Told::from(&settings.node_rank).or(said.node_rank.clone());
        if rank.value.is_none() {
            self.gap("this node's rank", &rank.origin, "--node-rank I");
        }
        let leader = Told::from(&settings.leader).or(said.leader.clone());
        if leader.value.is_none() && rank.value != Some(0) {
            self.gap("the leader", &leader.origin, "--leader HOST");
        }
    }

    fn gap(&mut self, what: &str, place: &Origin, flag: &str) {
        let why = match place {
            Origin::Nowhere => String::new(),
            // It is malformed, and that has been said.
            Origin::Variable(name)
                if self.facts.var(name).is_some() && !self.problems.is_empty() =>
            {
                return;
            }
            Origin::Variable(name) => format!(": {name} is not set"),
            _ => format!(": it should come from {place}"),
        };
        let hint = match self.said.platform {
            Some(_) => format!("pass {flag}, or --platform none to run this node alone"),
            None => format!("pass {flag}"),
        };
        self.problems.push(Error::settings(format!("{what} is unknown{why}")).hint(hint));
    }

    /// Puts the named leader first. Returns the place it had, and who named it.
    fn seat_leader(&mut self, nodes: &mut [Node], list: &Origin) -> (usize, Origin) {
        let from_platform =
            if self.settings.hosts.is_some() { None } else { Some(&self.said.leader) };
        let leader =
            Told::from(&self.settings.leader).or(from_platform.cloned().unwrap_or_default());
        let Some(Address { host, .. }) = leader.value else {
            let named = nodes[0].task.host.is_some();
            return (0, if named { list.into() } else { "known once the nodes have met".into() });
        };
        let is_leader = |node: &Node| {
            let listed = node.task.host.as_deref().unwrap_or_default();
            identity::same_name(listed, &host)
                || identity::extends(listed, &host)
                || identity::extends(&host, listed)
        };
        let place = nodes[..trainers(nodes)].iter().position(is_leader).unwrap_or(0);
        if place > 0 && nodes[0].task.role == Role::Chief {
            self.problems.add(format!("{} names {host}, but the chief leads", leader.origin));
            return (0, leader.origin);
        }
        nodes[..=place].rotate_right(1);
        // The listed name is the better one where the other is loopback.
        let listed =
            nodes[0].task.host.take().filter(|own| is_local_host(&host) && !is_local_host(own));
        nodes[0].task.host = listed.or(Some(host));
        (place, leader.origin)
    }

    /// The node that the others dial.
    fn hub(&mut self, nodes: &[Node], me: Option<usize>) -> usize {
        let is_server = |node: &Node| node.task.role == Role::Ps && node.task.joins;
        let server = nodes.iter().position(is_server).filter(|&at| nodes[at].task.host.is_some());
        let hub = server.filter(|_| nodes[0].task.host.is_none() || self.said.open_total.is_some());
        // The leader needs no name for itself; but if its variable is missing here, it is everywhere.
        let leads = me == Some(0)
            && (nodes.len() == 1 || !matches!(self.said.leader.origin, Origin::Variable(_)));
        let alone = self.said.managed || me.is_some_and(|me| !nodes[me].task.joins);
        if hub.is_none() && nodes[0].task.host.is_none() && !leads && !alone {
            let place = self.said.leader.origin.clone();
            self.gap("the leader", &place, "--leader HOST");
        }
        hub.unwrap_or(0)
    }

    /// Where the platform starts a copy for each rank: its counts, in the order of `nodes`.
    fn copies(&self, nodes: &[Node], leader_was: usize) -> Option<Copies> {
        let mut copies = self.said.copies.clone()?;
        // Nodes that the user adds are taken to be like the platform's last.
        let last = *copies.per_node.last()?;
        copies.per_node.resize(trainers(nodes).max(copies.per_node.len()), last);
        copies.per_node[..=leader_was].rotate_right(1);
        Some(copies)
    }

    fn local_rank(&self, me: &Node) -> u32 {
        let copies = self.said.copies.as_ref().filter(|_| me.task.role.trains());
        copies.and_then(|copies| copies.local_rank.value).unwrap_or(0)
    }

    /// The members, and each node's first seat among them.
    fn members(
        &mut self,
        nodes: &[Node],
        me: usize,
        leader_was: usize,
    ) -> Option<(Vec<Member>, Vec<usize>)> {
        let copies = self.copies(nodes, leader_was);
        let count = |place: usize| match &copies {
            Some(copies) if nodes[place].task.role.trains() => copies.per_node[place],
            _ => 1,
        };
        if let Some(Copies { local_rank: Told { value, origin }, .. }) = &copies
            && count(me) > 1
            && value.is_none_or(|rank| rank >= count(me))
        {
            let found = value.map_or("is not set".into(), |rank| format!("is {rank}"));
            self.problems.add(format!("this node runs {} tasks, but {origin} {found}", count(me)));
            return None;
        }
        if count(me) == 1 && self.local_rank(&nodes[me]) > 0 {
            let origin =
                copies.as_ref().map_or(&Origin::Nowhere, |copies| &copies.local_rank.origin);
            self.problems.add(format!("this node runs one task, but {origin} is not 0"));
            return None;
        }
        let (mut members, mut seats) = (Vec::new(), Vec::new());
        let mut next_index = BTreeMap::new();
        for (place, Node { task, .. }) in nodes.iter().enumerate() {
            seats.push(members.len());
            for _ in 0..count(place) {
                let next: &mut u32 = next_index.entry(task.role).or_default();
                let index = std::mem::replace(next, *next + 1);
                let node_rank = if task.role.trains() { place as u32 } else { index };
                let Task { role, host, port, joins } = task.clone();
                members.push(Member { role, index, node_rank, host, port, joins });
            }
        }
        Some((members, seats))
    }

    /// Where only the total of servers and workers is known, servers take seats from the front and
    /// workers from the back. Every node then knows its own seat, and the join settles the rest.
    fn open_seats(&self, mut cluster: Cluster) -> Cluster {
        let me = cluster.members[cluster.me].clone();
        let seat = |member: &Member| match member.role {
            Role::Ps => i64::from(member.index) - i64::from(MAX_NODES) * 2,
            _ => -i64::from(member.index),
        };
        cluster.members.sort_by_key(seat);
        let me = cluster.members.iter().position(|member| *member == me).unwrap_or(0);
        Cluster { me, hub: 0, ..cluster }
    }
}

fn trainers(nodes: &[Node]) -> usize {
    nodes.iter().filter(|node| node.task.role.trains()).count()
}
