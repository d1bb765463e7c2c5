//! Runs whole gangs against seeded schedules of delays, cuts, crashes, stops and failures.
//!
//! Each container holds the product's `Endpoint`. This file stands in for the transport, the clock
//! and the supervisor.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::action::{Action, Event, LocalNode, Order, Report};
use super::endpoint::Endpoint;
use super::ids::{Counters, Epoch, LinkId, NodeId};
use super::membership::{Absence, Join};
use super::message::{Answer, Down, Login, Participant, Registration, Up};
use super::rules::{Rules, Timeouts};
use super::status::{MemberStatus, NodeStatus};
use crate::base::cluster::{Member, Peer, Role};
use crate::base::error::Error;
use crate::base::outcome::{Cause, Exit, Failure, Outcome};

const SCHEDULES: u64 = 20_000;
/// One schedule in this many has tens of nodes.
const LARGE_EVERY: u64 = 40;
const STEP: Duration = Duration::from_millis(100);
/// Far beyond the sum of every timeout, over every attempt.
const MAX_STEPS: u32 = 3000;
const PEER_TIMEOUT_STEPS: u32 = 30;

/// SplitMix64. A crate's generator would take much of the time in a debug build.
struct Rng(u64);

impl Rng {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)) as usize % bound
    }

    fn chance(&mut self, probability: f64) -> bool {
        (self.below(1_000_000) as f64) < probability * 1e6
    }
}

/// A connection between two containers, which are known by their serial numbers. `None` in a
/// queue is its end.
#[derive(Default)]
struct Wire {
    follower: u32,
    leader: u32,
    /// It goes ahead of all that is in `down`.
    welcome: Option<Answer>,
    up: VecDeque<Option<Up>>,
    down: VecDeque<Option<Down>>,
    cut: bool,
    /// The leader crashed, or closed it while the follower still held it.
    abandoned: bool,
    closed_by_follower: bool,
}

#[derive(Default)]
struct Local {
    node: usize,
    container: u32,
    /// The container whose login key it has been given.
    authorised: Cell<u32>,
    listens: Cell<bool>,
    idle: Cell<Duration>,
}

impl LocalNode for Local {
    fn login_key(&self) -> Option<String> {
        Some(self.container.to_string())
    }

    fn authorise(&self, key: &str) {
        self.authorised.set(key.parse().unwrap());
    }

    fn server_listens(&self, _: &[Participant]) -> bool {
        self.listens.get()
    }

    fn idle(&self) -> Duration {
        self.idle.get()
    }

    /// Its one number says whose it is.
    fn status(&self) -> NodeStatus {
        NodeStatus { seconds_in_phase: Some(self.node as u64), ..NodeStatus::default() }
    }
}

/// The leader's container, and the epoch.
type AttemptId = (u32, Epoch);

/// One life of a node.
struct Container {
    endpoint: Endpoint,
    local: Rc<Local>,
    dialling: Option<Counters>,
    /// The latest wire on which it was admitted.
    wire: Option<usize>,
    /// The next thing that its supervisor will report.
    pending: Option<Report>,
    launched: Vec<AttemptId>,
    /// The wire that it had at its latest launch.
    launched_on: Option<usize>,
    running: bool,
    listens_at: Option<u32>,
    signals: u32,
    /// The leader's upload ends only when all `uploaders` have `left`.
    uploaders: Vec<NodeId>,
    left: Vec<NodeId>,
    killed_by_platform_at: Option<u32>,
    has_exited: bool,
}

impl Container {
    /// Itself, for the leader and for a node that was never admitted.
    fn leader(&self, wires: &[Wire]) -> u32 {
        self.wire.map_or(self.local.container, |wire| wires[wire].leader)
    }
}

struct Node {
    registration: Registration,
    starts_at: Option<u32>,
    container: Option<Box<Container>>,
    wires: Vec<usize>,
}

/// What really happened in an attempt, whatever the hub has heard of it.
#[derive(Default)]
struct Attempt {
    began: u32,
    listening: BTreeSet<usize>,
    finished: BTreeSet<usize>,
}

struct Ending {
    outcome: Outcome,
    leader: u32,
    wire: Option<usize>,
    launches: usize,
}

