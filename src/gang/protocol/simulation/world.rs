//! The simulated job, and what has really happened in it.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::base::cluster::{Member, Peer, Role};
use crate::base::outcome::Outcome;
use crate::gang::protocol::action::{LocalNode, Report};
use crate::gang::protocol::endpoint::Endpoint;
use crate::gang::protocol::ids::{ConnectionId, Epoch, LinkId, NodeId, Past};
use crate::gang::protocol::link::Received;
use crate::gang::protocol::message::{Down, Members, Participant, Registration, Up};
use crate::gang::protocol::rules::{Elastic, Rules, TICK, Timeouts};
use crate::gang::protocol::status::NodeStatus;

/// One schedule in this many has up to 64 nodes.
const LARGE_EVERY: u64 = 61;
pub const PEER_TIMEOUT_STEPS: u32 = 30;

/// SplitMix64. A crate's generator would take much of the time in a debug build.
pub struct Rng(u64);

impl Rng {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)) as usize % bound
    }

    pub fn steps(&mut self, bound: u32) -> u32 {
        self.below(bound as usize) as u32
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        probability > 0.0 && (self.below(1_000_000) as f64) < probability * 1e6
    }
}

/// A connection between two containers, which are known by their serial numbers.
#[derive(Default)]
pub struct Wire {
    pub follower: u32,
    pub leader: u32,
    /// It goes ahead of all that is in `down`, and holds the leader's login key.
    pub welcome: Option<Option<String>>,
    /// The hub has yet to read which link this connection takes up.
    pub is_resuming: bool,
    pub up: VecDeque<Received<Up>>,
    pub down: VecDeque<Received<Down>>,
    /// Until then nothing goes up, and nothing down. After a cut, each end's TCP backs off alone.
    pub blocked_until: [u32; 2],
    pub is_closed_by_follower: bool,
    pub is_closed_by_leader: bool,
}

