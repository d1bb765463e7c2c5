//! Stands in for the transport, and for the network below it.

use std::sync::Arc;

use super::world::{Container, PEER_TIMEOUT_STEPS, Wire, World};
use crate::base::error::Error;
use crate::gang::protocol::action::{Action, Event};
use crate::gang::protocol::ids::LinkId;
use crate::gang::protocol::link::Received;
use crate::gang::protocol::membership::{Absence, Join};
use crate::gang::protocol::message::{Down, Frame};

const FOR_GOOD: [u32; 2] = [u32::MAX; 2];

pub fn as_received<T: Clone>(frame: &Frame<Arc<T>>) -> Received<T> {
    Received::Frame(match frame {
        Frame::Message(message) => Frame::Message((**message).clone()),
        &Frame::Replay { from } => Frame::Replay { from },
        &Frame::Pulse { received, clock, quiet_ticks } => {
            Frame::Pulse { received, clock, quiet_ticks }
        }
        Frame::Bye => Frame::Bye,
    })
}

impl World {
    fn is_cut(&self, node: usize) -> bool {
        self.step < self.nodes[node].cut_until.max(self.nodes[self.hub()].cut_until)
    }

    pub fn cut(&mut self, node: usize, steps: u32) {
        self.nodes[node].cut_until = self.step + steps;
        for until in self.nodes[node].wires.iter_mut().flat_map(|it| &mut it.1.blocked_until) {
            // A try that falls just after the cut arrives before any new connection does.
            let back_off = if self.rng.chance(0.2) { 0 } else { self.rng.steps(steps + 1) };
            *until = (*until).max(self.step + steps + back_off);
        }
    }

    /// One end or both get a reset, and whatever was on its way is lost.
    pub fn reset(&mut self, node: usize) {
        let (to_follower, to_leader) =
            [(true, true), (true, false), (false, true)][self.rng.below(3)];
        let Some((id, wire)) = self.nodes[node].wires.last_mut() else { return };
        if wire.welcome.is_some() || wire.blocked_until == FOR_GOOD {
            return;
        }
        (wire.up, wire.down, wire.blocked_until) =
            (Default::default(), Default::default(), FOR_GOOD);
        let (id, follower, leader) = (*id, wire.follower, wire.leader);
        let to_leader = to_leader && !wire.is_resuming;
        self.half_open.extend((!to_follower).then_some(id.link));
        if to_leader && self.serial(self.hub()) == Some(leader) {
            self.tell(self.hub(), Event::FromFollower(id, Received::Closed));
        }
        if to_follower && self.serial(node) == Some(follower) {
            self.tell(node, Event::FromHub(id, Received::Closed));
        }
    }

    pub fn blip(&mut self, node: usize) {
        let is_linked = self.nodes[node].wires.last().is_some_and(|it| it.1.welcome.is_none());
        if !is_linked || self.step < self.nodes[node].recovers_until {
            return;
        }
        let steps =
            if self.rng.chance(0.5) { 1 + self.rng.steps(PEER_TIMEOUT_STEPS - 1) } else { 0 };
        if steps > 0 {
            self.cut(node, steps)
        } else {
            self.reset(node)
        }
        self.nodes[node].recovers_until = self.step + steps + 8;
        self.events.insert("blips");
    }

    pub fn dial(&mut self, node: usize) {
        let Some(container) = self.nodes[node].container.as_ref().filter(|_| !self.is_cut(node))
        else {
            return;
        };
        let (hub, follower) = (self.hub(), container.local.container);
        if let Some(id) = container.has.redialling {
            let leader = container.leader();
            if self.serial(hub) == Some(leader) {
                assert!(container.endpoint.wants(id), "a redial outlived its purpose");
                let wire = Wire { follower, leader, is_resuming: true, ..Wire::default() };
                self.nodes[node].container.as_mut().unwrap().has.redialling = None;
                self.nodes[node].wires.push((id, wire));
                self.tell(node, Event::Reconnected(id));
            } else if self.serial(hub).is_some() && self.rng.chance(0.1) {
                self.tell(node, Event::HubReplaced(id));
            }
            return;
        }
        let Some(past) = container.has.dialling else { return };
        let registration = container.registration.clone();
        if let Some((_, wire)) = self.nodes[node].wires.last_mut()
            && wire.follower == follower
            && wire.welcome.is_some()
        {
            // The handshake is under way. If its wire is blocked, it times out sooner or later.
            if wire.blocked_until.iter().any(|&until| until > self.step) && self.rng.chance(0.1) {
                (wire.welcome, wire.is_closed_by_follower) = (None, true);
                wire.up.push_back(Received::Closed);
            }
            return;
        }
        let Some(leader) = &self.nodes[hub].container else { return };
        if let Some(reason) = leader.endpoint.obstacle_to(registration.id) {
            return self.tell(node, Event::DialFailed(reason.into()));
        }
        let leader = leader.local.container;
        if self.fails(1.0) {
            self.tell(hub, Event::Absent(registration.id, Absence::Refused("wrong token".into())));
            return self.tell(node, Event::Refused(Error::settings("wrong token")));
        }
        self.links += 1;
        let link = LinkId { node: registration.id, serial: self.links };
        let wire =
            Wire { follower, leader, welcome: Some(Some(leader.to_string())), ..Wire::default() };
        self.nodes[node].wires.push((link.first_connection(), wire));
        self.tell(
            hub,
            Event::Joined(link, Box::new(Join { registration, past, reached_at: None })),
        );
    }

