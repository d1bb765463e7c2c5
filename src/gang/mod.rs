//! The control channel that makes a job start and end on all nodes together.
//!
//! `protocol` decides, and has no socket or clock. `transport` gives it both.

mod forward;
mod protocol;
mod transport;

// FORWARD: use the types of `protocol` and `transport` instead.
pub use self::forward::{
    Attendee, Entrant, Gang, Identity, News, Order, Report, Rules, Setup, Uploaders,
};
pub use self::protocol::message::{Login, Sshd};
pub use self::protocol::status::{MemberStatus as SeatStatus, NodeStatus, ProcessStatus, Transfer};
pub use self::transport::{
    SHELL_DEADLINE, StatusQuery as RollCall, Stream, listen, loopback_of, resolve,
};
