//! The hub's ends of its links. A node that dials again takes its link up where it broke.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::action::Action;
use super::ids::{ConnectionId, LinkId};
use super::link::{Delivery, Link, Received};
use super::message::{Down, Frame, Up};
use super::rules::{Loss, Rules};

/// A kill and a reset look alike, and a killed node has to be noticed within a second.
const TICKS_TO_REDIAL: u32 = 6;

type Actions = VecDeque<Action>;

/// Each link, with the clock of the last pulse that came over it.
#[derive(Default)]
pub struct Downlinks(BTreeMap<LinkId, (Link<Down>, u64)>);

impl Downlinks {
    pub fn open(&mut self, now: Instant, link: LinkId) {
        self.0.insert(link, (Link::new(now, link.first_connection()), 0));
    }

    pub fn has(&self, link: LinkId) -> bool {
        self.0.contains_key(&link)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A connection may arrive after one that was dialled later.
    pub fn wants(&self, connection: ConnectionId) -> bool {
        let current = self.0.get(&connection.link).map(|(link, _)| link.connection);
        current.is_some_and(|current| current.number < connection.number)
    }

    /// Returns `Link::outage`.
    pub fn resume(
        &mut self,
        now: Instant,
        connection: ConnectionId,
        actions: &mut Actions,
    ) -> Option<Duration> {
        let (link, _) = self.0.get_mut(&connection.link)?;
        actions.push_back(Action::Close(link.connection));
        let again = link.switch(connection);
        actions.extend(again.into_iter().map(|frame| Action::SendDown(vec![connection], frame)));
        let outage = link.outage(now);
        link.receive(now, Received::<Up>::Part);
        outage
    }

    pub fn send(&mut self, to: &[LinkId], message: Arc<Down>, actions: &mut Actions) {
        let keep = |id| {
            let (link, _) = self.0.get_mut(id)?;
            link.keep(message.clone());
            Some(link.connection)
        };
        let connections = Vec::from_iter(to.iter().filter_map(keep));
        if !connections.is_empty() {
            actions.push_back(Action::SendDown(connections, Frame::Message(message)));
        }
    }

    /// The error is how the link has ended.
    pub fn receive(
        &mut self,
        now: Instant,
        connection: ConnectionId,
        received: Received<Up>,
    ) -> Result<Option<Up>, Loss> {
        let current = self.0.get_mut(&connection.link).filter(|it| it.0.connection == connection);
        let Some((link, clock)) = current else { return Ok(None) };
        match link.receive(now, received) {
            Some(Delivery::Message(message)) => return Ok(Some(message)),
            Some(Delivery::Clock(theirs)) => *clock = theirs,
            Some(Delivery::Bye) => return Err(Loss::Ended),
            None => {}
        }
        Ok(None)
    }

    /// Returns the links that are lost, each with how and since when.
    pub fn tick(
        &mut self,
        now: Instant,
        rules: &Rules,
        actions: &mut Actions,
    ) -> Vec<(LinkId, Loss, Instant)> {
        let mut lost = Vec::new();
        for (&id, (link, clock)) in &mut self.0 {
            link.tick();
            match link.loss(now, TICKS_TO_REDIAL, rules.silence_limit()) {
                Some((loss, since)) => lost.push((id, loss, since)),
                None => {
                    actions.push_back(Action::SendDown(vec![link.connection], link.pulse(*clock)));
                }
            }
        }
        lost
    }

    pub fn close(&mut self, id: LinkId, actions: &mut Actions) {
        if let Some((link, _)) = self.0.remove(&id) {
            actions.push_back(Action::SendDown(vec![link.connection], Frame::Bye));
            actions.push_back(Action::Close(link.connection));
        }
    }
}
