//! Runs whole gangs against seeded schedules of delays, cuts, crashes, stops and failures.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::hub::{self, Hub};
use super::member::{self, Member, Order, Report};
use super::message::{Down, Entrant, Login, Up};
use super::rules::Rules;
use crate::base::cluster::{self, Peer, Role};
use crate::base::error::Error;
use crate::base::outcome::{Cause, Exit, Failure, Outcome};
use crate::job::plan::Limits;

const SCHEDULES: u64 = 10_000;
const STEP: Duration = Duration::from_millis(100);
/// Far beyond the sum of every timeout, over every attempt.
const MAX_STEPS: u32 = 3000;

#[derive(Default)]
struct Wire {
    up: VecDeque<Up>,
    down: VecDeque<Down>,
    member_closed: bool,
    hub_closed: bool,
    cut: bool,
    /// Which incarnation of the hub is at its end.
    hub: u32,
    /// The hub crashed, or gave the node up.
    abandoned: bool,
}

struct Node {
    member: Member,
    /// The attempt to announce, while dialling.
    dialling: Option<u32>,
    wire: Option<usize>,
    /// The next thing that its processes will report.
    pending: Option<Report>,
    running: Option<u32>,
    launched: Vec<u32>,
    signals: u32,
    killed_by_platform_at: Option<u32>,
    last_wire: Option<usize>,
    outcome: Option<Outcome>,
}

