//! The control channel that makes a job start and end on all nodes together.
//!
//! `protocol` decides, and has no socket or clock. `transport` gives it both.

mod protocol;
mod transport;

pub use self::protocol::action::{LocalNode, Order, Report};
pub use self::protocol::ids::{Epoch, NodeId};
pub use self::protocol::membership::MOST_SPARES;
pub use self::protocol::message::{
    Login, Members, Participant, Registration, Sshd, Topic, Uploaders,
};
pub use self::protocol::rules::{Elastic, Rules, Timeouts};
pub use self::protocol::status::{MemberStatus, NodeStatus, ProcessStatus, Transfer};
pub use self::transport::{
    Gang, Identity, JoinOptions, News, SHELL_DEADLINE, StatusQuery, Stream, listen, loopback_of,
    only_address, resolve,
};