#[derive(Default)]
pub struct Local {
    pub node: usize,
    pub container: u32,
    /// The container whose login key it has been given.
    pub authorised: Cell<u32>,
    pub listens: Cell<bool>,
    pub idle: Cell<Duration>,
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
pub type AttemptId = (u32, Epoch);

/// One life of a node.
pub struct Container {
    pub endpoint: Endpoint,
    pub registration: Registration,
    pub local: Rc<Local>,
    pub has: Life,
}

#[derive(Default)]
pub struct Life {
    pub dialling: Option<Past>,
    pub redialling: Option<ConnectionId>,
    /// The latest on which it was admitted, and that leader's container.
    pub link: Option<(LinkId, u32)>,
    /// The next things that its supervisor will report, and from when.
    pub pending: VecDeque<Report>,
    pub busy_until: u32,
    pub launched: Vec<AttemptId>,
    pub launched_on: Option<LinkId>,
    pub running: bool,
    /// Its ranks have got SIGKILL.
    pub is_killing: bool,
    /// It waits for the other members' data.
    pub is_held: bool,
    pub listens_at: Option<u32>,
    pub signals: u32,
    /// The leader's upload ends only when all `uploaders` have `left`.
    pub uploaders: Vec<NodeId>,
    pub left: Vec<NodeId>,
    /// The number of the last note, by the link that it came over.
    pub notes: BTreeMap<(u32, u64), u32>,
    pub notes_sent: u32,
    pub killed_by_platform_at: Option<u32>,
    pub is_only_warned: bool,
    pub has_exited: bool,
}

impl Container {
    /// Itself, for the leader and for a node that was never admitted.
    pub fn leader(&self) -> u32 {
        self.has.link.map_or(self.local.container, |(_, leader)| leader)
    }
}

pub struct Node {
    pub registration: Registration,
    pub starts_at: Option<u32>,
    pub container: Option<Box<Container>>,
    /// Its connections to a leader that either end may still use.
    pub wires: Vec<(ConnectionId, Wire)>,
    pub cut_until: u32,
    /// Until then, a further blip would run into the last.
    pub recovers_until: u32,
    /// Its ranks always fail.
    pub is_sick: bool,
    /// It crashes soon after each start, for as long as the job lasts.
    pub flaps: bool,
}

/// What really happened in an attempt, whatever the hub has heard of it.
pub struct Attempt {
    pub began: u32,
    pub members: Members,
    pub listening: BTreeSet<NodeId>,
    pub seated: BTreeSet<NodeId>,
    pub finished: BTreeSet<NodeId>,
    /// The link on which each member was started, and that its rank belongs to.
    pub links: BTreeMap<NodeId, Option<LinkId>>,
}

pub struct Ending {
    pub outcome: Outcome,
    pub leader: u32,
    pub link: Option<LinkId>,
    pub launches: usize,
}

/// A schedule leaves some kinds of fault out, or else few jobs would live to see a restart.
#[derive(Default)]
pub struct Faults {
    /// The chance of each kind, for each node at each step.
    pub hazard: f64,
    pub crashes: bool,
    pub cuts: bool,
    pub resets: bool,
    pub stops: bool,
    pub failures: bool,
    /// Only resets and cuts that must cost nothing, on a network that is otherwise prompt.
    pub only_blips: bool,
}

pub struct World {
    pub rng: Rng,
    pub rules: Rc<Rules>,
    pub faults: Faults,
    pub now: Instant,
    pub step: u32,
    pub nodes: Vec<Node>,
    pub containers: u32,
    pub links: u64,
    /// The node behind each id that has been used.
    pub ids: BTreeMap<NodeId, usize>,
    pub attempts: BTreeMap<AttemptId, Attempt>,
    /// Under which leader each node's upload succeeded.
    pub uploaded: BTreeSet<(u32, NodeId)>,
    /// Links over which a node has heard an outcome, and those where that was not the job's.
    pub told: BTreeSet<LinkId>,
    pub sent_away: BTreeSet<LinkId>,
    /// Links on which the hub alone saw a reset. It cannot tell that from a kill.
    pub half_open: BTreeSet<LinkId>,
    /// The leader has just reported a save.
    pub is_saving: bool,
    pub endings: Vec<Ending>,
    pub events: BTreeSet<&'static str>,
}

/// Roles are dealt at random, so that ids are in another order than ranks.
fn any_members(rng: &mut Rng, size: usize, hub: usize) -> Vec<Member> {
    use Role::*;
    let chief = rng.below(size * 2);
    let mut counts = BTreeMap::new();
    let member = |node| {
        let other = [Worker, Worker, Worker, Worker, Ps, Ps, Controller, Evaluator][rng.below(8)];
        let role = if node == chief { Chief } else { other };
        let index = *counts.entry(role).and_modify(|count| *count += 1).or_insert(0);
        Member { joins: node == hub || rng.chance(0.9), ..member(node, role, index) }
    };
    (0..size).map(member).collect()
}

pub fn member(node: usize, role: Role, index: u32) -> Member {
    Member {
        role,
        index,
        node_rank: index,
        host: Some(format!("n{node}")),
        port: None,
        joins: true,
    }
}

pub fn registration(node: usize, member: Member) -> Registration {
    Registration {
        id: NodeId(node),
        usual_rank: Some(member.node_rank),
        peer: Peer { member, procs: 1, address: None },
        hostname: format!("n{node}"),
        awaited: true,
        uploads: false,
    }
}

/// Workers, of which the first leads, and now and then a server.
fn elastic_members(rng: &mut Rng, size: usize) -> (Vec<Member>, Elastic) {
    let mut members = Vec::from_iter((0..size).map(|node| member(node, Role::Worker, node as u32)));
    let max = (size - rng.below(size.div_ceil(3) + 1)).max(2);
    let has_server = rng.chance(0.15);
    members.extend(has_server.then(|| member(size, Role::Ps, 0)));
    let min = if has_server || rng.chance(0.25) { max } else { max - rng.below(max) };
    let (is_open, last_call) = (!has_server && rng.chance(0.5), TICK * rng.steps(15));
    (members, Elastic { min, max, is_open, last_call })
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng(seed);
        let is_elastic = rng.chance(0.6);
        let size = match seed % LARGE_EVERY {
            0 => 64 - (seed / LARGE_EVERY) as usize % 60,
            _ => 1 + usize::from(is_elastic) + rng.below(4),
        };
        // A large gang would never get started at a small one's rate of faults.
        let hazard = [0.0, 0.001, 0.003, 0.01, 0.03][rng.below(5)] * (4.0 / size as f64).min(1.0);
        let faults = match rng.chance(0.15) {
            true => Faults { only_blips: true, ..Faults::default() },
            false => Faults {
                hazard,
                crashes: rng.chance(0.7),
                cuts: rng.chance(0.5),
                resets: rng.chance(0.5),
                stops: rng.chance(0.4),
                failures: rng.chance(0.6),
                only_blips: false,
            },
        };
        let hub = if is_elastic { 0 } else { rng.below(size) };
        let (members, elastic) = match is_elastic.then(|| elastic_members(&mut rng, size)) {
            Some((members, size)) => (members, Some(size)),
            None => (any_members(&mut rng, size, hub), None),
        };
        let hazard = faults.hazard;
        let node = |(node, member): (usize, &Member)| {
            let is_expendable = elastic.is_some() && node > 0 && member.role.trains();
            let is_late =
                elastic.is_some_and(|it| is_expendable && node >= it.min && rng.chance(0.4));
            let starts_at = rng.steps(if is_late { 45 } else { 10 });
            let mut registration = Registration {
                awaited: rng.chance(if member.role == Role::Ps { 0.1 } else { 0.8 }),
                uploads: rng.chance(0.7),
                ..registration(node, member.clone())
            };
            registration.awaited |= is_elastic && member.role.trains();
            let is_open = elastic.is_some_and(|size| size.is_open);
            registration.usual_rank.take_if(|_| is_expendable && is_open && rng.chance(0.7));
            let is_odd = is_expendable && hazard > 0.0 && node < 4;
            Node {
                registration,
                starts_at: (member.joins && !rng.chance(hazard)).then_some(starts_at),
                container: None,
                wires: Vec::new(),
                cut_until: 0,
                recovers_until: 0,
                is_sick: is_odd && faults.failures && rng.chance(0.1),
                flaps: is_odd && rng.chance(0.03),
            }
        };
        let nodes = members.iter().enumerate().map(node).collect();
        let is_listed =
            |(id, _): &(NodeId, Member)| id.0 == 0 || elastic.is_none_or(|it| !it.is_open);
        let rules = Rules {
            listed: (0..).map(NodeId).zip(members).filter(is_listed).collect(),
            hub: NodeId(hub),
            max_restarts: rng.steps(4),
            timeouts: Timeouts {
                join: TICK * 60,
                peer: TICK * PEER_TIMEOUT_STEPS,
                stall: Some(TICK * 50),
                stop_grace: rng.chance(0.5).then_some(TICK * 10),
                failure_grace: TICK * 10,
            },
            elastic,
            keeps_checkpoints: rng.chance(0.5),
        };
        let (ids, attempts, uploaded, told, sent_away, half_open, endings, events) =
            Default::default();
        Self {
            rng,
            rules: Rc::new(rules),
            faults,
            now: Instant::now(),
            step: 0,
            nodes,
            containers: 0,
            links: 0,
            ids,
            attempts,
            uploaded,
            told,
            sent_away,
            half_open,
            is_saving: false,
            endings,
            events,
        }
    }

    /// For faults of the node's own work.
    pub fn fails(&mut self, weight: f64) -> bool {
        self.faults.failures && self.rng.chance(self.faults.hazard * weight)
    }

    pub fn hub(&self) -> usize {
        self.rules.hub.0
    }

    pub fn role(&self, node: usize) -> Role {
        self.nodes[node].registration.peer.member.role
    }

    pub fn is_awaited(&self, node: usize) -> bool {
        let joining =
            self.nodes.iter().map(|it| &it.registration).filter(|it| it.peer.member.joins);
        self.nodes[node].registration.awaited || joining.into_iter().all(|it| !it.awaited)
    }

    /// The serial number of the container that the node runs in, if it runs.
    pub fn serial(&self, node: usize) -> Option<u32> {
        Some(self.nodes[node].container.as_ref()?.local.container)
    }

    pub fn wire(&mut self, id: ConnectionId) -> Option<&mut Wire> {
        assert_ne!(id.link.node, self.rules.hub, "the local link reached the transport");
        let wires = &mut self.nodes[self.ids[&id.link.node]].wires;
        wires.iter_mut().find(|(known, _)| *known == id).map(|(_, wire)| wire)
    }
}
