//! What the protocol exchanges with its own node, and with the transport.

use std::sync::Arc;
use std::time::Duration;

use super::ids::{ConnectionId, Epoch, LinkId, NodeId, Past};
use super::link::Received;
use super::membership::{Absence, Join};
use super::message::{Down, Frame, Login, Members, Participant, Topic, Up, Uploaders};
use super::status::{MemberStatus, NodeStatus};
use crate::base::error::Error;
use crate::base::outcome::{Failure, Outcome};

/// What the gang needs from its node at once. These calls run on the event loop.
pub trait LocalNode {
    /// The public key with which this node would log in to the others.
    fn login_key(&self) -> Option<String>;
    /// Gets the leader's `login_key`, before this node says that it is ready.
    fn authorise(&self, key: &str);
    /// Asked on a parameter server, from its launch until it says yes.
    fn server_listens(&self, members: &[Participant]) -> bool;
    /// How long this node's processes have shown no activity.
    fn idle(&self) -> Duration;
    fn status(&self) -> NodeStatus;
}

/// What the supervisor tells the gang.
#[derive(Debug)]
pub enum Report {
    /// At first, and in answer to `Order::Reset`.
    Prepared(Login),
    /// In an elastic job: it has the data for its rank, and waits for `Order::Proceed`.
    Seated,
    /// A new save is safe.
    Saved,
    /// Answers `Order::Secure`.
    Secured,
    /// This node's commands all exited 0.
    Finished,
    Failed(Failure),
    /// A stop signal came from outside.
    Stopped(Failure),
    Warned {
        signal: u8,
    },
    /// Answers `Order::Halt`: no process is left.
    Drained,
    /// Answers `Order::WindUp`.
    WoundUp(Outcome),
    /// For other nodes.
    Note {
        to: Vec<NodeId>,
        topic: Topic,
        text: String,
    },
}

/// What the gang tells the supervisor.
#[derive(Debug)]
pub enum Order {
    /// An elastic job has other members from this attempt on.
    Changed {
        epoch: Epoch,
        nodes: usize,
        summary: String,
    },
    /// This node is a spare.
    StandBy,
    /// `members` leaves out those that never run trainit.
    Launch {
        epoch: Epoch,
        members: Members,
    },
    Proceed,
    /// Give up preparing, and signal every process once.
    Halt {
        signal: u8,
        because: Option<Failure>,
    },
    /// End the grace period, for this reason.
    Kill(&'static str),
    Warn {
        signal: u8,
    },
    /// On the leader: make the ranks' last save safe, while these nodes are still there.
    Secure {
        leaving: Vec<NodeId>,
    },
    /// Clear away the last attempt; the next follows. Unless it is free, this has the restarts so
    /// far, and the failure that the last of them is for.
    Reset {
        paid_for: Option<(u32, Failure)>,
    },
    /// `uploaders` is empty if the hub was lost before it named them.
    WindUp {
        succeeded: bool,
        uploaders: Uploaders,
    },
    Note {
        from: NodeId,
        topic: Topic,
        text: String,
    },
    /// No more notes will come from that node.
    Left(NodeId),
    /// The link to that node is gone, but it may join again. The leader hears this of every node,
    /// and the others of the leader.
    Lost(NodeId),
    Say(String),
    Exit(Outcome),
}

#[derive(Debug)]
pub enum Event {
    Report(Report),
    Tick,
    StatusWanted,
    /// The leader wants a shell on that node, which is to bring this ticket.
    ShellWanted(NodeId, String),
    /// The hub has welcomed this node, and sent its login key.
    Admitted(LinkId, Option<String>),
    /// Dialling goes on, and this is why it has not worked yet.
    DialFailed(String),
    /// The hub will never admit this node.
    Refused(Error),
    FromHub(ConnectionId, Received<Down>),
    /// The redial for this connection has found another hub in the place of this link's.
    HubReplaced(ConnectionId),
    /// At either end, a connection that `Endpoint::wants`.
    Reconnected(ConnectionId),
    /// A node that `Endpoint::obstacle_to` had nothing against.
    Joined(LinkId, Box<Join>),
    /// Why a node has not joined.
    Absent(NodeId, Absence),
    FromFollower(ConnectionId, Received<Up>),
}

#[derive(Debug)]
pub enum Action {
    Order(Order),
    SendUp(ConnectionId, Frame<Arc<Up>>),
    SendDown(Vec<ConnectionId>, Frame<Arc<Down>>),
    /// What was sent before should still arrive, if it can.
    Close(ConnectionId),
    /// Keep dialling the hub until it admits this node, or refuses it for good.
    Dial(Past),
    /// Keep dialling the same hub until there is a connection, which gets this id.
    Redial(ConnectionId),
    /// Ends either.
    StopDialling,
    /// Find out whether the names of these missing nodes resolve.
    LookUp(Vec<(NodeId, String)>),
    /// Open a second connection to the hub with this ticket, to carry a shell.
    AttachShell(String),
    /// Answers `Event::StatusWanted`; with `None` if there is no link to the hub.
    Statuses(Option<Vec<MemberStatus>>),
}
