//! A node's dealings with the leader: it says where it stands, and hears whom to read from.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::watch;

use super::lines::{Lines, News};
use super::messages::{Card, LineId, Note, Place};
use super::pins::{Pins, Referee};
use crate::data::notes::PeerEvent;

/// The two ends of a node's link to the leader. On the leader both are loopback addresses.
#[derive(Clone, Copy)]
pub struct Route {
    pub own: IpAddr,
    pub leader: IpAddr,
}

impl Route {
    pub fn to(&self, card: &Card) -> SocketAddr {
        let is_leaders = card.address.ip().is_loopback() && !self.leader.is_loopback();
        if is_leaders { (self.leader, card.address.port()).into() } else { card.address }
    }
}

pub struct Exchange {
    leader: usize,
    post: UnboundedSender<(usize, String)>,
    /// `None` until this node is admitted.
    pub route: Option<Route>,
    /// An unspecified address is filled in from the route.
    pub card: Option<Card>,
    /// The lines that this node stands in. While it fetches, with where its place goes.
    standing: HashMap<LineId, Option<watch::Sender<Option<Place>>>>,
    pins: Pins,
    /// Only the leader uses these two.
    lines: Lines,
    referee: Referee,
}

impl Exchange {
    pub fn new(leader: usize, referee: Referee, post: UnboundedSender<(usize, String)>) -> Self {
        let (standing, pins, lines) = Default::default();
        Self { leader, post, route: None, card: None, standing, pins, lines, referee }
    }

    /// The leader may be a new one, or have dropped this node from its lines.
    pub fn admitted(&mut self, route: Route) {
        self.route = Some(route);
        self.standing.keys().for_each(|&line| self.announce(line));
        self.send(self.leader, &self.pins.note());
    }

    pub fn propose(&mut self, name: &str, revision: String) -> watch::Receiver<Option<String>> {
        let agreed = self.pins.propose(name, revision);
        self.send(self.leader, &self.pins.note());
        agreed
    }

    /// For a leader that no other node has joined.
    pub fn decide_alone(&mut self) {
        let answers = self.referee.stop_waiting(self.leader);
        answers.iter().for_each(|(node, answer)| self.send(*node, answer));
    }

    pub fn begin_fetching(&mut self, line: LineId) -> watch::Receiver<Option<Place>> {
        let (sender, receiver) = watch::channel(None);
        self.standing.insert(line, Some(sender));
        self.announce(line);
        receiver
    }

    pub fn end_fetching(&mut self, line: LineId) {
        self.standing.insert(line, None);
        self.announce(line);
    }

    pub fn hold(&mut self, line: LineId) {
        if !self.standing.contains_key(&line) {
            self.end_fetching(line);
        }
    }

    pub fn complain(&self, line: LineId, of: usize) {
        self.send(self.leader, &Note::Complain { line, of });
    }

    fn announce(&self, line: LineId) {
        let Some((route, mut card)) = self.route.zip(self.card.clone()) else { return };
        if card.address.ip().is_unspecified() {
            card.address.set_ip(route.own);
        }
        let is_fetching = self.standing.get(&line).is_some_and(Option::is_some);
        self.send(self.leader, &Note::Stand { line, card, is_fetching });
    }

    pub fn hear(&mut self, event: &PeerEvent) {
        let news = match event {
            PeerEvent::Left(node) => self.lines.leave(*node),
            PeerEvent::Piece { from, text } => match serde_json::from_str(text) {
                Ok(note) => self.heed(*from, note),
                Err(_) => return,
            },
        };
        for (node, line, place) in news {
            self.send(node, &Note::Placed { line, place });
        }
    }

    fn heed(&mut self, from: usize, note: Note) -> News {
        match note {
            Note::Stand { line, card, is_fetching } => {
                return self.lines.stand(line, Card { node: from, ..card }, is_fetching);
            }
            Note::Complain { line, of } => return self.lines.complain(line, from, of),
            Note::Placed { line, place } => {
                if let Some(Some(fetching)) = self.standing.get(&line) {
                    fetching.send_replace(Some(place));
                }
            }
            Note::Propose { in_use, wanted } => {
                let answers = self.referee.hear((from, self.leader), in_use, wanted);
                answers.iter().for_each(|(node, answer)| self.send(*node, answer));
            }
            Note::Agreed { name, revision } => self.pins.agree(&name, revision),
        }
        News::new()
    }

    fn send(&self, to: usize, note: &Note) {
        // Nobody listens once the node is leaving.
        let _ = self.post.send((to, serde_json::to_string(note).unwrap_or_default()));
    }
}
