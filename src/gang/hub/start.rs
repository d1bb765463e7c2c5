//! Starts an attempt: the parameter servers first, and the other nodes once those listen.

use std::time::{Duration, Instant};

use humantime::format_duration;

use super::{Action, Hub, Occupant, Phase};
use crate::base::cluster::{Role, is_local_address, is_local_host};
use crate::gang::message::{Attendee, Down, Entrant};

impl Occupant {
    fn is_server(&self) -> bool {
        self.entrant.peer.member.role == Role::Ps
    }

    /// Whether it is a server that may yet listen.
    pub(super) fn opens(&self) -> bool {
        self.is_server() && !self.listening && !self.finished
    }
}

impl Hub {
    pub(super) fn start_servers(&mut self, now: Instant) {
        let attendees: Vec<_> = self.occupants().map(|occupant| self.attendee(occupant)).collect();
        self.attempt = self.occupants().map(|o| o.entrant.attempt).fold(self.attempt, u32::max);
        self.start(Occupant::is_server, &attendees);
        // A server that runs without a gang has nobody to hold back.
        let wait = if attendees.len() > 1 { self.rules.server_wait() } else { Duration::ZERO };
        self.enter(now, Phase::Opening { deadline: now + wait, attendees });
    }

    /// A server may use another port than the one that it was given, so a late one is no failure.
    pub(super) fn start_others(&mut self, attendees: Vec<Attendee>) {
        if let Some(late) = self.hold_up().filter(|_| attendees.len() > 1) {
            let limit = format_duration(self.rules.server_wait());
            let news = format!(
                "gave up {late} after {limit}, and starting the other nodes; \
                 if a server is only slow, raise --peer-timeout"
            );
            self.send(|_| true, Down::Waiting(news));
        }
        self.start(|occupant| !occupant.is_server(), &attendees);
        self.phase = Phase::Running;
    }

    fn start(&mut self, whom: fn(&Occupant) -> bool, attendees: &[Attendee]) {
        let mut seats = Vec::new();
        for occupant in self.seats.iter_mut().flatten().filter(|occupant| whom(occupant)) {
            (occupant.ready, occupant.running, occupant.idle) = (None, true, Duration::ZERO);
            (occupant.listening, occupant.finished) = (false, false);
            seats.push(occupant.entrant.seat);
        }
        if !seats.is_empty() {
            let message = Down::Start { attempt: self.attempt, attendees: attendees.to_vec() };
            self.actions.push(Action::Send { seats, message });
        }
    }

    /// A node as the others are to know it.
    fn attendee(&self, occupant: &Occupant) -> Attendee {
        let Entrant { seat, mut peer, hostname, .. } = occupant.entrant.clone();
        if seat == self.rules.hub {
            peer.address = self.own_address;
            let address = self.own_address.map(|address| address.to_string());
            peer.member.host = peer.member.host.or(address).or(Some(hostname.clone()));
        }
        // Loopback means the hub's machine, and some node knows that by another address.
        if let Some(outward) = self.own_address.filter(|&own| !is_local_address(own)) {
            peer.address = peer.address.filter(|&own| !is_local_address(own)).or(Some(outward));
            let host = peer.member.host.filter(|host| !is_local_host(host));
            peer.member.host = host.or(peer.address.map(|address| address.to_string()));
        }
        Attendee { seat, peer, hostname, login: occupant.ready.clone().unwrap_or_default() }
    }
}
