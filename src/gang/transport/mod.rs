//! Runs the protocol on a real clock and TLS connections. It decides only who is of this job.

mod admission;
mod connection;
mod dial;
mod inbox;
mod setup;
mod socket;

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, TcpListener};
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinSet, spawn_local};
use tokio::time::{Interval, MissedTickBehavior};

use self::admission::Admission;
use self::connection::Connection;
use self::dial::{attach_shell, dial, redial};
pub use self::inbox::Stream;
use self::inbox::{Asker, Inbox, Input, KnownHub, Task, spawn};
pub use self::setup::{Identity, JoinOptions};
pub use self::socket::{listen, loopback_of, only_address, resolve};
use super::protocol::action::{Action, Event, Order, Report};
use super::protocol::endpoint::Endpoint;
use super::protocol::ids::{ConnectionId, LinkId, NodeId};
use super::protocol::link::Received;
use super::protocol::membership::{Absence, Join};
use super::protocol::message::{
    Answer, Frame, MAX_DOWN_BYTES, MAX_UP_BYTES, Opening, PROTOCOL, Purpose, encode,
};
use super::protocol::rules::TICK;
use super::protocol::status::MemberStatus;
use crate::base::crypto::random_hex;
use crate::base::error::{Error, Result};

/// The tickets of lost links are dropped whenever this many more have been given out.
const TICKETS_A_SWEEP: u64 = 256;

/// How long a node has to dial in with a shell that it was asked for.
pub const SHELL_DEADLINE: Duration = Duration::from_secs(30);

pub enum News {
    Order(Order),
    /// The leader wants to run a command here, over this stream.
    Shell(Stream),
    /// This node has a new link to the hub, between these addresses.
    Admitted {
        own: IpAddr,
        hub: IpAddr,
    },
}

/// Asks for the status of every node, from outside the event loop.
pub struct StatusQuery(Inbox);

impl StatusQuery {
    /// `None` when this node has no link to the hub. The caller holds the deadline.
    pub async fn ask(&self) -> Option<Vec<MemberStatus>> {
        let (asker, answer) = oneshot::channel();
        self.0.send(Input::StatusWanted(asker)).await.ok()?;
        answer.await.ok()?
    }
}

pub struct Gang {
    setup: Rc<JoinOptions>,
    endpoint: Endpoint,
    connections: HashMap<ConnectionId, Connection>,
    /// Those that are writing their last frames.
    closing: JoinSet<()>,
    /// On the leader: the link that each ticket takes up again.
    tickets: HashMap<String, LinkId>,
    last_serial: u64,
    dialling: Option<Task>,
    hub: Option<KnownHub>,
    admission: Option<Task>,
    /// It has no task of its own, so the port is free as soon as this is dropped.
    awaited_port: Option<TcpListener>,
    looking_up: Option<Task>,
    /// Who waits for a shell, by ticket.
    shells: HashMap<String, oneshot::Sender<Stream>>,
    asker: Option<Asker>,
    inbox: Inbox,
    inputs: mpsc::Receiver<Input>,
    ticks: Interval,
    news: VecDeque<News>,
}

impl Gang {
    pub fn join(setup: JoinOptions) -> Result<Self> {
        let is_hub = setup.registration.id == setup.rules.hub;
        if !is_hub && setup.rules.listed[&setup.rules.hub].host.is_none() {
            return Err(Error::settings("the leader's address is unknown").hint("give --leader"));
        }
        let (rules, setup) = (Rc::new(setup.rules.clone()), Rc::new(setup));
        let (me, local) = (setup.registration.clone(), setup.local.clone());
        let (inbox, inputs) = mpsc::channel(256);
        let admit = |port| Admission::start(setup.clone(), port, inbox.clone());
        let mut gang = Self {
            admission: setup.port.filter(|_| is_hub).map(admit).transpose()?,
            endpoint: Endpoint::new(Instant::now(), rules, me, local),
            setup,
            connections: HashMap::new(),
            closing: JoinSet::new(),
            tickets: HashMap::new(),
            last_serial: 0,
            dialling: None,
            hub: None,
            awaited_port: None,
            looking_up: None,
            shells: HashMap::new(),
            asker: None,
            inbox,
            inputs,
            ticks: tokio::time::interval(TICK),
            news: VecDeque::new(),
        };
        gang.ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        gang.perform_actions();
        Ok(gang)
    }

