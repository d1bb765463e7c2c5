//! The transport's tasks, and what they hand to the event loop.

use std::net::{IpAddr, SocketAddr};

use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

pub use crate::base::tls::Stream;
use crate::gang::protocol::action::Event;
use crate::gang::protocol::ids::ConnectionId;
use crate::gang::protocol::membership::Join;
use crate::gang::protocol::status::MemberStatus;

pub type Inbox = mpsc::Sender<Input>;
pub type Task = AbortOnDropHandle<()>;
pub type Asker = oneshot::Sender<Option<Vec<MemberStatus>>>;

pub enum Input {
    Event(Event),
    /// A node of this job has dialled. If the hub has room for it, it is shown the hub's proof.
    Confirmed(Stream, Box<Join>, Option<Vec<u8>>),
    /// With the leader's login key.
    Admitted(Stream, KnownHub, Option<String>),
    /// The hub that admitted this node has answered again.
    Redialled(Stream, ConnectionId),
    /// On the leader: a node wants its link to move to this stream. With its ticket and number.
    Resumed(Stream, String, u64),
    /// On the leader, with the ticket that the node was sent.
    ShellArrived(Stream, String),
    ShellAttached(Stream),
    StatusWanted(Asker),
}

/// The hub that admitted this node, and no other.
#[derive(Clone)]
pub struct KnownHub {
    pub address: SocketAddr,
    pub key: Vec<u8>,
    pub dialled_from: IpAddr,
    /// With it, this node can take up its link again.
    pub ticket: String,
}

pub fn spawn(work: impl Future<Output = ()> + 'static) -> Task {
    Task::new(tokio::task::spawn_local(work))
}
