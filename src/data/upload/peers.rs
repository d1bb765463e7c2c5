//! Carries the coordinator's tasks to the senders, on any node, and their replies back.

use std::collections::{HashMap, HashSet, VecDeque};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

use super::messages::{Ask, Attendance, Offer, Reply, Task};
use super::sender::Sender;
use crate::data::notes::{self, Assembler, PeerEvent};

/// The nodes that upload, and the way to reach them. Nodes are numbers of the caller's choice.
pub struct Peers {
    me: usize,
    coordinator: usize,
    members: Vec<usize>,
    pub(super) attendance: Attendance,
    outgoing: UnboundedSender<(usize, String)>,
    incoming: UnboundedReceiver<PeerEvent>,
    unfinished: Assembler,
    gone: HashSet<usize>,
}

impl Peers {
    /// A node that can reach no other, until it is `connected`.
    pub fn new(
        outgoing: UnboundedSender<(usize, String)>,
        incoming: UnboundedReceiver<PeerEvent>,
    ) -> Self {
        let (me, coordinator, members, unfinished, gone) = Default::default();
        let attendance = Attendance::Unreachable;
        Self { me, coordinator, members, attendance, outgoing, incoming, unfinished, gone }
    }

    /// `members` is empty if the coordinator was lost before it named them.
    pub fn connected(
        self,
        me: usize,
        coordinator: usize,
        members: Vec<usize>,
        all_here: bool,
    ) -> Self {
        let attendance = if all_here { Attendance::Whole } else { Attendance::Reduced };
        Self { me, coordinator, members, attendance, ..self }
    }

    pub fn is_coordinator(&self) -> bool {
        self.is_connected() && self.me == self.coordinator
    }

    pub(super) fn is_connected(&self) -> bool {
        !self.members.is_empty()
    }

    /// Does as the coordinator asks. Returns whether the coordinator stayed to the end.
    pub(super) async fn serve(&mut self, senders: &[&Sender<'_>]) -> bool {
        while !self.gone.contains(&self.coordinator) {
            match self.receive().await {
                Some((_, Ask::End)) => return true,
                Some((_, ask)) => self.send(self.coordinator, &answer(senders, ask).await),
                None => {}
            }
        }
        false
    }

    fn send(&self, to: usize, message: &impl Serialize) {
        // If nobody carries it, this node is leaving.
        notes::split(message, |piece| drop(self.outgoing.send((to, piece))));
    }

    /// The next whole message, or `None` once another node has gone. The caller's own deadline on
    /// silent nodes ends the wait.
    async fn receive<T: DeserializeOwned>(&mut self) -> Option<(usize, T)> {
        let gone = loop {
            match self.incoming.recv().await.map(|event| self.unfinished.add(event)) {
                Some(Ok(None)) => {}
                Some(Ok(whole)) => return whole,
                Some(Err(node)) => break node,
                None => {
                    self.gone.extend(&self.members);
                    break self.coordinator;
                }
            }
        };
        self.gone.insert(gone);
        None
    }
}

async fn answer(senders: &[&Sender<'_>], ask: Ask) -> Reply {
    match ask {
        Ask::Offers => Reply::Offers(senders.iter().map(|sender| sender.offer()).collect()),
        Ask::Do(place, task) if place < senders.len() => senders[place].perform(task).await,
        Ask::Do(..) | Ask::End => Reply::Done,
    }
}

/// One sender, wherever it is.
#[derive(Debug, Clone)]
pub struct SenderRef {
    node: usize,
    place: usize,
    pub offer: Offer,
}

/// All senders, as the coordinator sees them.
pub struct Senders<'a, 's> {
    pub own: &'a [&'a Sender<'s>],
    pub peers: Option<&'a mut Peers>,
}

impl Senders<'_, '_> {
    /// Every sender, and whether every node has answered.
    pub async fn all(&mut self) -> (Vec<SenderRef>, bool) {
        let nodes = self.peers.as_ref().map_or(vec![0], |peers| peers.members.clone());
        let replies = self.exchange(nodes.iter().map(|&node| (node, Ask::Offers)).collect()).await;
        let (mut group, mut all_answered) = (Vec::new(), true);
        for (node, reply) in nodes.into_iter().zip(replies) {
            match reply {
                Some(Reply::Offers(offers)) => {
                    let offers = offers.into_iter().enumerate();
                    group.extend(offers.map(|(place, offer)| SenderRef { node, place, offer }));
                }
                _ => all_answered = false,
            }
        }
        (group, all_answered)
    }

    /// The nodes work at the same time. One that has gone gives no reply.
    pub async fn ask<'h>(
        &mut self,
        tasks: impl IntoIterator<Item = (&'h SenderRef, Task)>,
    ) -> Vec<Option<Reply>> {
        let asks =
            tasks.into_iter().map(|(sender, task)| (sender.node, Ask::Do(sender.place, task)));
        self.exchange(asks.collect()).await
    }

    pub fn end(&self) {
        if let Some(peers) = &self.peers {
            let others = peers.members.iter().filter(|&&node| node != peers.me);
            others.for_each(|&node| peers.send(node, &Ask::End));
        }
    }

    async fn exchange(&mut self, asks: Vec<(usize, Ask)>) -> Vec<Option<Reply>> {
        let mut replies = vec![None; asks.len()];
        let (mut own_asks, mut awaited) = (Vec::new(), HashMap::<usize, VecDeque<usize>>::new());
        for (index, (node, ask)) in asks.into_iter().enumerate() {
            match self.peers.as_ref().filter(|peers| peers.me != node) {
                Some(peers) if peers.gone.contains(&node) => {}
                Some(peers) => {
                    peers.send(node, &ask);
                    awaited.entry(node).or_default().push_back(index);
                }
                None => own_asks.push((index, ask)),
            }
        }
        for (index, ask) in own_asks {
            replies[index] = Some(answer(self.own, ask).await);
        }
        while let Some(peers) = self.peers.as_mut().filter(|_| !awaited.is_empty()) {
            let Some((node, reply)) = peers.receive().await else {
                awaited.retain(|node, _| !peers.gone.contains(node));
                continue;
            };
            if let Some(index) = awaited.get_mut(&node).and_then(VecDeque::pop_front) {
                replies[index] = Some(reply);
            }
            if awaited.get(&node).is_some_and(VecDeque::is_empty) {
                awaited.remove(&node);
            }
        }
        replies
    }
}