    pub fn report(&mut self, report: Report) {
        self.handle(Event::Report(report));
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> News {
        loop {
            match self.news.pop_front() {
                Some(news) => return news,
                None => self.turn().await,
            }
        }
    }

    /// After `Order::Exit`: returns when no other node needs this one any more.
    pub async fn leave(&mut self) {
        while self.endpoint.is_needed() {
            self.turn().await;
        }
        self.hang_up().await;
    }

    /// Tells the other nodes that this one will not dial again, and lets go of every socket.
    pub async fn hang_up(&mut self) {
        self.endpoint.hang_up();
        self.perform_actions();
        self.connections.clear();
        (self.admission, self.awaited_port, self.dialling) = (None, None, None);
        while self.closing.join_next().await.is_some() {}
    }

    /// The address from which this node reached the hub.
    pub fn own_address(&self) -> Option<IpAddr> {
        Some(self.hub.as_ref()?.dialled_from)
    }

    pub fn status_query(&self) -> StatusQuery {
        StatusQuery(self.inbox.clone())
    }

    /// On the leader, asks a node to dial in with a shell. That takes a connection of its own, so
    /// that bulk output cannot delay a heartbeat.
    pub fn open_shell(&mut self, node: NodeId) -> Option<oneshot::Receiver<Stream>> {
        let ticket = random_hex().ok().filter(|_| self.endpoint.has_node(node))?;
        self.handle(Event::ShellWanted(node, ticket.clone()));
        let (sender, receiver) = oneshot::channel();
        self.shells.retain(|_, waiting| !waiting.is_closed());
        self.shells.insert(ticket, sender);
        Some(receiver)
    }

    async fn turn(&mut self) {
        tokio::select! {
            Some(input) = self.inputs.recv() => self.receive(input),
            _ = self.ticks.tick() => {
                self.handle(Event::Tick);
                self.answer_on_awaited_port();
            }
        }
    }

    /// A platform may wait for that port of the leader's ranks before it starts the other nodes.
    fn answer_on_awaited_port(&mut self) {
        let port = self.setup.awaited_port.filter(|_| self.endpoint.waits_for_nodes());
        // Whatever else holds the port answers on it just as well.
        let bind = || listen(None, port?).ok()?.into_std().ok();
        self.awaited_port = self.awaited_port.take().or_else(bind);
        self.awaited_port.iter().for_each(socket::reset_callers);
    }

    fn receive(&mut self, input: Input) {
        match input {
            Input::Event(event) => self.handle(event),
            Input::Confirmed(stream, join, proof) => self.answer(stream, join, proof),
            Input::Admitted(stream, hub, login_key) => {
                self.news
                    .push_back(News::Admitted { own: hub.dialled_from, hub: hub.address.ip() });
                self.hub = Some(hub);
                let link = self.new_link(self.setup.registration.id);
                self.open(link.first_connection(), stream, MAX_DOWN_BYTES, Event::FromHub);
                self.handle(Event::Admitted(link, login_key));
            }
            Input::Redialled(stream, id) => {
                // The old connection may have come to life meanwhile.
                let Some(hub) = self.hub.as_ref().filter(|_| self.endpoint.wants(id)) else {
                    return;
                };
                let purpose = Purpose::Resume { ticket: hub.ticket.clone(), connection: id.number };
                self.open(id, stream, MAX_DOWN_BYTES, Event::FromHub);
                self.send(&[id], encode(&Opening { protocol: PROTOCOL, purpose }));
                self.handle(Event::Reconnected(id));
            }
            Input::Resumed(stream, ticket, number) => self.resume(stream, &ticket, number),
            // Whoever asked for the shell may have gone since.
            Input::ShellArrived(stream, ticket) => {
                drop(self.shells.remove(&ticket).map(|waiting| waiting.send(stream)));
            }
            Input::ShellAttached(stream) => self.news.push_back(News::Shell(stream)),
            Input::StatusWanted(asker) => {
                self.asker = Some(asker);
                self.handle(Event::StatusWanted);
            }
        }
    }

    fn answer(&mut self, stream: Stream, join: Box<Join>, proof: Option<Vec<u8>>) {
        let node = join.registration.id;
        if let Some(reason) = self.endpoint.obstacle_to(node) {
            return turn_away(stream, Answer::Refused { reason: reason.into(), retry: true });
        }
        // With no random bytes to be had, the node is hung up on and dials again.
        let Ok(ticket) = random_hex() else { return };
        let link = self.new_link(node);
        if link.serial.is_multiple_of(TICKETS_A_SWEEP) {
            self.tickets.retain(|_, &mut link| self.endpoint.has_link(link));
        }
        self.tickets.insert(ticket.clone(), link);
        self.open(link.first_connection(), stream, MAX_UP_BYTES, Event::FromFollower);
        let welcome = Answer::Welcome { proof, login_key: self.setup.local.login_key(), ticket };
        self.send(&[link.first_connection()], encode(&welcome));
        self.handle(Event::Joined(link, join));
    }

    fn resume(&mut self, stream: Stream, ticket: &str, number: u64) {
        let link = self.tickets.get(ticket).filter(|&&link| self.endpoint.has_link(link));
        match link.map(|&link| ConnectionId { link, number }) {
            None => turn_away(stream, Frame::<()>::Bye),
            Some(id) if self.endpoint.wants(id) => {
                self.open(id, stream, MAX_UP_BYTES, Event::FromFollower);
                self.handle(Event::Reconnected(id));
            }
            Some(_) => {}
        }
    }

    fn new_link(&mut self, node: NodeId) -> LinkId {
        self.last_serial += 1;
        LinkId { node, serial: self.last_serial }
    }

    fn open<T: DeserializeOwned + 'static>(
        &mut self,
        id: ConnectionId,
        stream: Stream,
        limit: usize,
        event: fn(ConnectionId, Received<T>) -> Event,
    ) {
        let wrap = move |received| event(id, received);
        self.connections.insert(id, Connection::open(stream, limit, self.inbox.clone(), wrap));
    }

