//! All of the protocol that runs on one node: its follower, and on the leader also the hub.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Instant;

use super::action::{Action, Event, LocalNode};
use super::follower::Follower;
use super::hub::Hub;
use super::ids::{Counters, LinkId, NodeId};
use super::membership::Join;
use super::message::{Answer, Registration};
use super::rules::Rules;

pub struct Endpoint {
    follower: Follower,
    hub: Option<Hub>,
    /// The leader's follower reaches the hub over this link, which needs no connection.
    local_link: LinkId,
    login_key: Option<String>,
    pub actions: VecDeque<Action>,
}

impl Endpoint {
    pub fn new(now: Instant, rules: Rc<Rules>, me: Registration, local: Rc<dyn LocalNode>) -> Self {
        let link = LinkId { node: rules.hub, serial: 0 };
        let mut endpoint = Self {
            hub: (me.id == rules.hub).then(|| Hub::new(now, rules.clone(), local.clone())),
            follower: Follower::new(now, rules, me.id, local.clone()),
            local_link: link,
            login_key: local.login_key(),
            actions: VecDeque::new(),
        };
        let counters = Counters::default();
        if endpoint.hub.is_some() {
            let join = Join { registration: me, counters, reached_at: None };
            endpoint.handle(now, Event::Joined(link, Box::new(join)));
            endpoint.handle(now, Event::Admitted(link, endpoint.login_key.clone()));
        } else {
            endpoint.actions.push_back(Action::Dial(counters));
        }
        endpoint
    }

    /// What to tell a node that has shown that it is of this job. `proof` is the hub's own.
    pub fn answer(&self, node: NodeId, proof: Option<Vec<u8>>) -> Answer {
        if self.hub.as_ref().is_some_and(|hub| hub.nodes.has_room_for(node)) {
            return Answer::Welcome { proof, login_key: self.login_key.clone() };
        }
        // If that other node is a dead container, the hub gives it up within the peer timeout.
        Answer::Refused { reason: "another node already has this node's rank".into(), retry: true }
    }

    pub fn handle(&mut self, now: Instant, event: Event) {
        match (event, &mut self.hub) {
            (Event::Tick, Some(hub)) => {
                self.follower.handle(now, Event::Tick);
                hub.tick(now);
            }
            (Event::StatusWanted, Some(hub)) => {
                self.actions.push_back(Action::Statuses(Some(hub.statuses(now))));
            }
            (Event::Joined(link, join), Some(hub)) => hub.admit(now, link, *join),
            (Event::Absent(node, why), Some(hub)) => hub.nodes.explain_absence(node, why),
            (Event::FromFollower(link, message), Some(hub)) => hub.receive(now, link, message),
            (event, _) => self.follower.handle(now, event),
        }
        self.route(now);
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
        let (local, follower) = (self.local_link, &mut self.follower);
        while let Some(action) = follower.actions.pop_front().or_else(|| hub.actions.pop_front()) {
            match action {
                Action::SendUp(link, message) => hub.receive(now, link, Some(message)),
                Action::Close(link) if link == local => hub.receive(now, link, None),
                Action::SendDown(mut links, message) if links.contains(&local) => {
                    links.retain(|&link| link != local);
                    follower.handle(now, Event::FromHub(local, Some(message.clone())));
                    self.actions.push_back(Action::SendDown(links, message));
                }
                other => self.actions.push_back(other),
            }
        }
    }
}
