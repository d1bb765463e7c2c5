//! Runs the protocol on a real clock and TLS connections. It decides only who is of this job.

mod admission;
mod dial;
mod inbox;
mod link;
mod setup;
mod socket;
mod tls;

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, TcpListener};
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;
use tokio::time::{Interval, MissedTickBehavior};

use self::admission::Admission;
use self::dial::{attach_shell, dial};
pub use self::inbox::Stream;
use self::inbox::{Asker, Inbox, Input, KnownHub, Task, spawn};
use self::link::Link;
pub use self::setup::{Identity, JoinOptions};
pub use self::socket::{listen, loopback_of, resolve};
use super::protocol::action::{Action, Event, Order, Report};
use super::protocol::endpoint::Endpoint;
use super::protocol::ids::{LinkId, NodeId};
use super::protocol::membership::{Absence, Join};
use super::protocol::message::{Answer, Down, MAX_DOWN_BYTES, MAX_UP_BYTES, encode};
use super::protocol::status::MemberStatus;
use crate::base::crypto::random_hex;
use crate::base::error::{Error, Result};

/// The resolution of every gang timeout.
const TICK: Duration = Duration::from_millis(100);

/// How long a node has to dial in with a shell that it was asked for.
pub const SHELL_DEADLINE: Duration = Duration::from_secs(30);

pub enum News {
    Order(Order),
    /// The leader wants to run a command here, over this stream.
    Shell(Stream),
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
    links: HashMap<LinkId, Link>,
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
            links: HashMap::new(),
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
        self.links.clear();
        (self.admission, self.awaited_port) = (None, None);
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
        let (link, ticket) = (self.links.get(&self.endpoint.link_to(node)?)?, random_hex().ok()?);
        link.send(encode(&Down::OpenShell(ticket.clone())).into());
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
                self.hub = Some(hub);
                let id = self.setup.registration.id;
                let link = self.open_link(id, stream, MAX_DOWN_BYTES, Event::FromHub);
                self.handle(Event::Admitted(link, login_key));
            }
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

    fn answer(&mut self, mut stream: Stream, join: Box<Join>, proof: Option<Vec<u8>>) {
        let answer = self.endpoint.answer(join.registration.id, proof);
        if matches!(answer, Answer::Refused { .. }) {
            return drop(spawn_local(async move { link::write(&mut stream, &answer).await }));
        }
        let link = self.open_link(join.registration.id, stream, MAX_UP_BYTES, Event::FromFollower);
        self.send(&[link], encode(&answer));
        self.handle(Event::Joined(link, join));
    }

    fn open_link<T: DeserializeOwned + 'static>(
        &mut self,
        node: NodeId,
        stream: Stream,
        limit: usize,
        event: fn(LinkId, Option<T>) -> Event,
    ) -> LinkId {
        self.last_serial += 1;
        let (id, inbox) = (LinkId { node, serial: self.last_serial }, self.inbox.clone());
        self.links.insert(id, Link::open(stream, limit, inbox, move |message| event(id, message)));
        id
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
                Action::SendUp(link, message) => self.send(&[link], encode(&message)),
                Action::SendDown(links, message) => self.send(&links, encode(&message)),
                Action::Close(link) => drop(self.links.remove(&link)),
                Action::Dial(counters) => {
                    let dial = dial(self.setup.clone(), counters, self.inbox.clone());
                    self.dialling = Some(spawn(dial));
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

    fn send(&self, links: &[LinkId], frame: Vec<u8>) {
        let frame = Bytes::from(frame);
        links.iter().filter_map(|id| self.links.get(id)).for_each(|link| link.send(frame.clone()));
    }
}

async fn look_up(hosts: Vec<(NodeId, String)>, inbox: Inbox) {
    let look_ups = hosts.iter().map(async |(node, host)| {
        let why = resolve(host, 0).await.map_or(Absence::Unresolved, |_| Absence::NotConnected);
        inbox.send(Input::Event(Event::Absent(*node, why))).await
    });
    futures::future::join_all(look_ups).await;
}