struct World {
    rng: Rng,
    rules: Rc<Rules>,
    /// The chance of each kind of fault, for each node at each step.
    hazard: f64,
    /// A schedule leaves some kinds out, or else few jobs would live to see a restart.
    crashes: bool,
    cuts: bool,
    stops: bool,
    now: Instant,
    step: u32,
    nodes: Vec<Node>,
    /// The nodes that run trainit, in rank order.
    ranked: Vec<usize>,
    containers: u32,
    wires: Vec<Wire>,
    attempts: BTreeMap<AttemptId, Attempt>,
    /// Under which leader each node's upload succeeded.
    uploaded: BTreeSet<(u32, usize)>,
    endings: Vec<Ending>,
}

/// Roles are dealt at random, so that ids are in another order than ranks.
fn members(rng: &mut Rng, size: usize, hub: usize) -> Vec<Member> {
    use Role::*;
    let chief = rng.below(size * 2);
    let mut counts = BTreeMap::new();
    let member = |node| {
        let other = [Worker, Worker, Worker, Worker, Ps, Ps, Controller, Evaluator][rng.below(8)];
        let role = if node == chief { Chief } else { other };
        let index = *counts.entry(role).and_modify(|count| *count += 1).or_insert(0);
        let joins = node == hub || rng.chance(0.9);
        Member { role, index, node_rank: index, host: Some(format!("n{node}")), port: None, joins }
    };
    (0..size).map(member).collect()
}

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = Rng(seed);
        let size = match seed % LARGE_EVERY {
            0 => 64 - (seed / LARGE_EVERY) as usize % 60,
            _ => 1 + rng.below(4),
        };
        // A large gang would never get started at a small one's rate of faults.
        let hazard = [0.0, 0.002, 0.01, 0.04][rng.below(4)] * (4.0 / size as f64).min(1.0);
        let hub = rng.below(size);
        let members = members(&mut rng, size, hub);
        let mut ranked: Vec<_> = (0..size).filter(|&node| members[node].joins).collect();
        ranked.sort_by_key(|&node| members[node].role);
        let node = |(node, member): (usize, &Member)| Node {
            registration: Registration {
                id: NodeId(node),
                peer: Peer { member: member.clone(), procs: 1, address: None },
                hostname: String::new(),
                awaited: rng.chance(if member.role == Role::Ps { 0.1 } else { 0.8 }),
                uploads: rng.chance(0.7),
            },
            starts_at: (member.joins && !rng.chance(hazard)).then(|| rng.below(10) as u32),
            container: None,
            wires: Vec::new(),
        };
        let nodes = members.iter().enumerate().map(node).collect();
        let rules = Rules {
            listed: (0..).map(NodeId).zip(members).collect(),
            hub: NodeId(hub),
            max_restarts: rng.below(4) as u32,
            timeouts: Timeouts {
                join: STEP * 60,
                peer: STEP * PEER_TIMEOUT_STEPS,
                stall: Some(STEP * 50),
                stop_grace: rng.chance(0.5).then_some(STEP * 10),
                failure_grace: STEP * 10,
            },
        };
        Self {
            crashes: rng.chance(0.7),
            cuts: rng.chance(0.6),
            stops: rng.chance(0.4),
            rng,
            rules: Rc::new(rules),
            hazard,
            now: Instant::now(),
            step: 0,
            nodes,
            ranked,
            containers: 0,
            wires: Vec::new(),
            attempts: BTreeMap::new(),
            uploaded: BTreeSet::new(),
            endings: Vec::new(),
        }
    }

    fn unlucky(&mut self) -> bool {
        self.rng.chance(self.hazard)
    }

    fn hub(&self) -> usize {
        self.rules.hub.0
    }

    fn is_server(&self, node: usize) -> bool {
        self.nodes[node].registration.peer.member.role == Role::Ps
    }

    fn is_awaited(&self, node: usize) -> bool {
        let awaited = |node: &usize| self.nodes[*node].registration.awaited;
        awaited(&node) || !self.ranked.iter().any(awaited)
    }

    /// The serial number of the container that the node runs in, if it runs.
    fn serial(&self, node: usize) -> Option<u32> {
        Some(self.nodes[node].container.as_ref()?.local.container)
    }

    fn run(&mut self) {
        let size = self.nodes.len();
        while self.nodes.iter().any(|node| node.container.is_some() || node.starts_at.is_some()) {
            assert!(self.step < MAX_STEPS, "hang");
            // Several rounds share one instant, so that messages cross in every order.
            for _ in 0..size * 3 {
                let node = self.rng.below(size);
                match self.rng.below(4) {
                    0 => self.deliver_up(node),
                    1 => self.deliver_down(node),
                    2 => self.work(node),
                    _ => self.dial(node),
                }
            }
            for node in 0..size {
                self.start_or_harm(node);
                self.deliver_up(node);
                self.deliver_down(node);
                self.tick(node);
            }
            (self.now, self.step) = (self.now + STEP, self.step + 1);
        }
    }

    fn start_or_harm(&mut self, node: usize) {
        if self.nodes[node].starts_at.take_if(|at| *at <= self.step).is_some() {
            self.start(node);
        }
        let Node { container: Some(container), wires, .. } = &mut self.nodes[node] else { return };
        let is_killed = container.killed_by_platform_at == Some(self.step);
        if is_killed || (self.crashes && self.rng.chance(self.hazard)) {
            self.crash(node);
        } else if self.cuts && self.rng.chance(self.hazard) {
            wires.last().into_iter().for_each(|&wire| self.wires[wire].cut = true);
        } else if self.stops && self.rng.chance(self.hazard) {
            container.killed_by_platform_at.get_or_insert(self.step + 50);
            let stop = Failure::new(Cause::Stopped { signal: 15 }, format!("n{node} stopped"));
            self.tell(node, Event::Report(Report::Stopped(stop)));
        }
    }

    fn start(&mut self, node: usize) {
        self.containers += 1;
        let local = Rc::new(Local { node, container: self.containers, ..Local::default() });
        let registration = self.nodes[node].registration.clone();
        let prepared = match self.unlucky() {
            true => Report::Failed(Error::data(format!("n{node} has bad data")).into()),
            false => Report::Prepared(Login::default()),
        };
        self.nodes[node].container = Some(Box::new(Container {
            endpoint: Endpoint::new(self.now, self.rules.clone(), registration, local.clone()),
            local,
            dialling: None,
            wire: None,
            pending: Some(prepared),
            launched: Vec::new(),
            launched_on: None,
            running: false,
            listens_at: None,
            signals: 0,
            uploaders: Vec::new(),
            left: Vec::new(),
            killed_by_platform_at: None,
            has_exited: false,
        }));
    }

    fn crash(&mut self, node: usize) {
        let (serial, silently) = (self.serial(node), self.rng.chance(0.3));
        for wire in &mut self.wires {
            wire.abandoned |= Some(wire.leader) == serial && !wire.closed_by_follower;
        }
        self.remove(node, silently);
        if self.step < 200 && self.rng.chance(0.6) {
            self.nodes[node].starts_at = Some(self.step + 1 + self.rng.below(19) as u32);
        }
    }

    fn remove(&mut self, node: usize, silently: bool) {
        let serial = self.nodes[node].container.take().unwrap().local.container;
        for wire in &mut self.wires {
            if wire.leader == serial {
                wire.down.push_back(None);
                wire.cut |= silently && !wire.closed_by_follower;
            } else if wire.follower == serial {
                wire.up.push_back(None);
                (wire.closed_by_follower, wire.cut) = (true, wire.cut || silently);
            }
        }
    }

    fn tick(&mut self, node: usize) {
        let Some(container) = &mut self.nodes[node].container else { return };
        container.local.idle.set(container.local.idle.get() + STEP);
        if container.listens_at == Some(self.step) && container.running {
            container.local.listens.set(true);
            let attempt = container.launched.last().unwrap();
            self.attempts.get_mut(attempt).unwrap().listening.insert(node);
        }
        if self.rng.chance(0.02 / self.nodes.len() as f64) {
            self.tell(node, Event::StatusWanted);
        }
        self.tell(node, Event::Tick);
    }

    fn dial(&mut self, node: usize) {
        let Some(container) = &self.nodes[node].container else { return };
        let (Some(counters), follower) = (container.dialling, container.local.container) else {
            return;
        };
        if let Some(wire) = self.nodes[node].wires.last().map(|&wire| &mut self.wires[wire])
            && wire.follower == follower
            && wire.welcome.is_some()
        {
            // The handshake is under way. If its wire is cut, it times out sooner or later.
            if wire.cut && self.rng.chance(0.1) {
                (wire.welcome, wire.follower) = (None, 0);
            }
            return;
        }
        let (hub, id) = (self.hub(), NodeId(node));
        let Some(leader) = &self.nodes[hub].container else { return };
        let (answer, leader) = (leader.endpoint.answer(id, None), leader.local.container);
        if let Answer::Refused { reason, .. } = answer {
            return self.tell(node, Event::DialFailed(reason));
        }
        if self.unlucky() {
            self.tell(hub, Event::Absent(id, Absence::Refused("wrong token".into())));
            return self.tell(node, Event::Refused(Error::settings("wrong token")));
        }
        let link = LinkId { node: id, serial: self.wires.len() as u64 };
        self.nodes[node].wires.push(self.wires.len());
        self.wires.push(Wire { follower, leader, welcome: Some(answer), ..Wire::default() });
        let registration = self.nodes[node].registration.clone();
        let join = Join { registration, counters, reached_at: None };
        self.tell(hub, Event::Joined(link, Box::new(join)));
    }

    /// The node's latest wire, unless it is cut. Now and then it is the one before, as the
    /// transport may still hold what it read from a link that has been closed since.
    fn readable_wire(&mut self, node: usize) -> Option<(usize, LinkId)> {
        let wire = match self.nodes[node].wires[..] {
            [.., earlier, _] if self.rng.chance(0.2) => earlier,
            [.., latest] if !self.wires[latest].cut => latest,
            _ => return None,
        };
        Some((wire, LinkId { node: NodeId(node), serial: wire as u64 }))
    }

    fn deliver_up(&mut self, node: usize) {
        let Some((wire, link)) = self.readable_wire(node) else { return };
        let Some(message) = self.wires[wire].up.pop_front() else { return };
        if self.serial(self.hub()) == Some(self.wires[wire].leader) {
            self.tell(self.hub(), Event::FromFollower(link, message));
        }
    }

    fn deliver_down(&mut self, node: usize) {
        let Some((index, link)) = self.readable_wire(node) else { return };
        let (wire, container) = (&mut self.wires[index], self.nodes[node].container.as_mut());
        let Some(container) = container.filter(|it| it.local.container == wire.follower) else {
            return;
        };
        if let Some(Answer::Welcome { login_key, .. }) = wire.welcome.take() {
            container.wire = container.dialling.take().map(|_| index).or(container.wire);
            self.tell(node, Event::Admitted(link, login_key));
        } else if let Some(message) = wire.down.pop_front() {
            self.tell(node, Event::FromHub(link, message));
        }
    }

    fn work(&mut self, node: usize) {
        let Some(container) = &mut self.nodes[node].container else { return };
        let Container { pending, uploaders, left, .. } = &mut **container;
        let can_end =
            |_: &mut _| self.rng.chance(0.4) && uploaders.iter().all(|id| left.contains(id));
        let Some(report) = pending.take_if(can_end) else { return };
        let attempt = container.launched.last().and_then(|id| self.attempts.get_mut(id));
        match (&report, attempt) {
            (Report::Finished, Some(attempt)) => _ = attempt.finished.insert(node),
            (Report::WoundUp(Ok(())), _) => {
                _ = self.uploaded.insert((container.leader(&self.wires), node))
            }
            (Report::Drained, _) => container.running = false,
            _ => {}
        }
        if matches!(report, Report::WoundUp(_)) {
            let note = Report::Note {
                to: vec![self.rules.hub],
                topic: super::message::Topic::Upload,
                text: node.to_string(),
            };
            self.tell(node, Event::Report(note));
        }
        self.tell(node, Event::Report(report));
    }

    fn tell(&mut self, node: usize, event: Event) {
        let Some(mut container) = self.nodes[node].container.take() else { return };
        container.endpoint.handle(self.now, event);
        while let Some(action) = container.endpoint.actions.pop_front() {
            self.perform(node, &mut container, action);
        }
        let leaves = container.has_exited && !container.endpoint.is_needed();
        self.nodes[node].container = Some(container);
        if leaves {
            self.remove(node, false);
        }
    }

    fn perform(&mut self, node: usize, container: &mut Container, action: Action) {
        match action {
            Action::Order(order) => self.obey(node, container, order),
            Action::SendUp(link, message) => self.wire(link).up.push_back(Some(message)),
            Action::SendDown(links, message) => {
                if let (Down::Start(counters, _), [_, ..]) = (&message, &links[..]) {
                    let budget = self.rules.max_restarts;
                    assert!(counters.restarts <= budget, "the budget is overspent");
                    self.attempt((container.local.container, counters.epoch));
                }
                for link in links {
                    self.wire(link).down.push_back(Some(message.clone()));
                }
            }
            Action::Close(link) if node == self.hub() => {
                let wire = self.wire(link);
                wire.abandoned |= !wire.closed_by_follower;
                wire.down.push_back(None);
            }
            Action::Close(link) => {
                self.wire(link).closed_by_follower = true;
                self.wire(link).up.push_back(None);
            }
            Action::Dial(counters) => container.dialling = Some(counters),
            Action::StopDialling => container.dialling = None,
            Action::LookUp(hosts) => {
                for (id, host) in hosts {
                    assert_eq!(host, format!("n{}", id.0));
                    container.endpoint.handle(self.now, Event::Absent(id, Absence::Unresolved));
                }
            }
            Action::Statuses(all) => all.iter().for_each(|all| self.check_statuses(all)),
            Action::AttachShell(..) => unreachable!("nobody asked for a shell"),
        }
    }

    fn wire(&mut self, link: LinkId) -> &mut Wire {
        assert_ne!(link.node, self.rules.hub, "the local link reached the transport");
        &mut self.wires[link.serial as usize]
    }

    fn attempt(&mut self, id: AttemptId) -> &Attempt {
        self.attempts.entry(id).or_insert(Attempt { began: self.step, ..Attempt::default() })
    }

    fn obey(&mut self, node: usize, container: &mut Container, order: Order) {
        match order {
            Order::Launch { epoch, members } => {
                let id = (container.leader(&self.wires), epoch);
                self.attempt(id);
                self.check_launch(node, container, id, &members);
                self.launch(node, container, id);
            }
            Order::Halt { .. } => {
                container.signals += u32::from(container.running);
                assert!(container.signals <= 1, "ranks were signalled twice");
                let ignored = self.rng.chance(self.hazard * 5.0);
                container.pending = (!ignored).then_some(Report::Drained);
            }
            Order::Kill => container.pending = Some(Report::Drained),
            Order::Reset { restarts } => {
                assert!((1..=self.rules.max_restarts).contains(&restarts), "restart {restarts}");
            }
            Order::WindUp { uploaders, .. } => {
                assert!(!container.running, "an upload began while ranks ran");
                if node == self.hub() {
                    let mut running = self.running_under(container).into_iter();
                    assert!(running.all(|it| it.launched_on != it.wire), "an upload began early");
                    container.uploaders = uploaders.nodes;
                    container.left.push(self.rules.hub);
                }
                let failed = self.unlucky().then(|| Error::infrastructure("upload failed").into());
                container.pending = Some(Report::WoundUp(failed.map_or(Ok(()), Err)));
            }
            Order::Lost(id) => assert!(node == self.hub() || id == self.rules.hub),
            Order::Note { from, text, .. } => {
                assert_eq!((node, text), (self.hub(), from.0.to_string()))
            }
            Order::Left(id) => container.left.push(id),
            Order::Say(news) => {
                assert!(self.hazard > 0.0 || !news.contains("gave up"), "a server went unnoticed");
            }
            Order::Exit(outcome) => {
                assert!(!container.running, "a node left its ranks behind");
                container.has_exited = true;
                let (wire, launches) = (container.wire, container.launched.len());
                let leader = container.leader(&self.wires);
                self.endings.push(Ending { outcome, leader, wire, launches });
            }
            Order::Warn { .. } => unreachable!("nobody was warned"),
        }
    }

    fn launch(&mut self, node: usize, container: &mut Container, id: AttemptId) {
        container.launched.push(id);
        container.launched_on = container.wire;
        (container.running, container.signals) = (true, 0);
        container.local.idle.take();
        container.local.listens.take();
        let listens = self.is_server(node) && !self.rng.chance(self.hazard * 10.0);
        container.listens_at = listens.then(|| self.step + 1 + self.rng.below(10) as u32);
        container.pending = if self.rng.chance(self.hazard * 5.0) {
            let exit = Exit::Code(node as u8 % 4 + 1);
            Some(Report::Failed(Failure::new(Cause::Rank { rank: None, exit }, "failed")))
        } else {
            let ends = self.is_awaited(node) || self.rng.chance(0.2);
            (ends && !self.unlucky()).then_some(Report::Finished)
        };
    }

    /// The containers whose ranks run, and to which this leader has a link.
    fn running_under(&self, leader: &Container) -> Vec<&Container> {
        let containers = self.nodes.iter().filter_map(|node| node.container.as_deref());
        let is_linked = |it: &Container| {
            let link = leader.endpoint.link_to(NodeId(it.local.node));
            link.is_some_and(|link| it.wire.is_none_or(|wire| wire as u64 == link.serial))
        };
        containers.filter(|it| it.running && is_linked(it)).collect()
    }

    fn check_launch(&self, node: usize, own: &Container, id: AttemptId, members: &[Participant]) {
        let ((leader, epoch), budget) = (id, self.rules.max_restarts);
        assert!(members.iter().map(|it| &it.id.0).eq(&self.ranked), "wrong members or ranks");
        assert!(!own.running, "attempts mix on one node");
        assert!(own.launched.iter().all(|earlier| earlier.1 < epoch), "an epoch did not grow");
        assert!(epoch.0 <= budget, "an epoch began without a restart");
        let led = self.attempts.keys().filter(|attempt| attempt.0 == leader).count();
        assert!(own.launched.len().max(led - 1) <= budget as usize, "too many restarts");
        assert_eq!(own.local.authorised.get(), leader, "the leader cannot log in");
        assert!(!own.endpoint.waits_for_nodes(), "ranks start while the awaited port is held");

        let hub = self.nodes[self.hub()].container.as_deref().unwrap_or(own);
        if hub.local.container == leader {
            let is_current = |it: &&Container| it.launched.last().unwrap().1 >= epoch;
            assert!(self.running_under(hub).iter().all(is_current), "attempts mix across nodes");
        }

        let Attempt { began, listening, finished, .. } = &self.attempts[&id];
        if !self.is_server(node) && self.step < began + PEER_TIMEOUT_STEPS {
            for server in self.ranked.iter().filter(|&&node| self.is_server(node)) {
                let is_up = listening.contains(server) || finished.contains(server);
                assert!(is_up, "a node started before the servers listened");
            }
        }
    }

    fn check_statuses(&self, all: &[MemberStatus]) {
        assert_eq!(all.len(), self.ranked.len());
        for MemberStatus { host, absent, state, .. } in all {
            if let Some(owner) = state.as_ref().and_then(|state| state.seconds_in_phase) {
                assert_eq!((host, absent), (&format!("n{owner}"), &None), "a status went astray");
            }
        }
    }

    fn check_endings(&self) {
        let is_complete = |leader: u32, attempt: &Attempt| {
            self.ranked.iter().all(|&node| {
                let uploads = self.nodes[node].registration.uploads;
                (attempt.finished.contains(&node) || !self.is_awaited(node))
                    && (self.uploaded.contains(&(leader, node)) || !uploads)
            })
        };
        let complete = self.attempts.iter().filter(|(id, attempt)| is_complete(id.0, attempt));
        let successful_leaders: Vec<_> = complete.map(|((leader, _), _)| leader).collect();
        let mut agreed = BTreeMap::new();
        for Ending { outcome, leader, wire, .. } in &self.endings {
            assert!(outcome.is_err() || successful_leaders.contains(&leader), "false success");
            if wire.is_none_or(|wire| !self.wires[wire].cut && !self.wires[wire].abandoned) {
                assert_eq!(*agreed.entry(leader).or_insert(outcome), outcome, "outcomes differ");
            }
            assert!(self.hazard > 0.0 || outcome.is_ok(), "a job without faults failed");
        }
    }
}

