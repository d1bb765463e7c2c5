//! A node's end of its link to the hub: it sends pulses, and dials again when the link breaks.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::action::{Action, Order};
use super::ids::ConnectionId;
use super::link::{Delivery, Link, NOTABLE_OUTAGE, Received};
use super::message::{Down, Frame, Up};
use super::rules::{Loss, Rules, tenths};

const TICKS_A_PULSE: u32 = 2;
/// The hub pulses at every tick. It may have seen a reset that this end has not, and then waits
/// only for a moment.
const TICKS_BEFORE_REDIAL: u32 = 3;
/// After a cut, TCP may bring the hub's frames long before it tries this node's again.
const TICKS_UNHEARD: u32 = TICKS_A_PULSE + TICKS_BEFORE_REDIAL;
/// One less than the hub waits, so that this node's ranks end before their successors start.
const TICKS_TO_REDIAL: u32 = 5;

type Actions = VecDeque<Action>;

pub struct Uplink {
    link: Link<Up>,
    opened: Instant,
    /// When this node sent the latest pulse that the hub is known to have heard.
    confirmed: Instant,
    ticks: u32,
    /// The connection on which the hub has last said that it does not hear this node.
    one_way: Option<ConnectionId>,
    /// The connection that is being dialled.
    wanted: Option<ConnectionId>,
    /// They stay open until the newest is heard, or the hub would take their end for this node's.
    superseded: Vec<ConnectionId>,
}

impl Uplink {
    pub fn new(now: Instant, connection: ConnectionId) -> Self {
        Self {
            link: Link::new(now, connection),
            opened: now,
            confirmed: now,
            ticks: 0,
            one_way: None,
            wanted: None,
            superseded: Vec::new(),
        }
    }

    pub fn wants(&self, connection: ConnectionId) -> bool {
        self.wanted == Some(connection)
    }

    pub fn heard(&self) -> Instant {
        self.link.heard
    }

    pub fn send(&mut self, message: Up, actions: &mut Actions) {
        let message = Arc::new(message);
        self.link.keep(message.clone());
        actions.push_back(Action::SendUp(self.link.connection, Frame::Message(message)));
    }

    /// The error is how the link has ended.
    pub fn receive(
        &mut self,
        now: Instant,
        connection: ConnectionId,
        received: Received<Down>,
        actions: &mut Actions,
    ) -> Result<Option<Down>, Loss> {
        if connection != self.link.connection {
            return Ok(None);
        }
        match &received {
            Received::Closed => self.redial(actions),
            Received::Frame(Frame::Bye) => {}
            Received::Frame(Frame::Pulse { quiet_ticks: TICKS_UNHEARD.., .. }) => {
                self.one_way = Some(connection);
            }
            // Only a pulse tells whether the hub hears this node again.
            Received::Frame(Frame::Message(_)) | Received::Part if self.is_one_way() => {}
            _ => self.settle(now, actions),
        }
        match self.link.receive(now, received) {
            Some(Delivery::Message(message)) => return Ok(Some(message)),
            Some(Delivery::Clock(millis)) => {
                let sent = self.opened + Duration::from_millis(millis).min(now - self.opened);
                self.confirmed = self.confirmed.max(sent);
            }
            Some(Delivery::Bye) => return Err(Loss::Ended),
            None => {}
        }
        Ok(None)
    }

    pub fn redialled(&mut self, now: Instant, connection: ConnectionId, actions: &mut Actions) {
        self.wanted = None;
        self.superseded.push(self.link.connection);
        let again = self.link.switch(connection);
        actions.extend(again.into_iter().map(|frame| Action::SendUp(connection, frame)));
        self.pulse(now, actions);
    }

    pub fn tick(&mut self, now: Instant, actions: &mut Actions) {
        self.link.tick();
        self.ticks = self.ticks.wrapping_add(1);
        if self.ticks.is_multiple_of(TICKS_A_PULSE) {
            self.pulse(now, actions);
        }
        if self.link.quiet_ticks >= TICKS_BEFORE_REDIAL || self.is_one_way() {
            self.redial(actions);
        }
    }

    /// With `is_leased`, it is not enough to hear the hub: the hub must hear this node too. So this
    /// node gives up no later than the hub gives it up, however late the frames are.
    pub fn loss(&self, now: Instant, rules: &Rules, is_leased: bool) -> Option<(Loss, Instant)> {
        let limit = rules.silence_limit();
        let has_expired = is_leased && now >= self.confirmed + limit;
        let expiry = has_expired.then_some((Loss::Silent, self.confirmed));
        self.link.loss(now, TICKS_TO_REDIAL, limit).or(expiry)
    }

    pub fn close(self, actions: &mut Actions) {
        actions.extend(self.wanted.map(|_| Action::StopDialling));
        actions.push_back(Action::SendUp(self.link.connection, Frame::Bye));
        let all = [self.link.connection].into_iter().chain(self.superseded);
        actions.extend(all.map(Action::Close));
    }

    fn pulse(&self, now: Instant, actions: &mut Actions) {
        let pulse = self.link.pulse((now - self.opened).as_millis() as u64);
        actions.push_back(Action::SendUp(self.link.connection, pulse));
    }

    fn is_one_way(&self) -> bool {
        self.one_way == Some(self.link.connection)
    }

    fn redial(&mut self, actions: &mut Actions) {
        let next = self.link.connection.next();
        if self.wanted.replace(next).is_none() {
            actions.push_back(Action::Redial(next));
        }
    }

    /// The current connection works both ways.
    fn settle(&mut self, now: Instant, actions: &mut Actions) {
        actions.extend(self.wanted.take().map(|_| Action::StopDialling));
        let unheard = self.one_way.take().map(|_| now - self.confirmed);
        let outage = unheard.filter(|&it| it >= NOTABLE_OUTAGE).or(self.link.outage(now));
        if let Some(outage) = outage.filter(|_| !self.superseded.is_empty()) {
            let news = format!("the link to the leader is back after {}", tenths(outage));
            actions.push_back(Action::Order(Order::Say(news)));
        }
        actions.extend(self.superseded.drain(..).map(Action::Close));
    }
}
