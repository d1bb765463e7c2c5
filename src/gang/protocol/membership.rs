//! The hub's view of the nodes: who has joined, who is missing and why, and who gets which rank.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::ids::{Counters, LinkId, NodeId};
use super::message::{Login, Participant, Registration};
use super::rules::{Loss, Rules};
use super::status::{MemberStatus, NodeStatus};
use crate::base::cluster::{Role, is_local_address, is_local_host};
use crate::base::outcome::Failure;

/// How many nodes a message names.
const NAMED_NODES: usize = 5;

#[derive(Debug)]
pub struct Join {
    pub registration: Registration,
    pub counters: Counters,
    /// The hub's own address on that link.
    pub reached_at: Option<IpAddr>,
}

#[derive(Debug, thiserror::Error)]
pub enum Absence {
    #[error("has not connected")]
    NotConnected,
    #[error("its name does not resolve")]
    Unresolved,
    #[error("refused: {0}")]
    Refused(String),
}

#[derive(Debug)]
pub struct JoinedNode {
    pub link: LinkId,
    pub registration: Registration,
    /// As the node knew them when it dialled.
    pub counters: Counters,
    pub heard: Instant,
    pub status: Option<(Instant, NodeStatus)>,
    pub ready: Option<Login>,
    /// It was started in this attempt, and has not yet ended.
    pub running: bool,
    pub listening: bool,
    pub finished: bool,
    pub wound_up: bool,
    pub idle: Duration,
}

impl JoinedNode {
    pub fn is_server(&self) -> bool {
        self.registration.peer.member.role == Role::Ps
    }

    pub fn is_starting_server(&self) -> bool {
        self.is_server() && !self.listening && !self.finished
    }
}

pub struct Membership {
    /// A copy, in which a node that the platform gave no host gets the one that it joined from.
    rules: Rules,
    joined: BTreeMap<NodeId, JoinedNode>,
    /// The nodes that the next attempt waits for.
    missing: BTreeMap<NodeId, Absence>,
    hub_address: Option<IpAddr>,
}

impl Membership {
    pub fn new(rules: Rules) -> Self {
        Self { rules, joined: BTreeMap::new(), missing: BTreeMap::new(), hub_address: None }
    }

    pub fn has_room_for(&self, id: NodeId) -> bool {
        self.rules.listed.get(&id).is_some_and(|member| member.joins) && self.get(id).is_none()
    }

    pub fn add(&mut self, now: Instant, link: LinkId, join: Join) {
        let Join { registration, counters, reached_at } = join;
        if self.hub_address.is_none_or(|address| address.is_loopback()) {
            self.hub_address = reached_at.or(self.hub_address);
        }
        if let Some(listed) = self.rules.listed.get_mut(&link.node).filter(|m| m.host.is_none()) {
            listed.host.clone_from(&registration.peer.member.host);
        }
        let node = JoinedNode {
            link,
            registration,
            counters,
            heard: now,
            status: None,
            ready: None,
            running: false,
            listening: false,
            finished: false,
            wound_up: false,
            idle: Duration::ZERO,
        };
        self.missing.remove(&link.node);
        self.joined.insert(link.node, node);
    }

    pub fn remove(&mut self, id: NodeId, loss: Loss) -> Option<(JoinedNode, Failure)> {
        Some((self.joined.remove(&id)?, self.rules.lost(id, loss)))
    }

    pub fn get(&self, id: NodeId) -> Option<&JoinedNode> {
        self.joined.get(&id)
    }

    /// `None` for a link that the node no longer uses.
    pub fn on_link(&mut self, link: LinkId) -> Option<&mut JoinedNode> {
        self.joined.get_mut(&link.node).filter(|node| node.link == link)
    }

    pub fn iter(&self) -> impl Iterator<Item = &JoinedNode> {
        self.joined.values()
    }

    pub fn mark_started(&mut self, chosen: fn(&JoinedNode) -> bool) {
        for node in self.joined.values_mut().filter(|node| chosen(node)) {
            (node.ready, node.running, node.idle) = (None, true, Duration::ZERO);
            (node.listening, node.finished) = (false, false);
        }
    }

