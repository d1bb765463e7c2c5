//! Asks nodes, and waits for their replies.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::time::Duration;

use tokio::sync::oneshot;

use crate::base::error::Error;
use crate::base::outcome::Failure;
use crate::data::checkpoint::messages::{Ask, Attempt, Message, Notice, Reply};
use crate::data::checkpoint::post::Outbox;

/// For a node that is alive while its volume hangs. Transfers have deadlines of their own.
const VOLUME_DEADLINE: Duration = Duration::from_secs(15 * 60);

/// `None` from a node that has been lost.
pub type Answer = Option<Result<Reply, Failure>>;
type Waiting = HashMap<(u64, usize), oneshot::Sender<Result<Reply, Failure>>>;

pub struct Nodes {
    outbox: Outbox,
    serial: Cell<u64>,
    waiting: RefCell<Waiting>,
    lost: RefCell<HashSet<usize>>,
    /// The last attempt whose nodes were all there.
    welcomed: Cell<Option<u32>>,
}

impl Nodes {
    pub fn new(outbox: Outbox) -> Self {
        // A late reply to an earlier leader must not pass for one to this.
        let serial = Cell::new(rand::random::<u64>() >> 16);
        Self {
            outbox,
            serial,
            waiting: RefCell::default(),
            lost: RefCell::default(),
            welcomed: None.into(),
        }
    }

    pub fn hear(&self, from: usize, serial: u64, reply: Result<Reply, Failure>) {
        // The asker may have been cancelled.
        let _ = self.waiting.borrow_mut().remove(&(serial, from)).map(|asker| asker.send(reply));
    }

    pub fn lose(&self, node: usize) {
        self.lost.borrow_mut().insert(node);
        self.waiting.borrow_mut().retain(|&(_, asked), _| asked != node);
    }

    pub fn welcome(&self, attempt: &Attempt) {
        if self.welcomed.replace(Some(attempt.number)) != Some(attempt.number) {
            self.lost.borrow_mut().retain(|node| !attempt.nodes.contains(node));
        }
    }

    pub fn has_lost(&self, nodes: &[usize]) -> bool {
        self.present(nodes).len() < nodes.len()
    }

    pub fn present(&self, nodes: &[usize]) -> Vec<usize> {
        nodes.iter().copied().filter(|node| !self.lost.borrow().contains(node)).collect()
    }

    pub fn tell(&self, nodes: &[usize], notice: Notice) {
        self.outbox.send(&self.present(nodes), Message::Notice(notice));
    }

    /// The question is sent at once. Each node's answer can be awaited by itself.
    pub fn put(&self, nodes: &[usize], ask: Ask) -> Vec<impl Future<Output = Answer> + use<>> {
        let (serial, present) = (self.serial.replace(self.serial.get() + 1), self.present(nodes));
        let is_transfer = matches!(ask, Ask::Restore(_) | Ask::Send(_) | Ask::Checksums(_));
        let mut waiting = self.waiting.borrow_mut();
        waiting.retain(|_, asker| !asker.is_closed());
        let answer = |&node: &usize| {
            let (asker, answer) = oneshot::channel();
            if !self.lost.borrow().contains(&node) {
                waiting.insert((serial, node), asker);
            }
            async move {
                let deadline = if is_transfer { Duration::MAX } else { VOLUME_DEADLINE };
                let late = || {
                    Error::infrastructure("the checkpoint folder does not answer")
                        .hint("check its volume")
                };
                let answer = tokio::time::timeout(deadline, answer).await;
                answer.map_or_else(|_| Some(Err(late().into())), Result::ok)
            }
        };
        let answers = nodes.iter().map(answer).collect();
        self.outbox.send(&present, Message::Ask(serial, ask));
        answers
    }

    pub async fn ask(&self, nodes: &[usize], ask: Ask) -> Vec<Answer> {
        futures::future::join_all(self.put(nodes, ask)).await
    }
}
