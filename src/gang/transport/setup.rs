//! What a node tells the transport before it joins.

use std::rc::Rc;

use crate::base::secret::Secret;
use crate::gang::protocol::action::LocalNode;
use crate::gang::protocol::message::Registration;
use crate::gang::protocol::rules::Rules;

pub struct JoinOptions {
    pub rules: Rules,
    pub identity: Identity,
    pub registration: Registration,
    /// `None` for a gang of one.
    pub port: Option<u16>,
    /// A further port on which the leader answers while nodes are missing.
    pub awaited_port: Option<u16>,
    pub local: Rc<dyn LocalNode>,
}

/// What two nodes compare to know that they are of one job.
pub struct Identity {
    pub job_id: Option<String>,
    /// The settings that all nodes must share, in words. It is only compared and shown.
    pub shape: String,
    /// The command's program and script; empty where they cannot be told.
    pub program: Vec<String>,
    pub token: Option<Secret>,
    pub trust_network: bool,
}
