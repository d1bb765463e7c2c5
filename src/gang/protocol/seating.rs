//! In an elastic job: which nodes take part in the next attempt, with which ranks, and when.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::ids::NodeId;
use super::membership::{JoinedNode, Membership};
use super::message::Registration;
use super::rules::{Elastic, LASTING_ATTEMPT, Rules};

/// For a node that was cut off to notice that, and for its ranks to die of SIGKILL.
const KILL_TIME: Duration = Duration::from_secs(1);
/// How long a node that has been lost twice has to stay before it counts. Each loss doubles it.
const FIRST_PROBATION: Duration = Duration::from_secs(10);
/// After this many failures in a row, a node gives its place to a spare.
const FAILURES_IN_A_ROW: u32 = 2;

/// Stays the same when a node's container starts again, though its id may not.
type Machine = (Option<IpAddr>, String, Option<u32>);

pub struct Seating {
    size: Elastic,
    /// The training nodes of this leader's latest attempt.
    pub seated: Option<usize>,
    /// Until then, the ranks of a node that was cut off may still run.
    fenced_until: Instant,
    /// The same for the nodes of an earlier leader.
    inherited_until: Instant,
    /// The job has had too few nodes since its latest attempt.
    was_short: bool,
    enough_since: Option<Instant>,
    /// How often each machine was lost since it last took part in a save.
    losses: HashMap<Machine, u32>,
    /// How often the job has lost a member since it last got anywhere.
    setbacks: u32,
    /// The node on which the latest attempts failed, and how many did.
    failing: Option<(NodeId, u32)>,
}

fn machine(node: &Registration) -> Machine {
    (node.peer.address, node.hostname.clone(), node.usual_rank)
}

impl Seating {
    pub fn new(now: Instant, size: Elastic, rules: &Rules) -> Self {
        Self {
            size,
            seated: None,
            fenced_until: now,
            inherited_until: now + rules.silence_limit() + KILL_TIME,
            was_short: true,
            enough_since: None,
            losses: HashMap::new(),
            setbacks: 0,
            failing: None,
        }
    }

    /// For a node that joins now. One that comes back under a new name each time is not known
    /// again, so the job's own setbacks count too.
    pub fn strikes(&self, node: &Registration) -> (u32, u32) {
        (self.losses.get(&machine(node)).copied().unwrap_or(0), self.setbacks)
    }

    /// Returns whether that machine has been lost too often to wait for.
    pub fn note_loss(&mut self, node: &Registration) -> bool {
        let losses = self.losses.entry(machine(node)).or_default();
        *losses += 1;
        *losses > self.size.most_setbacks()
    }

    /// Returns the number of setbacks, if there have been too many to go on.
    pub fn note_setback(&mut self) -> Option<u32> {
        self.setbacks += 1;
        Some(self.setbacks).filter(|&count| count > self.size.most_setbacks())
    }

    pub fn note_running_for(&mut self, time: Duration) {
        if time >= LASTING_ATTEMPT {
            self.setbacks = 0;
        }
    }

    pub fn note_save(&mut self, nodes: &Membership) {
        self.setbacks = 0;
        for node in nodes.iter().filter(|node| node.takes_part) {
            self.losses.remove(&machine(&node.registration));
        }
    }

    /// Returns whether that node should now give its place to a spare.
    pub fn note_failure(&mut self, now: Instant, id: NodeId, nodes: &Membership) -> bool {
        let earlier = self.failing.filter(|(known, _)| *known == id).map_or(0, |(_, count)| count);
        self.failing = Some((id, earlier + 1));
        earlier + 1 >= FAILURES_IN_A_ROW
            && nodes.get(id).is_some_and(|node| node.is_expendable)
            && self.waiting(now, nodes).next().is_some()
    }

    pub fn wait_out_ranks(&mut self, now: Instant) {
        self.fenced_until = now + KILL_TIME;
    }

    /// Whether the job would rather have this node than be smaller.
    pub fn welcomes(&self, now: Instant, node: &JoinedNode) -> bool {
        let (own, of_job) = node.strikes;
        let probation = match own.max(of_job.min(self.setbacks)) {
            ..2 => Duration::ZERO,
            strikes => FIRST_PROBATION * (1 << (strikes - 2).min(20)),
        };
        !node.keeps_failing && (node.takes_part || now >= node.joined + probation)
    }

    pub fn has_room(&self) -> bool {
        self.seated.is_some_and(|seated| seated < self.size.max)
    }

