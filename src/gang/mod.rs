//! The control channel that makes a job start and end on all nodes together.
//!
//! `hub` and `member` are state machines with no sockets or clocks; this file and `hosting` feed
//! them from `net`. Every node has a member, and one node also has the hub.

mod hosting;
mod hub;
mod member;
mod message;
mod net;
mod roll_call;
mod rules;
#[cfg(test)]
mod simulation;
mod status;

use std::collections::VecDeque;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;
use tokio::time::{Interval, MissedTickBehavior};
use tokio_util::task::AbortOnDropHandle;

use self::hosting::Hosting;
use self::member::Member;
pub use self::member::{Order, Report};
pub use self::message::{Attendee, Entrant, Login, Sshd, Uploaders};
use self::message::{Down, MAX_DOWN_BYTES, Up};
use self::net::admission::Arrival;
use self::net::dial::{Dialler, KnownHub, Progress};
use self::net::{Inbound, Link};
pub use self::net::{Stream, listen, loopback_of, resolve};
use self::roll_call::Asker;
pub use self::roll_call::RollCall;
pub use self::rules::Rules;
pub use self::status::{NodeStatus, ProcessStatus, SeatStatus, Transfer};
use crate::base::cluster;
use crate::base::error::{Error, Result};
use crate::base::secret::Secret;

/// The resolution of every gang timeout.
const TICK: Duration = Duration::from_millis(100);

/// How long a node has to dial in with a shell that it was asked for.
pub const SHELL_DEADLINE: Duration = Duration::from_secs(30);

/// What two nodes compare to know that they are of one job.
pub struct Identity {
    pub job_id: Option<String>,
    pub shape: String,
    /// The command's program and script; empty where they cannot be told.
    pub program: Vec<String>,
    pub members: Vec<cluster::Member>,
    pub token: Option<Secret>,
    pub trust_network: bool,
}

/// Whether this node's server listens, in a job of these nodes.
pub type Listens = Box<dyn Fn(&[Attendee]) -> bool>;

pub struct Setup {
    pub rules: Rules,
    pub identity: Identity,
    pub entrant: Entrant,
    /// `None` for a gang of one.
    pub port: Option<u16>,
    /// A further port on which the hub answers while nodes are missing.
    pub awaited_port: Option<u16>,
    /// Asked on a parameter server, from its launch until it says yes.
    pub listens: Listens,
    /// The public key with which this node would log in to the others.
    pub login_key: Option<String>,
    /// Called with the hub's `login_key`, before this node says that it is ready.
    pub authorise: Box<dyn Fn(&str)>,
    /// How long this node's processes have shown no activity.
    pub idle: Box<dyn Fn() -> Duration>,
    pub describe: Box<dyn Fn() -> NodeStatus>,
}

pub enum News {
    Order(Order),
    /// The hub wants a command run here, and speaks of it on this stream.
    Shell(Box<Stream>),
}

