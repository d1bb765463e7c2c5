//! What the transport's tasks hand to the event loop.

use std::net::{IpAddr, SocketAddr};

use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};

use crate::gang::protocol::endpoint::{Event, Join};
use crate::gang::protocol::status::MemberStatus;

pub type Inbox = mpsc::Sender<Input>;
pub type Stream = Box<tokio_rustls::TlsStream<TcpStream>>;
pub type Asker = oneshot::Sender<Option<Vec<MemberStatus>>>;

pub enum Input {
    Event(Event),
    /// A node of this job has dialled. If the hub has room for it, it is shown `proof`.
    Confirmed {
        stream: Stream,
        join: Box<Join>,
        proof: Option<Vec<u8>>,
    },
    Admitted {
        stream: Stream,
        hub: KnownHub,
        login_key: Option<String>,
    },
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
}