#[test]
fn no_schedule_hangs_succeeds_falsely_or_splits_the_outcome() {
    let mut seen = BTreeMap::<String, u32>::new();
    for seed in 0..SCHEDULES {
        let world = std::panic::catch_unwind(|| {
            let mut world = World::new(seed);
            world.run();
            world.check_endings();
            world
        });
        let world = world.unwrap_or_else(|_| panic!("seed {seed}"));
        for Ending { outcome, launches, .. } in &world.endings {
            let code = outcome.as_ref().map_or_else(Failure::exit_code, |()| 0);
            let mut kinds = vec![format!("code {code}")];
            if code == 0 && *launches > 1 {
                kinds.push("restarted".into());
                kinds.extend((world.nodes.len() > 20).then(|| "large and restarted".into()));
                let leaders: BTreeSet<_> = world.attempts.keys().map(|id| id.0).collect();
                kinds.extend((leaders.len() > 1).then(|| "leader came back".into()));
            }
            kinds.into_iter().for_each(|kind| *seen.entry(kind).or_default() += 1);
        }
    }
    // The schedules must reach every kind of ending, or the checks above prove little.
    let codes = ["code 0", "code 1", "code 65", "code 75", "code 143"];
    for kind in codes.into_iter().chain(["restarted", "large and restarted", "leader came back"]) {
        assert!(seen.get(kind).is_some_and(|&count| count > 50), "{kind}: {seen:?}");
    }
}
