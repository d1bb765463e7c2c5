//! Connects the hub's state machine to the network, on the node that holds it.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use super::hub::{Action, Event, Hub};
use super::message::{self, Answer, Down, MAX_UP_BYTES};
use super::net::admission::{Arrival, Door};
use super::net::awaited_port::AwaitedPort;
use super::net::{self, Link, Stream};
use super::rules::Rules;
use super::status::{NodeStatus, SeatStatus};
use super::{Identity, Input};
use crate::base::cluster::{is_local_address, is_local_host};
use crate::base::crypto::random_hex;
use crate::base::error::{Error, Result};

/// How often the names of missing nodes are looked up, to say why they are missing.
const DIAGNOSIS_INTERVAL: Duration = Duration::from_secs(2);
const FIRST_DIAGNOSIS: Duration = Duration::from_millis(500);
const DIAGNOSED_AT_ONCE: usize = 5;

pub struct Hosting {
    pub hub: Hub,
    identity: Rc<Identity>,
    own_seat: usize,
    login_key: Option<String>,
    inbox: mpsc::Sender<Input>,
    /// Each link has a serial number, so that news from a seat's earlier link is ignored.
    links: HashMap<usize, (u64, Link)>,
    serial: u64,
    statuses: HashMap<usize, (Instant, NodeStatus)>,
    shells: HashMap<String, oneshot::Sender<Stream>>,
    /// Seats with a better reason for their absence than a look-up would give.
    refused: HashSet<usize>,
    next_diagnosis: Instant,
    diagnosis: Option<AbortOnDropHandle<()>>,
    awaited_port: Option<AwaitedPort>,
    _door: Option<AbortOnDropHandle<()>>,
}

impl Hosting {
    /// Without a port the gang is this node alone.
    pub fn open(
        rules: Rules,
        identity: Rc<Identity>,
        port: Option<u16>,
        awaited_port: Option<u16>,
        login_key: Option<String>,
        inbox: mpsc::Sender<Input>,
    ) -> Result<Self> {
        let door = port.map(|port| {
            make_room_for(rules.members.len());
            // A node that is not listed may be anywhere, whatever the hub was told to call itself.
            let mut hosts = rules.members.iter().filter(|m| m.joins).map(|m| m.host.as_deref());
            let all_here = hosts.all(|host| host.is_some_and(is_local_host));
            let only =
                net::loopback_of(rules.members[rules.hub].host.as_deref()).filter(|_| all_here);
            let listener = net::listen(only, port).map_err(|error| {
                Error::infrastructure(format!("cannot listen on the control port {port}: {error}"))
                    .hint("if another job shares this network, give each its own --gang-port")
            })?;
            let serve = Door::new(identity.clone(), rules.members[rules.hub].role)?
                .serve(listener, inbox.clone());
            Ok(AbortOnDropHandle::new(tokio::task::spawn_local(serve)))
        });
        Ok(Self {
            _door: door.transpose()?,
            awaited_port: awaited_port.map(AwaitedPort::new),
            own_seat: rules.hub,
            hub: Hub::new(rules, Instant::now()),
            identity,
            login_key,
            inbox,
            links: HashMap::new(),
            serial: 0,
            statuses: HashMap::new(),
            shells: HashMap::new(),
            refused: HashSet::new(),
            next_diagnosis: Instant::now() + FIRST_DIAGNOSIS,
            diagnosis: None,
        })
    }

    /// Returns what the hub says to its own node.
    pub fn handle(&mut self, event: Event) -> Vec<Down> {
        let is_tick = matches!(event, Event::Tick);
        match event {
            Event::Tick => self.diagnose_absences(),
            Event::Closed { seat } => drop(self.links.remove(&seat)),
            _ => {}
        }
        let mut for_own_node = Vec::new();
        for action in self.hub.handle(Instant::now(), event) {
            match action {
                Action::HangUp { seat } => drop(self.links.remove(&seat)),
                Action::Send { seats, message } => {
                    let frame = Bytes::from(message::encode(&message));
                    let links = seats.iter().filter_map(|seat| self.links.get(seat));
                    links.for_each(|(_, link)| link.send(frame.clone()));
                    for_own_node.extend(seats.contains(&self.own_seat).then_some(message));
                }
            }
        }
        // No rank runs while a node is awaited, and this returns before any is started.
        match &mut self.awaited_port {
            Some(port) if self.hub.awaited_seats().next().is_none() => port.close(),
            Some(port) if is_tick => port.answer(),
            _ => {}
        }
        for_own_node
    }

    pub fn note_status(&mut self, seat: usize, status: NodeStatus) {
        self.statuses.insert(seat, (Instant::now(), status));
    }