struct World {
    rng: TestRng,
    rules: Rules,
    awaited: Vec<bool>,
    /// The chance of each kind of fault, at each step.
    hazard: f64,
    now: Instant,
    step: u32,
    hub: Option<Hub>,
    hub_incarnation: u32,
    hub_wires: BTreeMap<usize, usize>,
    wires: Vec<Wire>,
    nodes: Vec<Option<Node>>,
    starts_at: Vec<Option<u32>>,
    exited: Vec<Node>,
    /// Which seats finished, by hub incarnation and attempt.
    finished: BTreeMap<(u32, u32), Vec<usize>>,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4));
        let size = rng.random_range(1..=4);
        let hazard = [0.0, 0.002, 0.01, 0.04][rng.random_range(0..4)];
        let servers: Vec<_> = (0..size).map(|_| rng.random_bool(0.2)).collect();
        let member = |index| cluster::Member {
            role: if servers[index as usize] { Role::Ps } else { Role::Worker },
            index,
            node_rank: index,
            host: Some(format!("n{index}")),
            port: None,
            joins: true,
        };
        let limits = Limits {
            join_timeout: STEP * 60,
            peer_timeout: STEP * 30,
            stall_timeout: Some(STEP * 80),
            max_restarts: rng.random_range(0..3),
            stop_grace: rng.random_bool(0.5).then_some(STEP * 10),
            failure_grace: STEP * 10,
            keep_alive: None,
        };
        Self {
            rules: Rules { members: (0..size).map(member).collect(), hub: 0, limits },
            awaited: (0..size).map(|seat| seat == 0 || rng.random_bool(0.7)).collect(),
            starts_at: (0..size)
                .map(|_| (!rng.random_bool(hazard)).then(|| rng.random_range(0..10)))
                .collect(),
            nodes: (0..size).map(|_| None).collect(),
            hazard,
            rng,
            now: Instant::now(),
            step: 0,
            hub: None,
            hub_incarnation: 0,
            hub_wires: BTreeMap::new(),
            wires: Vec::new(),
            exited: Vec::new(),
            finished: BTreeMap::new(),
        }
    }

    fn unlucky(&mut self) -> bool {
        self.rng.random_bool(self.hazard)
    }

    fn run(&mut self) {
        while self.nodes.iter().any(Option::is_some)
            || self.starts_at.iter().any(Option::is_some)
            || self.hub.is_some()
        {
            assert!(self.step < MAX_STEPS, "hang: {:#?}", self.hub);
            // Several rounds share one instant, so that messages cross in every order.
            for _ in 0..self.nodes.len() * 3 {
                let seat = self.rng.random_range(0..self.nodes.len());
                match self.rng.random_range(0..4) {
                    0 => self.deliver_up(seat),
                    1 => self.deliver_down(seat),
                    2 => self.work(seat),
                    _ => self.dial(seat),
                }
            }
            for seat in 0..self.nodes.len() {
                self.start_or_harm(seat);
                self.deliver_up(seat);
                self.deliver_down(seat);
                if self.rng.random_bool(0.1) {
                    self.tell_member(seat, member::Event::Local(Report::Listening));
                }
                self.tell_member(seat, member::Event::Tick { idle: STEP * self.step });
            }
            self.tell_hub(hub::Event::Tick);
            if self.hub.as_ref().is_some_and(Hub::is_done) && self.nodes[0].is_none() {
                self.remove_hub(false);
            }
            (self.now, self.step) = (self.now + STEP, self.step + 1);
        }
    }

    fn start_or_harm(&mut self, seat: usize) {
        if self.starts_at[seat].take_if(|at| *at <= self.step).is_some() {
            self.start(seat);
        }
        let Some(node) = &self.nodes[seat] else { return };
        let (wire, kill_at) = (node.wire, node.killed_by_platform_at);
        if kill_at == Some(self.step) || self.unlucky() {
            self.crash(seat);
        } else if self.unlucky() && seat != 0 {
            wire.into_iter().for_each(|wire| self.wires[wire].cut = true);
        } else if self.unlucky() {
            self.nodes[seat].as_mut().unwrap().killed_by_platform_at.get_or_insert(self.step + 50);
            let stop = Failure::new(Cause::Stopped { signal: 15 }, format!("n{seat} stopped"));
            self.tell_member(seat, member::Event::Local(Report::Stopped(stop)));
        }
    }

    fn start(&mut self, seat: usize) {
        if seat == 0 {
            self.hub = Some(Hub::new(self.rules.clone(), self.now));
            self.hub_incarnation += 1;
        }
        let prepared = match self.unlucky() {
            true => Report::Failed(Error::data(format!("n{seat} has bad data")).into()),
            false => Report::Prepared(Login::default()),
        };
        self.nodes[seat] = Some(Node {
            member: Member::new(self.rules.clone(), seat, self.now),
            dialling: Some(0),
            wire: None,
            pending: Some(prepared),
            running: None,
            launched: Vec::new(),
            signals: 0,
            killed_by_platform_at: None,
            last_wire: None,
            outcome: None,
        });
        if seat == 0 {
            self.dial(0);
        }
    }

    fn crash(&mut self, seat: usize) {
        let silently = self.rng.random_bool(0.3);
        if let Some(wire) = self.nodes[seat].take().and_then(|node| node.wire) {
            self.wires[wire].member_closed = true;
            self.wires[wire].cut |= silently;
        }
        if seat == 0 {
            self.hub_wires.values().for_each(|&wire| self.wires[wire].abandoned = true);
            self.remove_hub(silently);
        }
        if self.step < 200 && self.rng.random_bool(0.6) {
            self.starts_at[seat] = Some(self.step + self.rng.random_range(1..20));
        }
    }

    fn remove_hub(&mut self, silently: bool) {
        self.hub = None;
        for wire in std::mem::take(&mut self.hub_wires).into_values() {
            self.wires[wire].hub_closed = true;
            self.wires[wire].cut |= silently;
        }
    }

    fn dial(&mut self, seat: usize) {
        let open = self.hub.as_ref().is_some_and(|hub| hub.is_vacant(seat) && !hub.is_done());
        let Some(node) = self.nodes[seat].as_mut().filter(|_| open) else { return };
        let Some(attempt) = node.dialling.take() else { return };
        node.wire = Some(self.wires.len());
        self.hub_wires.insert(seat, self.wires.len());
        node.last_wire = node.wire;
        self.wires.push(Wire { hub: self.hub_incarnation, ..Wire::default() });
        let peer = Peer { member: self.rules.members[seat].clone(), procs: 1, address: None };
        let (hostname, awaited) = (String::new(), self.awaited[seat]);
        let entrant = Entrant { seat, peer, hostname, awaited, uploads: true, attempt };
        self.tell_hub(hub::Event::Joined { entrant, reached_at: None });
        self.tell_member(seat, member::Event::Linked);
    }

    fn deliver_up(&mut self, seat: usize) {
        let Some(&wire) = self.hub_wires.get(&seat).filter(|&&wire| !self.wires[wire].cut) else {
            return;
        };
        if let Some(message) = self.wires[wire].up.pop_front() {
            self.tell_hub(hub::Event::Heard { seat, message });
        } else if self.wires[wire].member_closed {
            self.hub_wires.remove(&seat);
            self.tell_hub(hub::Event::Closed { seat });
        }
    }

    fn deliver_down(&mut self, seat: usize) {
        let Some(node) = &mut self.nodes[seat] else { return };
        let Some(wire) = node.wire.filter(|&wire| !self.wires[wire].cut) else { return };
        if let Some(message) = self.wires[wire].down.pop_front() {
            self.tell_member(seat, member::Event::Heard(message));
        } else if self.wires[wire].hub_closed {
            self.tell_member(seat, member::Event::Closed);
        }
    }

    fn work(&mut self, seat: usize) {
        let Some(node) = &mut self.nodes[seat] else { return };
        let Some(report) = node.pending.take_if(|_| self.rng.random_bool(0.4)) else { return };
        match report {
            Report::Finished => {
                let attempt = (self.hub_incarnation, node.running.unwrap());
                self.finished.entry(attempt).or_default().push(seat);
            }
            Report::Drained => node.running = None,
            _ => {}
        }
        self.tell_member(seat, member::Event::Local(report));
    }

    fn tell_hub(&mut self, event: hub::Event) {
        let Some(hub) = &mut self.hub else { return };
        for action in hub.handle(self.now, event) {
            match action {
                hub::Action::Send { seats, message } => {
                    for seat in seats {
                        self.wires[self.hub_wires[&seat]].down.push_back(message.clone());
                    }
                }
                hub::Action::HangUp { seat } => {
                    let wire = &mut self.wires[self.hub_wires.remove(&seat).unwrap()];
                    (wire.hub_closed, wire.abandoned) = (true, true);
                }
            }
        }
    }

    fn tell_member(&mut self, seat: usize, event: member::Event) {
        let Some(mut node) = self.nodes[seat].take() else { return };
        for action in node.member.handle(self.now, event) {
            match action {
                member::Action::Send(message) => {
                    self.wires[node.wire.unwrap()].up.push_back(message)
                }
                member::Action::Dial { attempt } => node.dialling = Some(attempt),
                member::Action::HangUp => {
                    node.dialling = None;
                    node.wire
                        .take()
                        .into_iter()
                        .for_each(|wire| self.wires[wire].member_closed = true);
                }
                member::Action::Order(order) => self.obey(seat, &mut node, order),
            }
        }
        match node.outcome {
            Some(_) => self.exited.push(node),
            None => self.nodes[seat] = Some(node),
        }
    }

    fn obey(&mut self, seat: usize, node: &mut Node, order: Order) {
        match order {
            Order::Launch { attempt, attendees } => {
                assert_eq!(attendees.len(), self.nodes.len());
                assert_eq!(node.running, None, "attempts mix on one node");
                assert!(
                    node.launched.iter().all(|&earlier| earlier < attempt),
                    "an attempt repeats"
                );
                assert!(attempt <= self.rules.limits.max_restarts, "too many restarts");
                let others = self.nodes.iter().flatten().filter(|other| other.wire.is_some());
                let linked =
                    others.filter(|other| self.hub_wires.values().any(|&w| Some(w) == other.wire));
                let oldest = linked.filter_map(|other| other.running).min();
                assert!(oldest.is_none_or(|oldest| oldest >= attempt), "attempts mix across nodes");
                (node.running, node.signals) = (Some(attempt), 0);
                node.launched.push(attempt);
                let exit = Exit::Code(seat as u8 + 1);
                node.pending = if self.rng.random_bool(self.hazard * 5.0) {
                    Some(Report::Failed(Failure::new(Cause::Rank { rank: None, exit }, "failed")))
                } else {
                    (self.awaited[seat] && !self.unlucky()).then_some(Report::Finished)
                };
            }
            Order::Halt { .. } => {
                node.signals += u32::from(node.running.is_some());
                assert!(node.signals <= 1, "ranks were signalled twice");
                node.pending =
                    (!self.rng.random_bool(self.hazard * 5.0)).then_some(Report::Drained);
            }
            Order::Kill => node.pending = Some(Report::Drained),
            Order::WindUp { .. } => {
                assert_eq!(node.running, None, "an upload began while ranks ran");
                let failed = self.unlucky().then(|| Error::infrastructure("upload failed").into());
                node.pending = Some(Report::WoundUp(failed.map_or(Ok(()), Err)));
            }
            Order::Exit(outcome) => node.outcome = Some(outcome),
            Order::Reset { .. } | Order::Warn { .. } | Order::Say(_) => {}
            Order::Note { .. } | Order::Left { .. } => {}
        }
    }

    fn check(&self) {
        let awaited = || (0..self.awaited.len()).filter(|&seat| self.awaited[seat]);
        let all_finished =
            self.finished.values().any(|seats| awaited().all(|seat| seats.contains(&seat)));
        let mut agreed = BTreeMap::new();
        for node in &self.exited {
            let outcome = node.outcome.as_ref().unwrap();
            assert!(outcome.is_err() || all_finished, "false success");
            let wire = node.last_wire.map(|wire| &self.wires[wire]);
            if let Some(wire) = wire.filter(|wire| !wire.cut && !wire.abandoned) {
                assert_eq!(*agreed.entry(wire.hub).or_insert(outcome), outcome, "outcomes differ");
            }
            if self.hazard == 0.0 {
                assert_eq!(outcome, &Ok(()), "a job without faults failed");
            }
        }
    }
}

#[test]
fn no_schedule_hangs_succeeds_falsely_or_splits_the_outcome() {
    let mut codes = BTreeMap::<u8, u32>::new();
    let mut successful_restarts = 0;
    for seed in 0..SCHEDULES {
        let world = std::panic::catch_unwind(|| {
            let mut world = World::new(seed);
            world.run();
            world.check();
            world
        });
        for node in world.unwrap_or_else(|_| panic!("seed {seed}")).exited {
            let code = node.outcome.unwrap().map_or_else(|failure| failure.exit_code(), |()| 0);
            *codes.entry(code).or_default() += 1;
            successful_restarts += u32::from(code == 0 && node.launched.len() > 1);
        }
    }
    // The schedules must reach every kind of ending, or the checks above prove little.
    for code in [0, 1, 65, 75, 143] {
        assert!(codes.get(&code).is_some_and(|&count| count > 50), "{codes:?}");
    }
    assert!(successful_restarts > 50, "{successful_restarts}");
}
