//! The hub's view of the nodes: who has joined, who is missing and why, and who gets which rank.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::ids::{LinkId, NodeId, Past};
use super::message::{Login, Members, Participant, Registration};
use super::rules::{Loss, Rules};
use super::status::{MemberStatus, NodeStatus};
use crate::base::cluster::{Member, Role, is_local_address, is_local_host};
use crate::base::outcome::Failure;

/// How many nodes a message names.
const NAMED_NODES: usize = 5;
/// Each costs the hub a descriptor and some memory.
pub const MOST_SPARES: usize = 1024;

#[derive(Debug)]
pub struct Join {
    pub registration: Registration,
    pub past: Past,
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
    /// As the node knew it when it dialled.
    pub past: Past,
    pub joined: Instant,
    /// The job can go on without it: it trains in an elastic job, and does not lead.
    pub is_expendable: bool,
    /// It is a member of the latest attempt, or has to be one of the next.
    pub takes_part: bool,
    /// Its node rank in the latest attempt of an elastic job.
    pub rank: Option<u32>,
    pub attempts: u32,
    /// From `Seating::strikes`, when it joined.
    pub strikes: (u32, u32),
    pub keeps_failing: bool,
    /// Why it will leave the job when this attempt has ended.
    pub leaves: Option<Failure>,
    pub status: Option<(Instant, NodeStatus)>,
    pub ready: Option<Login>,
    pub ready_since: Instant,
    pub is_seated: bool,
    /// It was started in this attempt, and has not yet ended.
    pub running: bool,
    pub listening: bool,
    pub finished: bool,
    pub wound_up: bool,
    pub idle: Duration,
}

impl JoinedNode {
    pub fn trains(&self) -> bool {
        self.registration.peer.member.role.trains()
    }

    /// The rank that it would best have, as its data is for that one.
    pub fn wish(&self) -> Option<u32> {
        self.rank.or(self.registration.usual_rank)
    }

    pub fn is_server(&self) -> bool {
        self.registration.peer.member.role == Role::Ps
    }

    pub fn is_starting_server(&self) -> bool {
        self.is_server() && !self.listening && !self.finished
    }
}

pub struct Membership {
    /// A copy, in which a node that the platform gave no host gets the one that it joined from.
    /// It also lists the unlisted nodes of an open job, while they are there.
    rules: Rules,
    joined: BTreeMap<NodeId, JoinedNode>,
    /// The listed nodes that are awaited.
    missing: BTreeMap<NodeId, Absence>,
    hub_address: Option<IpAddr>,
}

impl Membership {
    pub fn new(rules: Rules) -> Self {
        Self { rules, joined: BTreeMap::new(), missing: BTreeMap::new(), hub_address: None }
    }

