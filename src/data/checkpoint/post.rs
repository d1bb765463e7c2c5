//! Carries messages between nodes, and to the node itself.

use tokio::sync::mpsc::UnboundedSender;

use super::messages::Message;
use crate::data::notes::{self, PeerEvent};

/// One queue carries both, so that a node's loss and the next attempt stay in order.
pub enum Delivery {
    Peer(PeerEvent),
    Own(Box<Message>),
    /// This node takes no part for now, and another may have to keep its folder.
    StandBy,
}

#[derive(Clone)]
pub struct Outbox {
    pub me: usize,
    pub others: UnboundedSender<(Vec<usize>, String)>,
    pub own: UnboundedSender<Delivery>,
}

impl Outbox {
    /// If nobody carries it, this node is leaving.
    pub fn send(&self, to: &[usize], message: Message) {
        let others = Vec::from_iter(to.iter().copied().filter(|&node| node != self.me));
        if !others.is_empty() {
            notes::split(&message, |piece| drop(self.others.send((others.clone(), piece))));
        }
        if others.len() < to.len() {
            let _ = self.own.send(Delivery::Own(message.into()));
        }
    }
}
