//! What the hub knows, and how it speaks.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::base::outcome::{Failure, Outcome};
use crate::gang::protocol::action::LocalNode;
use crate::gang::protocol::ids::{Counters, LinkId, NodeId};
use crate::gang::protocol::membership::{JoinedNode, Membership};
use crate::gang::protocol::message::{Down, Members, Reason};
use crate::gang::protocol::rules::{Reminder, Rules, explains};
use crate::gang::protocol::seating::Seating;
use crate::gang::protocol::status::MemberStatus;

/// When the names of missing nodes are first looked up, to say why they are missing.
const FIRST_LOOK_UP: Duration = Duration::from_millis(500);

pub(super) enum Phase {
    Gathering,
    /// The parameter servers run, and the other members wait for them to listen.
    StartingServers(Members),
    Running,
    Halting(Reason),
    /// The save that the ranks made for a change of members is being made safe.
    Securing,
    WindingUp(Outcome),
    /// The outcome has been sent. Closing a link before its node has read it could discard it.
    Announcing(Outcome),
    Done,
}

pub enum Effect {
    Send(Vec<LinkId>, Down),
    LookUp(Vec<(NodeId, String)>),
}

pub struct Hub {
    pub(super) rules: Rc<Rules>,
    local: Rc<dyn LocalNode>,
    pub nodes: Membership,
    /// `None` unless the job is elastic.
    pub(super) seating: Option<Seating>,
    pub(super) phase: Phase,
    pub(super) born: Instant,
    /// When the phase began.
    pub(super) since: Instant,
    pub(super) counters: Counters,
    /// Nodes that were stopped from outside.
    pub(super) stopped: Vec<NodeId>,
    pub(super) lost_uploaders: Vec<NodeId>,
    /// Something besides the first failure has happened that a restart cannot cure.
    pub(super) last_attempt: bool,
    pub(super) gave_up_waiting: bool,
    /// In this phase.
    pub(super) has_hurried: bool,
    /// The node that reported this attempt's first failure.
    pub(super) blamed: Option<NodeId>,
    /// A member has gone during this attempt, so whatever else failed is taken for its victim.
    pub(super) has_lost_member: bool,
    /// What has become of the members since the latest attempt began.
    pub(super) departures: Vec<String>,
    pub(super) restarts_since_save: u32,
    /// For each signal, when it was last passed on and who has reported it since.
    pub(super) warnings: HashMap<u8, (Instant, Vec<NodeId>)>,
    pub(super) next_look_up: Instant,
    /// Starts afresh with each phase.
    pub(super) reminder: Reminder,
    pub effects: VecDeque<Effect>,
}

impl Hub {
    pub fn new(now: Instant, rules: Rc<Rules>, local: Rc<dyn LocalNode>) -> Self {
        let mut hub = Self {
            nodes: Membership::new((*rules).clone()),
            seating: rules.elastic.map(|size| Seating::new(now, size, &rules)),
            rules,
            local,
            phase: Phase::Gathering,
            born: now,
            since: now,
            counters: Counters::default(),
            stopped: Vec::new(),
            lost_uploaders: Vec::new(),
            last_attempt: false,
            gave_up_waiting: false,
            has_hurried: false,
            blamed: None,
            has_lost_member: false,
            departures: Vec::new(),
            restarts_since_save: 0,
            warnings: HashMap::new(),
            next_look_up: now + FIRST_LOOK_UP,
            reminder: Reminder::new(now),
            effects: VecDeque::new(),
        };
        hub.nodes.await_all();
        hub
    }

    /// A node that was sent away is no member any more, but may still have to hear of that.
    pub fn is_done(&self, has_no_links: bool) -> bool {
        matches!(self.phase, Phase::Done) && (has_no_links || self.nodes.iter().next().is_some())
    }

    pub fn waits_for_nodes(&self) -> bool {
        match self.seating {
            Some(_) => matches!(self.phase, Phase::Gathering),
            None => self.nodes.is_short(),
        }
    }

    pub fn statuses(&self, now: Instant) -> Vec<MemberStatus> {
        let has_begun = self.seating.as_ref().is_some_and(|it| it.seated.is_some());
        self.nodes.statuses(now, self.local.status(), has_begun)
    }

    /// The first failure wins, unless the job would have got over that one.
    pub(super) fn fail(&mut self, now: Instant, failure: Failure) {
        let is_fatal = !failure.cause.is_retryable();
        match &mut self.phase {
            Phase::Gathering | Phase::StartingServers(_) | Phase::Running => {
                self.halt(now, Reason::Failure(failure));
            }
            Phase::Halting(first) if is_fatal && !self.last_attempt => {
                self.last_attempt = true;
                let is_passing = match first {
                    Reason::Failure(first) => self.has_lost_member && first.cause.is_retryable(),
                    Reason::Change(_) => true,
                    Reason::Finished => false,
                };
                if is_passing {
                    *first = Reason::Failure(failure);
                }
            }
            Phase::Securing if is_fatal => self.halt(now, Reason::Failure(failure)),
            _ => {}
        }
    }

    /// Like `fail`, but an `event` that explains the first failure takes its place.
    pub(super) fn blame(&mut self, now: Instant, event: Instant, cause: Failure) {
        match &mut self.phase {
            Phase::Halting(Reason::Failure(first)) if explains(event, first, self.since) => {
                *first = cause;
            }
            _ => self.fail(now, cause),
        }
    }

    pub(super) fn halt(&mut self, now: Instant, reason: Reason) {
        self.send(|node| node.running, Down::Halt(reason.clone()));
        self.enter(now, Phase::Halting(reason));
    }

    pub(super) fn gather(&mut self, now: Instant) {
        self.nodes.await_all();
        self.enter(now, Phase::Gathering);
    }

    pub(super) fn enter(&mut self, now: Instant, phase: Phase) {
        (self.phase, self.since, self.reminder) = (phase, now, Reminder::new(now));
        self.has_hurried = false;
    }

    pub(super) fn say(&mut self, news: String) {
        self.send(|_| true, Down::Say(news));
    }

    pub(super) fn send(&mut self, to: impl Fn(&JoinedNode) -> bool, message: Down) {
        let links = self.nodes.iter().filter(|node| to(node)).map(|node| node.link).collect();
        self.effects.push_back(Effect::Send(links, message));
    }

    pub fn send_to(&mut self, id: NodeId, message: Down) {
        let links = Vec::from_iter(self.nodes.get(id).map(|node| node.link));
        self.effects.push_back(Effect::Send(links, message));
    }
}