    /// An attempt needs every listed node that runs trainit.
    pub fn await_all(&mut self) {
        for &id in self.rules.listed.keys() {
            if self.has_room_for(id) {
                self.missing.entry(id).or_insert(Absence::NotConnected);
            }
        }
    }

    pub fn any_missing(&self) -> bool {
        !self.missing.is_empty()
    }

    /// A refusal says more than a look-up, so only another refusal replaces it.
    pub fn explain_absence(&mut self, id: NodeId, why: Absence) {
        let is_refusal = |absence: &Absence| matches!(absence, Absence::Refused(_));
        if let Some(known) = self.missing.get_mut(&id)
            && (is_refusal(&why) || !is_refusal(known))
        {
            *known = why;
        }
    }

    /// The hosts of as many missing nodes as a message names.
    pub fn missing_hosts(&self) -> Vec<(NodeId, String)> {
        let host = |id: &NodeId| Some((*id, self.rules.listed[id].host.clone()?));
        self.missing.keys().filter_map(host).take(NAMED_NODES).collect()
    }

    /// Such as "3 of 4 nodes".
    pub fn count(&self) -> String {
        format!("{} of {} nodes", self.joined.len(), self.joined.len() + self.missing.len())
    }

    pub fn name_missing(&self) -> String {
        let name = |(&id, why)| format!("`{}` ({why})", self.rules.label(id));
        first_few(self.missing.iter().map(name))
    }

    /// `None` if no joined node is `chosen`.
    pub fn name(&self, chosen: fn(&JoinedNode) -> bool) -> Option<String> {
        let name = |node: &JoinedNode| format!("`{}`", self.rules.label(node.link.node));
        Some(first_few(self.iter().filter(|node| chosen(node)).map(name))).filter(|s| !s.is_empty())
    }

    /// The members of an attempt that starts now, in rank order.
    pub fn participants(&self) -> Vec<Participant> {
        let mut members: Vec<_> = self.iter().map(|node| self.participant(node)).collect();
        members.sort_by_key(|Participant { peer, .. }| {
            (peer.member.role, peer.member.node_rank, peer.member.index)
        });
        members
    }

    fn participant(&self, node: &JoinedNode) -> Participant {
        let Registration { id, mut peer, hostname, .. } = node.registration.clone();
        if id == self.rules.hub {
            peer.address = self.hub_address;
            let address = self.hub_address.map(|address| address.to_string());
            peer.member.host = peer.member.host.or(address).or(Some(hostname.clone()));
        }
        // Loopback means the hub's machine. If some node is elsewhere, it needs the outer address.
        if let Some(outer) = self.hub_address.filter(|&own| !is_local_address(own)) {
            peer.address = peer.address.filter(|&own| !is_local_address(own)).or(Some(outer));
            let host = peer.member.host.filter(|host| !is_local_host(host));
            peer.member.host = host.or(peer.address.map(|address| address.to_string()));
        }
        Participant { id, peer, hostname, login: node.ready.clone().unwrap_or_default() }
    }

    /// The leader sends no status, so its own is given here.
    pub fn statuses(&self, now: Instant, own: NodeStatus) -> Vec<MemberStatus> {
        let own = Some((now, own));
        let expected = self.rules.listed.iter().filter(|(_, listed)| listed.joins);
        let statuses = expected.map(|(id, listed)| {
            let node = self.get(*id);
            let member = node.map_or(listed, |node| &node.registration.peer.member);
            let heard = node.map(|node| if *id == self.rules.hub { &own } else { &node.status });
            let heard = heard.and_then(Option::as_ref);
            let why = || self.missing.get(id).map_or("has left".to_owned(), Absence::to_string);
            MemberStatus {
                host: member.label(),
                role: member.role,
                index: member.index,
                absent: node.is_none().then(why),
                seconds_since_heard: heard.map(|(at, _)| (now - *at).as_secs()),
                state: heard.map(|(_, status)| status.clone()),
            }
        });
        statuses.collect()
    }
}

fn first_few(mut names: impl Iterator<Item = String>) -> String {
    let first = names.by_ref().take(NAMED_NODES).collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => first,
        more => format!("{first}, and {more} more"),
    }
}