    pub fn roll(&self, own: NodeStatus) -> Vec<SeatStatus> {
        let own = (Instant::now(), own);
        let seats = (0..self.identity.members.len()).filter(|&seat| self.hub.member(seat).joins);
        let describe = |seat| {
            let (member, absent) = (self.hub.member(seat), self.hub.absence(seat));
            let heard = if seat == self.own_seat { Some(&own) } else { self.statuses.get(&seat) };
            let heard = heard.filter(|_| absent.is_none());
            SeatStatus {
                host: member.label(),
                role: member.role,
                index: member.index,
                absent: absent.map(String::from),
                seconds_since_heard: heard.map(|(at, _)| at.elapsed().as_secs()),
                state: heard.map(|(_, status)| status.clone()),
            }
        };
        seats.map(describe).collect()
    }

    pub fn send_roll(&self, seat: usize, own: NodeStatus) {
        if let Some((_, link)) = self.links.get(&seat) {
            link.send(message::encode(&Down::Roll(self.roll(own))));
        }
    }

    pub fn is_current(&self, seat: usize, serial: u64) -> bool {
        self.links.get(&seat).is_some_and(|(current, _)| *current == serial)
    }

    pub fn receive(&mut self, arrival: Arrival) -> Option<Event> {
        match arrival {
            Arrival::Node { entrant, mut stream, .. } if !self.hub.is_vacant(entrant.seat) => {
                // If its holder is a dead container's, the seat is free within the peer timeout.
                let reason = "another node already has this node's rank".to_owned();
                tokio::task::spawn_local(async move {
                    net::write(&mut stream, &Answer::Refused { reason, retry: true }).await
                });
                None
            }
            Arrival::Node { entrant, stream, proof } => {
                self.serial += 1;
                let (seat, serial) = (entrant.seat, self.serial);
                let reached_at = reached_at(&stream, entrant.peer.address);
                let wrap = move |message| Input::FromMember { seat, serial, message };
                let link = Link::open(stream, MAX_UP_BYTES, self.inbox.clone(), wrap);
                link.send(message::encode(&Answer::Welcome {
                    proof,
                    login_key: self.login_key.clone(),
                }));
                self.links.insert(seat, (serial, link));
                Some(Event::Joined { entrant, reached_at })
            }
            Arrival::Shell { ticket, stream } => {
                // Whoever asked for the shell may have gone since.
                let _ = self.shells.remove(&ticket)?.send(stream);
                None
            }
            Arrival::Refused { seat, why } => {
                self.refused.extend(self.hub.is_vacant(seat).then_some(seat));
                Some(Event::Diagnosed { seat, why })
            }
        }
    }

    pub fn looked_up(&self, seat: usize, why: &str) -> Option<Event> {
        (!self.refused.contains(&seat)).then(|| Event::Diagnosed { seat, why: why.to_owned() })
    }

    /// Asks a node to dial in with a shell, on a connection of its own so that bulk output cannot
    /// delay a heartbeat.
    pub fn open_shell(&mut self, seat: usize) -> oneshot::Receiver<Stream> {
        let (sender, receiver) = oneshot::channel();
        if let (Some((_, link)), Ok(ticket)) = (self.links.get(&seat), random_hex()) {
            link.send(message::encode(&Down::OpenShell { ticket: ticket.clone() }));
            self.shells.retain(|_, waiting| !waiting.is_closed());
            self.shells.insert(ticket, sender);
        }
        receiver
    }

    fn diagnose_absences(&mut self) {
        let busy = self.diagnosis.as_ref().is_some_and(|task| !task.is_finished());
        if busy || Instant::now() < self.next_diagnosis {
            return;
        }
        self.next_diagnosis = Instant::now() + DIAGNOSIS_INTERVAL;
        let mut missing: Vec<_> = (self.hub.awaited_seats())
            .filter_map(|seat| Some((seat, self.identity.members[seat].host.clone()?)))
            .collect();
        missing.sort();
        let look_ups = missing.into_iter().take(DIAGNOSED_AT_ONCE).map(|(seat, host)| {
            let inbox = self.inbox.clone();
            async move {
                let why = match net::resolve(&host, 0).await {
                    Some(_) => "has not connected",
                    None => "its name does not resolve",
                };
                let _ = inbox.send(Input::LookedUp { seat, why }).await;
            }
        });
        let look_ups = futures::future::join_all(look_ups);
        self.diagnosis = Some(AbortOnDropHandle::new(tokio::task::spawn_local(async {
            look_ups.await;
        })));
    }
}

/// The hub's address as a node at `peer` knows it. A sidecar may hand the link over on loopback.
fn reached_at(stream: &Stream, peer: Option<IpAddr>) -> Option<IpAddr> {
    let own = stream.get_ref().0.local_addr().ok()?.ip().to_canonical();
    let elsewhere = peer.filter(|&peer| is_local_address(own) && !is_local_address(peer));
    Some(elsewhere.and_then(net::address_towards).unwrap_or(own))
}

/// Each seat costs a link, a call back and a shell, which outgrows the usual soft limit of 1024.
fn make_room_for(seats: usize) {
    let wanted = seats as u64 * 4 + 512;
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE)
        && soft < wanted
    {
        // If it fails, so will a later `accept`, and the missing nodes are then named.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, wanted.min(hard), hard);
    }
}
