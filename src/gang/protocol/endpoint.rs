//! All of the protocol that runs on one node: its follower, and on the leader also the hub.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Instant;

use super::action::{Action, LocalNode, Report};
use super::follower::Follower;
use super::hub::Hub;
use super::ids::{Counters, LinkId, NodeId};
pub use super::membership::{Absence, Join};
use super::message::{Answer, Down, Registration, Up};
use super::rules::Rules;
use crate::base::error::Error;

#[derive(Debug)]
pub enum Event {
    Report(Report),
    Tick,
    StatusWanted,
    /// The hub has welcomed this node, and sent its login key.
    Admitted(LinkId, Option<String>),
    /// Dialling goes on, and this is why it has not worked yet.
    DialFailed(String),
    /// The hub will never admit this node.
    Refused(Error),
    /// `None` when the link has closed.
    FromHub(LinkId, Option<Down>),
    /// Follows an `Endpoint::answer` that was a welcome.
    Joined(LinkId, Box<Join>),
    /// Why a node has not joined.
    Absent(NodeId, Absence),
    /// `None` when the link has closed.
    FromFollower(LinkId, Option<Up>),
}

pub struct Endpoint {
    follower: Follower,
    hub: Option<Hub>,
    /// The leader's follower reaches the hub over this link, which needs no connection.
    local_link: LinkId,
    local: Rc<dyn LocalNode>,
    actions: VecDeque<Action>,
}

impl Endpoint {
    pub fn new(now: Instant, rules: Rc<Rules>, me: Registration, local: Rc<dyn LocalNode>) -> Self {
        let link = LinkId { node: rules.hub, serial: 0 };
        let mut endpoint = Self {
            hub: (me.id == rules.hub).then(|| Hub::new(now, rules.clone(), local.clone())),
            follower: Follower::new(now, rules, me.id, local.clone()),
            local_link: link,
            local,
            actions: VecDeque::new(),
        };
        let counters = Counters::default();
        if endpoint.hub.is_some() {
            let join = Join { registration: me, counters, reached_at: None };
            endpoint.handle(now, Event::Joined(link, Box::new(join)));
            endpoint.handle(now, Event::Admitted(link, endpoint.local.login_key()));
        } else {
            endpoint.actions.push_back(Action::Dial(counters));
        }
        endpoint
    }

    /// What to tell a node that has shown that it is of this job. `proof` is the hub's own.
    pub fn answer(&self, node: NodeId, proof: Option<Vec<u8>>) -> Answer {
        if self.hub.as_ref().is_some_and(|hub| hub.nodes.has_room_for(node)) {
            return Answer::Welcome { proof, login_key: self.local.login_key() };
        }
        // If that other node is a dead container, the hub gives it up within the peer timeout.
        Answer::Refused { reason: "another node already has this node's rank".into(), retry: true }
    }

    pub fn handle(&mut self, now: Instant, event: Event) {
        let follower = &mut self.follower;
        match (event, &mut self.hub) {
            (Event::Report(report), _) => follower.report(now, report),
            (Event::Tick, hub) => {
                follower.tick(now);
                hub.iter_mut().for_each(|hub| hub.tick(now));
            }
            (Event::StatusWanted, Some(hub)) => {
                self.actions.push_back(Action::Statuses(Some(hub.statuses(now))));
            }
            (Event::StatusWanted, None) => follower.ask_for_statuses(),
            (Event::Admitted(link, login_key), _) => follower.admitted(now, link, login_key),
            (Event::DialFailed(why), _) => follower.dial_failed(why),
            (Event::Refused(error), _) => follower.refused(now, error),
            (Event::FromHub(link, message), _) => follower.receive(now, link, message),
            (Event::Joined(link, join), Some(hub)) => hub.admit(now, link, *join),
            (Event::Absent(node, why), Some(hub)) => hub.nodes.explain_absence(node, why),
            (Event::FromFollower(link, message), Some(hub)) => hub.receive(now, link, message),
            (Event::Joined(..) | Event::Absent(..) | Event::FromFollower(..), None) => {}
        }
        self.route(now);
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// The hub's link to a node. Only the leader has any.
    pub fn link_to(&self, node: NodeId) -> Option<LinkId> {
        Some(self.hub.as_ref()?.nodes.get(node)?.link)
    }

    pub fn waits_for_nodes(&self) -> bool {
        self.hub.as_ref().is_some_and(|hub| hub.nodes.any_missing())
    }

    /// After `Order::Exit`: whether other nodes may still need to hear the outcome from this one.
    pub fn is_needed(&self) -> bool {
        self.hub.as_ref().is_some_and(|hub| !hub.is_done())
    }

    /// Delivers what is sent on the local link, in order, and queues the rest for the transport.
    fn route(&mut self, now: Instant) {
        let Some(hub) = &mut self.hub else {
            return self.actions.append(&mut self.follower.actions);
        };
        let local = self.local_link;
        let follower = &mut self.follower;
        while let Some(action) = follower.actions.pop_front().or_else(|| hub.actions.pop_front()) {
            match action {
                Action::SendUp(link, message) => hub.receive(now, link, Some(message)),
                Action::Close(link) if link == local => hub.receive(now, link, None),
                Action::SendDown(mut links, message) if links.contains(&local) => {
                    links.retain(|&link| link != local);
                    follower.receive(now, local, Some(message.clone()));
                    self.actions.push_back(Action::SendDown(links, message));
                }
                other => self.actions.push_back(other),
            }
        }
    }
}
