// FORWARD: use the types of `protocol` and `transport` instead.

use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use super::protocol::action::{self, LocalNode};
use super::protocol::ids::NodeId;
use super::protocol::message::{Login, Participant, Registration};
use super::protocol::rules::{self, Timeouts};
use super::protocol::status::NodeStatus;
use super::transport::{self, StatusQuery, Stream};
use crate::base::cluster::{Member, Peer};
use crate::base::error::Result;
use crate::base::outcome::{Failure, Outcome};
use crate::base::secret::Secret;
use crate::job::plan::Limits;

#[derive(Clone)]
pub struct Rules {
    pub members: Vec<Member>,
    pub hub: usize,
    pub limits: Limits,
}

impl Rules {
    pub fn label(&self, seat: usize) -> String {
        self.convert().label(NodeId(seat))
    }

    fn convert(&self) -> rules::Rules {
        let Limits {
            join_timeout: join,
            peer_timeout: peer,
            stall_timeout: stall,
            stop_grace,
            failure_grace,
            max_restarts,
            ..
        } = self.limits;
        let timeouts = Timeouts { join, peer, stall, stop_grace, failure_grace };
        let listed = (0..).map(NodeId).zip(self.members.clone()).collect();
        rules::Rules { listed, hub: NodeId(self.hub), max_restarts, timeouts }
    }
}

#[allow(dead_code)]
pub struct Identity {
    pub job_id: Option<String>,
    pub shape: String,
    pub program: Vec<String>,
    pub members: Vec<Member>,
    pub token: Option<Secret>,
    pub trust_network: bool,
}
#[allow(dead_code)]
pub struct Entrant {
    pub seat: usize,
    pub peer: Peer,
    pub hostname: String,
    pub awaited: bool,
    pub uploads: bool,
    pub attempt: u32,
}
#[derive(Debug, Clone)]
pub struct Attendee {
    pub seat: usize,
    pub peer: Peer,
    pub hostname: String,
    pub login: Login,
}
pub struct Uploaders {
    pub seats: Vec<usize>,
    pub all_here: bool,
}
pub type Listens = Box<dyn Fn(&[Attendee]) -> bool>;
pub struct Setup {
    pub rules: Rules,
    pub identity: Identity,
    pub entrant: Entrant,
    pub port: Option<u16>,
    pub awaited_port: Option<u16>,
    pub listens: Listens,
    pub login_key: Option<String>,
    pub authorise: Box<dyn Fn(&str)>,
    pub idle: Box<dyn Fn() -> Duration>,
    pub describe: Box<dyn Fn() -> NodeStatus>,
}

impl LocalNode for Setup {
    fn login_key(&self) -> Option<String> {
        self.login_key.clone()
    }
    fn authorise(&self, key: &str) {
        (self.authorise)(key)
    }
    fn server_listens(&self, members: &[Participant]) -> bool {
        (self.listens)(&attendees(members.to_vec()))
    }
    fn idle(&self) -> Duration {
        (self.idle)()
    }
    fn status(&self) -> NodeStatus {
        (self.describe)()
    }
}

fn attendees(mut members: Vec<Participant>) -> Vec<Attendee> {
    members.sort_by_key(|member| member.id);
    let convert =
        |Participant { id, peer, hostname, login }| Attendee { seat: id.0, peer, hostname, login };
    members.into_iter().map(convert).collect()
}

pub enum Report {
    Prepared(Login),
    Finished,
    Failed(Failure),
    Stopped(Failure),
    Warned { signal: u8 },
    Drained,
    WoundUp(Outcome),
    Note { to: usize, text: String },
}
pub enum Order {
    Launch { attempt: u32, attendees: Vec<Attendee> },
    Halt { signal: u8, because: Option<Failure> },
    Kill,
    Warn { signal: u8 },
    Reset { attempt: u32 },
    WindUp { succeeded: bool, uploaders: Uploaders },
    Note { from: usize, text: String },
    Left { seat: usize },
    Say(String),
    Exit(Outcome),
}
pub enum News {
    Order(Order),
    Shell(Box<Stream>),
}

pub struct Gang(transport::Gang);

impl Gang {
    pub fn join(setup: Setup) -> Result<Self> {
        let (Entrant { seat, peer, hostname, awaited, uploads, .. }, it) =
            (&setup.entrant, &setup.identity);
        transport::Gang::join(transport::Setup {
            rules: setup.rules.convert(),
            identity: transport::Identity {
                job_id: it.job_id.clone(),
                shape: it.shape.clone(),
                program: it.program.clone(),
                token: it.token.clone(),
                trust_network: it.trust_network,
            },
            registration: Registration {
                id: NodeId(*seat),
                peer: peer.clone(),
                hostname: hostname.clone(),
                awaited: *awaited,
                uploads: *uploads,
            },
            port: setup.port,
            awaited_port: setup.awaited_port,
            local: Rc::new(setup),
        })
        .map(Self)
    }

    pub fn report(&mut self, report: Report) {
        use action::Report as New;
        self.0.report(match report {
            Report::Prepared(login) => New::Prepared(login),
            Report::Finished => New::Finished,
            Report::Failed(failure) => New::Failed(failure),
            Report::Stopped(stop) => New::Stopped(stop),
            Report::Warned { signal } => New::Warned { signal },
            Report::Drained => New::Drained,
            Report::WoundUp(outcome) => New::WoundUp(outcome),
            Report::Note { to, text } => New::Note { to: NodeId(to), text },
        });
    }

    pub async fn next(&mut self) -> News {
        use action::Order as New;
        let order = match self.0.next().await {
            transport::News::Shell(stream) => return News::Shell(Box::new(stream)),
            transport::News::Order(order) => order,
        };
        News::Order(match order {
            New::Launch { epoch, members } => {
                Order::Launch { attempt: epoch.0, attendees: attendees(members) }
            }
            New::Halt { signal, because } => Order::Halt { signal, because },
            New::Kill => Order::Kill,
            New::Warn { signal } => Order::Warn { signal },
            New::Reset { restarts } => Order::Reset { attempt: restarts },
            New::WindUp { succeeded, uploaders } => {
                let seats = uploaders.nodes.iter().map(|id| id.0).collect();
                Order::WindUp {
                    succeeded,
                    uploaders: Uploaders { seats, all_here: uploaders.all_here },
                }
            }
            New::Note { from, text } => Order::Note { from: from.0, text },
            New::Left(id) => Order::Left { seat: id.0 },
            New::Say(news) => Order::Say(news),
            New::Exit(outcome) => Order::Exit(outcome),
        })
    }

    pub async fn leave(&mut self) {
        self.0.leave().await
    }
    pub fn own_address(&self) -> Option<IpAddr> {
        self.0.own_address()
    }
    pub fn roll_call(&self) -> StatusQuery {
        self.0.status_query()
    }
    pub fn open_shell(&mut self, seat: usize) -> Option<tokio::sync::oneshot::Receiver<Stream>> {
        self.0.open_shell(NodeId(seat))
    }
}