enum Input {
    Arrived(Box<Arrival>),
    LookedUp { seat: usize, why: &'static str },
    FromMember { seat: usize, serial: u64, message: Inbound<Up> },
    Dialled(Progress),
    FromHub { serial: u64, message: Inbound<Down> },
    Attached(Box<Stream>),
    RollCall(Asker),
}

impl From<Arrival> for Input {
    fn from(arrival: Arrival) -> Self {
        Self::Arrived(Box::new(arrival))
    }
}

impl From<Progress> for Input {
    fn from(progress: Progress) -> Self {
        Self::Dialled(progress)
    }
}

enum Uplink {
    /// The hub is in this process.
    Hosted(Box<Hosting>),
    Dialling {
        _task: AbortOnDropHandle<()>,
    },
    Linked {
        link: Link,
        hub: KnownHub,
    },
    Closed,
}

pub struct Gang {
    member: Member,
    uplink: Uplink,
    /// Counts links to the hub, so that news from an earlier one is ignored.
    serial: u64,
    identity: Rc<Identity>,
    entrant: Entrant,
    hub_endpoint: (String, u16),
    own_address: Option<IpAddr>,
    authorise: Box<dyn Fn(&str)>,
    idle: Box<dyn Fn() -> Duration>,
    describe: Box<dyn Fn() -> NodeStatus>,
    listens: Listens,
    /// While this node's server has yet to listen: the job's nodes, and until when they wait.
    opening: Option<(Vec<Attendee>, Instant)>,
    server_wait: Duration,
    /// Whoever waits for the hub's roll.
    asker: Option<Asker>,
    inbox: (mpsc::Sender<Input>, mpsc::Receiver<Input>),
    ticks: Interval,
    news: VecDeque<News>,
}

impl Gang {
    pub fn join(setup: Setup) -> Result<Self> {
        let Setup { rules, identity, entrant, port, awaited_port, login_key, .. } = setup;
        let Setup { authorise, idle, describe, listens, .. } = setup;
        let (is_hub, hub_host) = (entrant.seat == rules.hub, rules.members[rules.hub].host.clone());
        if !is_hub && hub_host.is_none() {
            return Err(Error::settings("the leader's address is unknown").hint("give --leader"));
        }
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut gang = Self {
            member: Member::new(rules.clone(), entrant.seat, Instant::now()),
            uplink: Uplink::Closed,
            serial: 0,
            identity: Rc::new(identity),
            entrant,
            hub_endpoint: (hub_host.unwrap_or_default(), port.unwrap_or_default()),
            own_address: None,
            authorise,
            idle,
            describe,
            listens,
            opening: None,
            server_wait: rules.server_wait(),
            asker: None,
            inbox: mpsc::channel(256),
            ticks,
            news: VecDeque::new(),
        };
        if is_hub {
            login_key.iter().for_each(|key| (gang.authorise)(key));
            let (identity, inbox) = (gang.identity.clone(), gang.inbox.0.clone());
            let hosting = Hosting::open(rules, identity, port, awaited_port, login_key, inbox)?;
            gang.uplink = Uplink::Hosted(Box::new(hosting));
            gang.tell_member(member::Event::Linked);
            gang.tell_hub(hub::Event::Joined { entrant: gang.entrant.clone(), reached_at: None });
        } else {
            gang.dial(0);
        }
        Ok(gang)
    }

    pub fn report(&mut self, report: Report) {
        self.tell_member(member::Event::Local(report));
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
        while matches!(&self.uplink, Uplink::Hosted(hosting) if !hosting.hub.is_done()) {
            self.turn().await;
        }
        self.uplink = Uplink::Closed;
    }

    /// The address from which this node reached the hub.
    pub fn own_address(&self) -> Option<IpAddr> {
        self.own_address
    }

    /// A stream to a shell on another node. Only the hub gets one.
    pub fn open_shell(&mut self, seat: usize) -> Option<oneshot::Receiver<Stream>> {
        match &mut self.uplink {
            Uplink::Hosted(hosting) => Some(hosting.open_shell(seat)),
            _ => None,
        }
    }

    async fn turn(&mut self) {
        tokio::select! {
            Some(input) = self.inbox.1.recv() => self.receive(input),
            _ = self.ticks.tick() => {
                self.watch_server();
                self.tell_member(member::Event::Tick { idle: (self.idle)() });
                self.tell_hub(hub::Event::Tick);
            }
        }
    }

    fn watch_server(&mut self) {
        self.opening.take_if(|(_, until)| Instant::now() >= *until);
        if self.opening.take_if(|(attendees, _)| (self.listens)(attendees)).is_some() {
            self.report(Report::Listening);
        }
    }

    fn receive(&mut self, input: Input) {
        let for_hub = match (input, &mut self.uplink) {
            (Input::Arrived(arrival), Uplink::Hosted(hosting)) => hosting.receive(*arrival),
            (Input::LookedUp { seat, why }, Uplink::Hosted(hosting)) => {
                hosting.looked_up(seat, why)
            }
            (Input::FromMember { seat, serial, message }, Uplink::Hosted(hosting))
                if hosting.is_current(seat, serial) =>
            {
                match message {
                    Some(Up::Status(status)) => return hosting.note_status(seat, status),
                    Some(Up::RollCall) => return hosting.send_roll(seat, (self.describe)()),
                    Some(message) => Some(hub::Event::Heard { seat, message }),
                    None => Some(hub::Event::Closed { seat }),
                }
            }
            (Input::Dialled(progress), Uplink::Dialling { .. }) => return self.dialled(progress),
            (Input::FromHub { serial, message }, Uplink::Linked { hub, .. })
                if serial == self.serial =>
            {
                return match message {
                    Some(Down::OpenShell { ticket }) => {
                        drop(spawn_local(attach(hub.clone(), ticket, self.inbox.0.clone())))
                    }
                    Some(Down::Roll(roll)) => drop(self.asker.take().map(|asker| asker.send(roll))),
                    Some(message) => self.tell_member(member::Event::Heard(message)),
                    None => self.tell_member(member::Event::Closed),
                };
            }
            (Input::RollCall(asker), _) => return self.call_roll(asker),
            (Input::Attached(stream), _) => return self.news.push_back(News::Shell(stream)),
            _ => None,
        };
        for_hub.into_iter().for_each(|event| self.tell_hub(event));
    }