    /// Delivers one frame each way on each of the node's wires, or `all` of them.
    pub fn deliver(&mut self, node: usize, all: bool) {
        let mut at = 0;
        while at < self.nodes[node].wires.len() && !self.is_cut(node) {
            let [up, down] = self.nodes[node].wires[at].1.blocked_until.map(|it| it <= self.step);
            while ((up && self.deliver_up(node, at)) | (down && self.deliver_down(node, at))) && all
            {
            }
            at += 1;
        }
        self.nodes[node]
            .wires
            .retain(|(_, it)| !(it.is_closed_by_follower && it.is_closed_by_leader));
    }

    fn deliver_up(&mut self, node: usize, at: usize) -> bool {
        let (hub, (id, wire)) = (self.hub(), &mut self.nodes[node].wires[at]);
        let Some(received) = wire.up.pop_front().filter(|_| !wire.is_closed_by_leader) else {
            return false;
        };
        let id = *id;
        if std::mem::take(&mut wire.is_resuming) {
            let endpoint = &self.nodes[hub].container.as_ref().unwrap().endpoint;
            let (is_wanted, is_known) = (endpoint.wants(id), endpoint.has_link(id.link));
            if !is_wanted {
                let wire = &mut self.nodes[node].wires[at].1;
                wire.down.extend((!is_known).then_some(Received::Frame(Frame::Bye)));
                wire.down.push_back(Received::Closed);
                wire.is_closed_by_leader = true;
                return true;
            }
            self.tell(hub, Event::Reconnected(id));
        }
        self.tell(hub, Event::FromFollower(id, received));
        true
    }

    fn deliver_down(&mut self, node: usize, at: usize) -> bool {
        let own = &mut self.nodes[node];
        let is_current = at + 1 == own.wires.len();
        let (id, wire) = &mut own.wires[at];
        let Some(container) = own.container.as_mut().filter(|_| !wire.is_closed_by_follower) else {
            return false;
        };
        let event = match wire.welcome.take() {
            Some(login_key) => {
                if container.has.dialling.take().is_some() {
                    container.has.link = Some((id.link, wire.leader));
                }
                Event::Admitted(id.link, login_key)
            }
            None => match wire.down.pop_front() {
                Some(received) => Event::FromHub(*id, received),
                None => return false,
            },
        };
        let link = id.link;
        let is_outcome =
            matches!(event, Event::FromHub(_, Received::Frame(Frame::Message(Down::Over(_)))));
        let was_linked = container.has.link.is_some_and(|it| it.0 == link) && is_current;
        self.told.extend((is_outcome && was_linked).then_some(link));
        self.tell(node, event);
        true
    }

    /// The kernel closes a dead container's connections, unless the whole machine has gone.
    pub fn hang_up(&mut self, serial: u32, silently: bool) {
        for (_, wire) in self.nodes.iter_mut().flat_map(|node| &mut node.wires) {
            if wire.leader == serial && !wire.is_closed_by_leader {
                wire.down.push_back(Received::Closed);
                wire.is_closed_by_leader = true;
            } else if wire.follower == serial && !wire.is_closed_by_follower {
                wire.up.push_back(Received::Closed);
                wire.is_closed_by_follower = true;
            } else {
                continue;
            }
            wire.blocked_until = if silently { FOR_GOOD } else { wire.blocked_until };
        }
    }

    pub fn tell(&mut self, node: usize, event: Event) {
        let Some(mut container) = self.nodes[node].container.take() else { return };
        container.endpoint.handle(self.now, event);
        while let Some(action) = container.endpoint.actions.pop_front() {
            self.perform(node, &mut container, action);
        }
        if container.has.has_exited && !container.endpoint.is_needed() {
            return self.hang_up(container.local.container, false);
        }
        self.nodes[node].container = Some(container);
    }

    fn perform(&mut self, node: usize, container: &mut Container, action: Action) {
        match action {
            Action::Order(order) => self.obey(node, container, order),
            Action::SendUp(id, frame) => {
                self.wire(id).into_iter().for_each(|wire| wire.up.push_back(as_received(&frame)));
            }
            Action::SendDown(ids, frame) => {
                if let Frame::Message(message) = &frame {
                    self.check_message(container, &ids, message);
                }
                for id in ids {
                    self.wire(id).into_iter().for_each(|it| it.down.push_back(as_received(&frame)));
                }
            }
            Action::Close(id) => {
                let is_leader = node == self.hub();
                let Some(wire) = self.wire(id) else { return };
                if is_leader {
                    wire.down.push_back(Received::Closed);
                    wire.is_closed_by_leader = true;
                } else {
                    wire.up.push_back(Received::Closed);
                    wire.is_closed_by_follower = true;
                }
            }
            Action::Dial(past) => container.has.dialling = Some(past),
            Action::Redial(id) => container.has.redialling = Some(id),
            Action::StopDialling => {
                (container.has.dialling, container.has.redialling) = (None, None)
            }
            Action::LookUp(hosts) => {
                for (id, host) in hosts {
                    assert_eq!(host, format!("n{}", id.0));
                    container.endpoint.handle(self.now, Event::Absent(id, Absence::Unresolved));
                }
            }
            Action::Statuses(all) => all.iter().for_each(|all| self.check_statuses(all)),
            Action::AttachShell(..) => unreachable!("nobody asked for a shell"),
        }
    }
}