    /// The spares that could take part at once.
    fn waiting<'a>(
        &'a self,
        now: Instant,
        nodes: &'a Membership,
    ) -> impl Iterator<Item = &'a JoinedNode> {
        let is_ready = |node: &&JoinedNode| !node.takes_part && node.ready.is_some();
        nodes.iter().filter(is_ready).filter(move |node| self.welcomes(now, node))
    }

    /// The nodes that a running job would grow by. Unless it is `hurried`, it waits for more.
    pub fn newcomers(&self, now: Instant, nodes: &Membership, hurried: bool) -> Vec<NodeId> {
        let room = self.seated.map_or(0, |seated| self.size.max - seated);
        let waiting = Vec::from_iter(self.waiting(now, nodes).take(room));
        let has_waited = |node: &&JoinedNode| now >= node.ready_since + self.size.last_call;
        let is_due = hurried || waiting.len() == room || waiting.iter().any(has_waited);
        waiting.into_iter().filter(|_| is_due).map(|node| node.link.node).collect()
    }

    /// When the attempt starts if no further node comes.
    pub fn last_call(&self) -> Option<Instant> {
        self.enough_since.filter(|_| self.was_short).map(|since| since + self.size.last_call)
    }

    /// How long the ranks of an earlier leader's nodes may still run, if the job waits for that.
    pub fn inherited_wait(&self, now: Instant, nodes: &Membership) -> Option<Duration> {
        let is_back = self.seated.is_none() && nodes.iter().any(|it| it.past.counters.epoch.0 > 0);
        let left = self.inherited_until.checked_duration_since(now);
        left.filter(|left| !left.is_zero() && is_back && !self.has_inherited_all(nodes))
    }

    /// The training nodes in rank order, if an attempt should start now.
    pub fn choose(&mut self, now: Instant, nodes: &Membership) -> Option<Vec<NodeId>> {
        if nodes.lacks_essential() || nodes.iter().any(|it| it.takes_part && it.ready.is_none()) {
            return None;
        }
        let ready = || nodes.iter().filter(|node| node.trains() && node.ready.is_some());
        if ready().count() < self.size.min {
            (self.was_short, self.enough_since) = (true, None);
            return None;
        }
        self.enough_since.get_or_insert(now);
        let welcome = ready().filter(|node| self.welcomes(now, node)).count();
        let is_due = welcome >= self.size.max
            || self.last_call().is_none_or(|end| now >= end)
            || (self.seated.is_none() && self.has_inherited_all(nodes));
        if !is_due || now < self.fenced_until || self.inherited_wait(now, nodes).is_some() {
            return None;
        }
        let mut chosen = Vec::from_iter(ready());
        chosen.sort_by_cached_key(|node| {
            let standing = (!self.welcomes(now, node), node.keeps_failing, !node.takes_part);
            (standing, node.rank.is_none(), node.wish().unwrap_or(u32::MAX), node.joined)
        });
        chosen.truncate(welcome.clamp(self.size.min, self.size.max));
        (self.seated, self.was_short, self.enough_since) = (Some(chosen.len()), false, None);
        Some(deal_ranks(&chosen))
    }

    /// Whether every node of the attempt that an earlier leader was lost in is ready here.
    fn has_inherited_all(&self, nodes: &Membership) -> bool {
        let latest = nodes.iter().map(|node| node.past.counters.epoch).max();
        let witnesses = || nodes.iter().filter(|node| Some(node.past.counters.epoch) == latest);
        let Some(size) = witnesses().find_map(|node| node.past.size) else { return false };
        let back = witnesses().filter(|node| node.past.size.is_some() && node.ready.is_some());
        let leader = nodes.iter().filter(|node| node.trains() && !node.is_expendable).map(|_| 0);
        BTreeSet::from_iter(back.filter_map(|node| node.past.rank).chain(leader)).len() >= size
    }
}

/// Each node keeps its rank if the job still has that rank. The others fill the gaps in turn.
fn deal_ranks(chosen: &[&JoinedNode]) -> Vec<NodeId> {
    let (mut seats, mut others) = (vec![None; chosen.len()], Vec::new());
    let mut by_claim = chosen.to_vec();
    by_claim.sort_by_key(|node| (node.is_expendable, !node.takes_part));
    for node in by_claim {
        let seat = node.wish().and_then(|rank| seats.get_mut(rank as usize));
        match seat.filter(|seat| seat.is_none()) {
            Some(seat) => *seat = Some(node.link.node),
            None => others.push(node.link.node),
        }
    }
    let mut others = others.into_iter();
    seats.into_iter().filter_map(|seat| seat.or_else(|| others.next())).collect()
}