    pub fn obstacle_to(&self, id: NodeId) -> Option<&'static str> {
        let open = self.rules.elastic.filter(|size| size.is_open);
        match (self.rules.listed.get(&id), open) {
            // If that other node is a dead container, the hub gives it up within the peer timeout.
            _ if self.get(id).is_some() => Some("another node already has this node's rank"),
            (Some(member), _) if member.joins => None,
            (None, Some(size)) if self.joined.len() < size.max + MOST_SPARES => None,
            _ => Some("the job has no room for this node"),
        }
    }

    pub fn add(&mut self, now: Instant, link: LinkId, join: Join, strikes: (u32, u32)) {
        let Join { registration, past, reached_at } = join;
        if self.hub_address.is_none_or(|address| address.is_loopback()) {
            self.hub_address = reached_at.or(self.hub_address);
        }
        let member = &registration.peer.member;
        let listed = self.rules.listed.entry(link.node).or_insert_with(|| member.clone());
        listed.host = listed.host.take().or(member.host.clone());
        let is_expendable = self.is_expendable(link.node, member);
        let node = JoinedNode {
            link,
            past,
            joined: now,
            is_expendable,
            takes_part: !is_expendable,
            rank: past.rank,
            attempts: past.attempts,
            strikes,
            keeps_failing: false,
            leaves: None,
            status: None,
            ready: None,
            ready_since: now,
            is_seated: false,
            running: false,
            listening: false,
            finished: false,
            wound_up: false,
            idle: Duration::ZERO,
            registration,
        };
        self.missing.remove(&link.node);
        self.joined.insert(link.node, node);
    }

    fn is_expendable(&self, id: NodeId, member: &Member) -> bool {
        self.rules.elastic.is_some() && member.role.trains() && id != self.rules.hub
    }

    pub fn remove(&mut self, id: NodeId) -> Option<JoinedNode> {
        let node = self.joined.remove(&id)?;
        if node.is_expendable && self.rules.elastic.is_some_and(|size| size.is_open) {
            self.rules.listed.remove(&id);
        }
        Some(node)
    }

    /// Of a node that is listed or has joined.
    pub fn label(&self, id: NodeId) -> String {
        self.rules.label(id)
    }

    pub fn lost(&self, id: NodeId, loss: Loss) -> Failure {
        self.rules.lost(id, loss)
    }

    pub fn get(&self, id: NodeId) -> Option<&JoinedNode> {
        self.joined.get(&id)
    }

    pub fn get_mut(&mut self, id: NodeId) -> Option<&mut JoinedNode> {
        self.joined.get_mut(&id)
    }

    /// `None` for a link that the node no longer uses.
    pub fn on_link(&mut self, link: LinkId) -> Option<&mut JoinedNode> {
        self.joined.get_mut(&link.node).filter(|node| node.link == link)
    }

    pub fn iter(&self) -> impl Iterator<Item = &JoinedNode> {
        self.joined.values()
    }

    pub fn trainers(&self) -> usize {
        self.iter().filter(|node| node.trains()).count()
    }

    /// Whether some node has taken part in an attempt before the current one.
    pub fn has_veteran(&self) -> bool {
        self.iter().any(|node| node.attempts > 1)
    }

    pub fn is_being_seated(&self, node: &JoinedNode) -> bool {
        self.rules.elastic.is_some() && node.takes_part && node.trains() && !node.is_seated
    }

    /// Gives these nodes the ranks of their places, and makes spares of the other training nodes.
    pub fn seat(&mut self, ranked: &[NodeId]) {
        for node in self.joined.values_mut().filter(|node| node.trains()) {
            (node.takes_part, node.rank) = (false, None);
        }
        for (rank, id) in (0..).zip(ranked) {
            if let Some(node) = self.joined.get_mut(id) {
                (node.takes_part, node.rank, node.keeps_failing) = (true, Some(rank), false);
            }
        }
    }

    pub fn mark_started(&mut self, chosen: fn(&JoinedNode) -> bool) {
        for node in self.joined.values_mut().filter(|node| chosen(node)) {
            (node.ready, node.running, node.idle) = (None, true, Duration::ZERO);
            (node.is_seated, node.listening, node.finished) = (false, false, false);
            node.attempts = node.attempts.saturating_add(1);
        }
    }

    pub fn await_all(&mut self) {
        for (&id, member) in &self.rules.listed {
            if member.joins && !self.joined.contains_key(&id) {
                self.missing.entry(id).or_insert(Absence::NotConnected);
            }
        }
    }

    /// Whether a node is missing that no other can stand in for.
    pub fn lacks_essential(&self) -> bool {
        self.missing.keys().any(|id| !self.is_expendable(*id, &self.rules.listed[id]))
    }

    /// Whether too few have joined for an attempt.
    pub fn is_short(&self) -> bool {
        self.lacks_essential() || self.rules.elastic.is_some_and(|it| self.trainers() < it.min)
    }

    /// Whether a node is known to be on its way.
    pub fn may_get_more(&self) -> bool {
        let never_came = |node: &JoinedNode| node.attempts == 0;
        !self.missing.is_empty() || (self.is_short() && self.iter().all(never_came))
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

    /// Such as "3 of 4 nodes", or "1 of 2 to 4 nodes".
    pub fn count(&self) -> String {
        match self.rules.elastic.filter(|_| !self.lacks_essential()) {
            Some(size) if size.min < size.max => {
                format!("{} of {} to {} nodes", self.trainers(), size.min, size.max)
            }
            Some(size) => format!("{} of {} nodes", self.trainers(), size.min),
            None => {
                format!("{} of {} nodes", self.joined.len(), self.joined.len() + self.missing.len())
            }
        }
    }

    pub fn name_missing(&self) -> Option<String> {
        first_few(self.missing.iter(), |(&id, why)| format!("`{}` ({why})", self.label(id)))
    }

    /// `None` if no joined node is `chosen`.
    pub fn name(&self, chosen: impl Fn(&JoinedNode) -> bool) -> Option<String> {
        let nodes = self.iter().filter(|node| chosen(node));
        first_few(nodes, |node| format!("`{}`", self.label(node.link.node)))
    }

    /// The members of an attempt that starts now.
    pub fn participants(&self) -> Members {
        let members = self.iter().filter(|node| node.takes_part);
        let mut members = Vec::from_iter(members.map(|node| self.participant(node)));
        members.sort_by_key(|Participant { peer, .. }| {
            (peer.member.role, peer.member.node_rank, peer.member.index)
        });
        members.into()
    }

    /// With the rank that it has now.
    fn member(&self, node: &JoinedNode) -> Member {
        let mut member = node.registration.peer.member.clone();
        if let Some(rank) = node.rank.filter(|_| node.takes_part && self.rules.elastic.is_some()) {
            let has_chief = self.rules.listed[&self.rules.hub].role == Role::Chief;
            (member.node_rank, member.index) = (rank, rank.saturating_sub(has_chief.into()));
        }
        member
    }

    fn participant(&self, node: &JoinedNode) -> Participant {
        let Registration { id, mut peer, hostname, .. } = node.registration.clone();
        peer.member = self.member(node);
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
    pub fn statuses(&self, now: Instant, own: NodeStatus, has_spares: bool) -> Vec<MemberStatus> {
        let own = Some((now, own));
        let expected = self.rules.listed.iter().filter(|(_, listed)| listed.joins);
        let statuses = expected.map(|(id, listed)| {
            let node = self.get(*id);
            let member = node.map_or_else(|| listed.clone(), |node| self.member(node));
            let heard = node.map(|node| if *id == self.rules.hub { &own } else { &node.status });
            let heard = heard.and_then(Option::as_ref);
            let why = || self.missing.get(id).map_or("has left".to_owned(), Absence::to_string);
            MemberStatus {
                host: member.label(),
                role: member.role,
                index: member.index,
                spare: has_spares && node.is_some_and(|node| !node.takes_part),
                absent: node.is_none().then(why),
                seconds_since_heard: heard.map(|(at, _)| (now - *at).as_secs()),
                state: heard.map(|(_, status)| status.clone()),
            }
        });
        let mut statuses = Vec::from_iter(statuses);
        if self.rules.elastic.is_some() {
            statuses.sort_by_key(|it| (it.absent.is_some(), it.spare, it.role, it.index));
        }
        statuses
    }
}

/// `None` if there are none.
pub fn first_few<T>(
    mut all: impl Iterator<Item = T>,
    name: impl Fn(T) -> String,
) -> Option<String> {
    let first = all.by_ref().take(NAMED_NODES).map(name).collect::<Vec<_>>().join(", ");
    match all.count() {
        0 => Some(first).filter(|first| !first.is_empty()),
        more => Some(format!("{first}, and {more} more")),
    }
}