    fn handle(&mut self, event: Event) {
        self.endpoint.handle(Instant::now(), event);
        self.perform_actions();
        // A rank may need the port. None starts while a node is missing, or before this returns.
        self.awaited_port.take_if(|_| !self.endpoint.waits_for_nodes());
    }

    fn perform_actions(&mut self) {
        while let Some(action) = self.endpoint.actions.pop_front() {
            match action {
                Action::Order(order) => self.news.push_back(News::Order(order)),
                Action::SendUp(id, frame) => self.send(&[id], encode(&frame)),
                Action::SendDown(ids, frame) => self.send(&ids, encode(&frame)),
                Action::Close(id) => {
                    while self.closing.try_join_next().is_some() {}
                    let closing = self.connections.remove(&id).map(Connection::close);
                    closing.into_iter().for_each(|closing| drop(self.closing.spawn_local(closing)));
                }
                Action::Dial(past) => {
                    self.dialling = Some(spawn(dial(self.setup.clone(), past, self.inbox.clone())));
                }
                Action::Redial(id) => {
                    let redial =
                        |hub| spawn(redial(self.setup.clone(), hub, id, self.inbox.clone()));
                    self.dialling = self.hub.clone().map(redial);
                }
                Action::StopDialling => self.dialling = None,
                Action::LookUp(hosts) => {
                    // A slow name server must not make look-ups pile up.
                    self.looking_up.take_if(|task| task.is_finished());
                    let start = || spawn(look_up(hosts, self.inbox.clone()));
                    self.looking_up.get_or_insert_with(start);
                }
                Action::AttachShell(ticket) => {
                    let attach = |hub| spawn_local(attach_shell(hub, ticket, self.inbox.clone()));
                    drop(self.hub.clone().map(attach));
                }
                // The asker may have given up.
                Action::Statuses(all) => drop(self.asker.take().map(|asker| asker.send(all))),
            }
        }
    }

    fn send(&self, ids: &[ConnectionId], frame: Vec<u8>) {
        let (frame, connections) = (Bytes::from(frame), &self.connections);
        ids.iter().filter_map(|id| connections.get(id)).for_each(|it| it.send(frame.clone()));
    }
}

fn turn_away(mut stream: Stream, last_word: impl serde::Serialize + 'static) {
    // It fits any socket's buffer, and the caller may have gone.
    drop(spawn_local(async move { connection::write(&mut stream, &last_word).await }));
}

async fn look_up(hosts: Vec<(NodeId, String)>, inbox: Inbox) {
    let look_ups = hosts.iter().map(async |(node, host)| {
        let why = resolve(host, 0).await.map_or(Absence::Unresolved, |_| Absence::NotConnected);
        inbox.send(Input::Event(Event::Absent(*node, why))).await
    });
    futures::future::join_all(look_ups).await;
}