    fn dial(&mut self, attempt: u32) {
        let (host, port) = self.hub_endpoint.clone();
        let entrant = Entrant { attempt, ..self.entrant.clone() };
        let dialler = Dialler { identity: self.identity.clone(), host, port, entrant };
        let task = spawn_local(dialler.run(self.inbox.0.clone()));
        self.uplink = Uplink::Dialling { _task: AbortOnDropHandle::new(task) };
    }

    fn dialled(&mut self, progress: Progress) {
        let event = match progress {
            Progress::NotYet { why } => member::Event::DialFailed { why },
            Progress::Never(error) => member::Event::Refused(error),
            Progress::Admitted(admitted) => {
                admitted.login_key.iter().for_each(|key| (self.authorise)(key));
                self.own_address = Some(admitted.own_address);
                self.serial += 1;
                let serial = self.serial;
                let wrap = move |message| Input::FromHub { serial, message };
                let link = Link::open(admitted.stream, MAX_DOWN_BYTES, self.inbox.0.clone(), wrap);
                self.uplink = Uplink::Linked { link, hub: admitted.hub };
                member::Event::Linked
            }
        };
        self.tell_member(event);
    }

    fn tell_hub(&mut self, event: hub::Event) {
        self.settle(VecDeque::from([Pending::Hub(event)]));
    }

    fn tell_member(&mut self, event: member::Event) {
        self.settle(VecDeque::from([Pending::Member(event)]));
    }

    /// Runs the two machines until neither has more to say. A queue keeps their messages in order.
    fn settle(&mut self, mut pending: VecDeque<Pending>) {
        while let Some(next) = pending.pop_front() {
            match (next, &mut self.uplink) {
                (Pending::Hub(event), Uplink::Hosted(hosting)) => {
                    let heard = hosting.handle(event).into_iter().map(member::Event::Heard);
                    pending.extend(heard.map(Pending::Member));
                }
                (Pending::Hub(_), _) => {}
                (Pending::Member(event), _) => {
                    for action in self.member.handle(Instant::now(), event) {
                        pending.extend(self.perform(action).map(Pending::Hub));
                    }
                }
            }
        }
    }

    /// Returns what a hub in this process is to be told.
    fn perform(&mut self, action: member::Action) -> Option<hub::Event> {
        let seat = self.entrant.seat;
        match &action {
            member::Action::Order(Order::Launch { attendees, .. })
                if self.entrant.peer.member.role == cluster::Role::Ps =>
            {
                self.opening = Some((attendees.clone(), Instant::now() + self.server_wait));
            }
            member::Action::Order(Order::Halt { .. }) => self.opening = None,
            _ => {}
        }
        match (action, &self.uplink) {
            (member::Action::Order(order), _) => self.news.push_back(News::Order(order)),
            (member::Action::Send(message), Uplink::Hosted(_)) => {
                return Some(hub::Event::Heard { seat, message });
            }
            (member::Action::HangUp, Uplink::Hosted(_)) => {
                return Some(hub::Event::Closed { seat });
            }
            (member::Action::Send(message), Uplink::Linked { link, .. }) => {
                link.send(message::encode(&message));
                if matches!(message, Up::Beat { .. }) {
                    self.send_status();
                }
            }
            (member::Action::Send(_), _) => {}
            (member::Action::HangUp, _) => self.uplink = Uplink::Closed,
            (member::Action::Dial { attempt }, _) => self.dial(attempt),
        }
        None
    }
}

async fn attach(hub: KnownHub, ticket: String, inbox: mpsc::Sender<Input>) {
    match hub.attach(ticket).await {
        Ok(stream) => drop(inbox.send(Input::Attached(Box::new(stream))).await),
        Err(error) => tracing::warn!("cannot open a shell for the leader: {error}"),
    }
}

enum Pending {
    Hub(hub::Event),
    Member(member::Event),
}
