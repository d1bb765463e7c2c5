//! What the protocol exchanges with its own node, and with the transport.

use std::time::Duration;

use super::ids::{Counters, Epoch, LinkId, NodeId};
use super::membership::{Absence, Join};
use super::message::{Down, Login, Participant, Topic, Up, Uploaders};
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
    Prepared(Login),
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
    /// `members` is in rank order. It leaves out those that never run trainit.
    Launch {
        epoch: Epoch,
        members: Vec<Participant>,
    },
    /// Give up preparing, and signal every process once.
    Halt {
        signal: u8,
        because: Option<Failure>,
    },
    /// The grace period is over.
    Kill,
    Warn {
        signal: u8,
    },
    /// Clear away the last attempt; the next follows. `restarts` includes this one.
    Reset {
        restarts: u32,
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
    /// The hub has welcomed this node, and sent its login key.
    Admitted(LinkId, Option<String>),
    /// Dialling goes on, and this is why it has not worked yet.
    DialFailed(String),
    /// The hub will never admit this node.
    Refused(Error),
    /// `None` when the link has closed.
    FromHub(LinkId, Option<Down>),
    /// Follows an `Endpoint::answer` that was a welcome.
    Joined(LinkId, Box<Join>),
    /// Why a node has not joined.
    Absent(NodeId, Absence),
    /// `None` when the link has closed.
    FromFollower(LinkId, Option<Up>),
}

#[derive(Debug)]
pub enum Action {
    Order(Order),
    SendUp(LinkId, Up),
    SendDown(Vec<LinkId>, Down),
    Close(LinkId),
    /// Keep dialling the hub until it admits this node, or refuses it for good.
    Dial(Counters),
    StopDialling,
    /// Find out whether the names of these missing nodes resolve.
    LookUp(Vec<(NodeId, String)>),
    /// Open a second connection to the hub with this ticket, to carry a shell.
    AttachShell(String),
    /// Answers `Event::StatusWanted`; with `None` if there is no link to the hub.
    Statuses(Option<Vec<MemberStatus>>),
}
