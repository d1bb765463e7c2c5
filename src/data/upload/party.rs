//! Carries the chair's tasks to the senders, on this node or on another, and their replies back.

use std::collections::{HashMap, HashSet, VecDeque};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

use super::sender::Sender;
use super::talk::{Ask, Company, Offer, Reply, Task};

/// What the caller carries in one go stays well below a mebibyte, however it is escaped.
const PIECE_BYTES: usize = 128 << 10;

#[derive(Debug)]
pub enum Mail {
    Piece {
        from: usize,
        text: String,
    },
    /// Nothing more will come from that node.
    Left(usize),
}

/// The nodes that upload, and the way to reach them. Nodes are numbers of the caller's choice.
pub struct Party {
    me: usize,
    chair: usize,
    members: Vec<usize>,
    pub(super) company: Company,
    post: UnboundedSender<(usize, String)>,
    mail: UnboundedReceiver<Mail>,
    unfinished: HashMap<usize, String>,
    gone: HashSet<usize>,
}

impl Party {
    /// A node that can reach no other, until it `meets` them.
    pub fn new(post: UnboundedSender<(usize, String)>, mail: UnboundedReceiver<Mail>) -> Self {
        let (unfinished, gone) = Default::default();
        let company = Company::Unreachable;
        Self { me: 0, chair: 0, members: Vec::new(), company, post, mail, unfinished, gone }
    }

    /// `members` is empty if the chair was lost before it named them.
    pub fn meets(self, me: usize, chair: usize, members: Vec<usize>, all_here: bool) -> Self {
        let company = if all_here { Company::Whole } else { Company::Reduced };
        Self { me, chair, members, company, ..self }
    }

    pub fn is_chair(&self) -> bool {
        self.is_meeting() && self.me == self.chair
    }

    pub(super) fn is_meeting(&self) -> bool {
        !self.members.is_empty()
    }

    /// Does as the chair asks. Returns whether the chair stayed to the end.
    pub(super) async fn serve(&mut self, senders: &[&Sender<'_>]) -> bool {
        while !self.gone.contains(&self.chair) {
            match self.receive().await {
                Some((_, Ask::Adjourn)) => return true,
                Some((_, ask)) => self.send(self.chair, &answer(senders, ask).await),
                None => {}
            }
        }
        false
    }

    /// A message is one line of JSON.
    fn send(&self, to: usize, message: &impl Serialize) {
        let line = serde_json::to_string(message).unwrap_or_default() + "\n";
        let mut rest = line.as_str();
        while !rest.is_empty() {
            let (piece, after) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
            // If nobody carries it, this node is leaving.
            let _ = self.post.send((to, piece.to_owned()));
            rest = after;
        }
    }

    /// The next whole message, or `None` once another node has gone. The caller's own deadline on
    /// silent nodes ends the wait.
    async fn receive<T: DeserializeOwned>(&mut self) -> Option<(usize, T)> {
        loop {
            match self.mail.recv().await {
                Some(Mail::Piece { from, text }) => {
                    self.unfinished.entry(from).or_default().push_str(&text);
                    if text.ends_with('\n') {
                        match serde_json::from_str(&self.unfinished.remove(&from)?) {
                            Ok(message) => return Some((from, message)),
                            Err(_) => self.gone.insert(from),
                        };
                        return None;
                    }
                }
                Some(Mail::Left(node)) => {
                    self.gone.insert(node);
                    return None;
                }
                None => {
                    self.gone.extend(self.members.iter().chain([&self.chair]));
                    return None;
                }
            }
        }
    }
}

async fn answer(senders: &[&Sender<'_>], ask: Ask) -> Reply {
    match ask {
        Ask::Offers => Reply::Offers(senders.iter().map(|sender| sender.offer()).collect()),
        Ask::Do(place, task) if place < senders.len() => senders[place].perform(task).await,
        Ask::Do(..) | Ask::Adjourn => Reply::Done,
    }
}

/// One sender, wherever it is.
#[derive(Debug, Clone)]
pub struct Hand {
    node: usize,
    place: usize,
    pub offer: Offer,
}

/// All senders, as the chair sees them.
pub struct Crew<'a, 's> {
    own: &'a [&'a Sender<'s>],
    party: Option<&'a mut Party>,
}

impl<'a, 's> Crew<'a, 's> {
    pub fn new(own: &'a [&'a Sender<'s>], party: Option<&'a mut Party>) -> Self {
        Self { own, party }
    }

    /// Every sender, and whether every node has answered.
    pub async fn hands(&mut self) -> (Vec<Hand>, bool) {
        let nodes = self.party.as_ref().map_or(vec![0], |party| party.members.clone());
        let replies = self.exchange(nodes.iter().map(|&node| (node, Ask::Offers)).collect()).await;
        let (mut hands, mut all_answered) = (Vec::new(), true);
        for (node, reply) in nodes.into_iter().zip(replies) {
            match reply {
                Some(Reply::Offers(offers)) => {
                    let offers = offers.into_iter().enumerate();
                    hands.extend(offers.map(|(place, offer)| Hand { node, place, offer }));
                }
                _ => all_answered = false,
            }
        }
        (hands, all_answered)
    }

    /// The nodes work at the same time. One that has gone gives no reply.
    pub async fn ask<'h>(
        &mut self,
        tasks: impl IntoIterator<Item = (&'h Hand, Task)>,
    ) -> Vec<Option<Reply>> {
        let asks = tasks.into_iter().map(|(hand, task)| (hand.node, Ask::Do(hand.place, task)));
        self.exchange(asks.collect()).await
    }

    pub fn adjourn(&self) {
        if let Some(party) = &self.party {
            let others = party.members.iter().filter(|&&node| node != party.me);
            others.for_each(|&node| party.send(node, &Ask::Adjourn));
        }
    }

    async fn exchange(&mut self, asks: Vec<(usize, Ask)>) -> Vec<Option<Reply>> {
        let mut replies = vec![None; asks.len()];
        let (mut own_asks, mut awaited) = (Vec::new(), HashMap::<usize, VecDeque<usize>>::new());
        for (index, (node, ask)) in asks.into_iter().enumerate() {
            match self.party.as_ref().filter(|party| party.me != node) {
                Some(party) if party.gone.contains(&node) => {}
                Some(party) => {
                    party.send(node, &ask);
                    awaited.entry(node).or_default().push_back(index);
                }
                None => own_asks.push((index, ask)),
            }
        }
        for (index, ask) in own_asks {
            replies[index] = Some(answer(self.own, ask).await);
        }
        while let Some(party) = self.party.as_mut().filter(|_| !awaited.is_empty()) {
            let Some((node, reply)) = party.receive().await else {
                awaited.retain(|node, _| !party.gone.contains(node));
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
