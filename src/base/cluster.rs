//! Who takes part in a job. Platforms produce a `Cluster`, the join turns it into a `Roster`, and
//! frameworks read that; the two sides meet nowhere else.

use std::fmt::{self, Display};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Chief,
    Worker,
    Ps,
    Controller,
    Evaluator,
}

impl Role {
    /// Whether nodes of this role hold ranks and count towards `num_nodes`.
    pub fn trains(self) -> bool {
        matches!(self, Self::Chief | Self::Worker)
    }
}

impl Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Chief => "chief",
            Self::Worker => "worker",
            Self::Ps => "ps",
            Self::Controller => "controller",
            Self::Evaluator => "evaluator",
        })
    }
}

/// One copy of trainit in the job. Where the platform starts a copy per rank, several members
/// share a `node_rank`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub role: Role,
    /// Its place within its role.
    pub index: u32,
    /// Its node's place among the training nodes; for other roles, within the role.
    pub node_rank: u32,
    /// Its name or address as the platform spells it, if the platform lists it.
    pub host: Option<String>,
    /// The framework port that the platform gave it.
    pub port: Option<u16>,
    /// False for a member that never runs trainit, so nobody waits for it.
    pub joins: bool,
}

/// The job as the platform describes it, before any network traffic.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Cluster {
    /// `None` when no platform is in sight.
    pub platform: Option<&'static str>,
    pub job_id: Option<String>,
    /// In the same order on every node. A position in this list is a listed node's id.
    pub members: Vec<Member>,
    /// This copy's position.
    pub me: usize,
    /// The node that the others dial: training node 0, or the first server if trainers are unlisted.
    pub hub: usize,
    /// Other users run on the same hosts, so an address proves nothing.
    pub shared_hosts: bool,
    /// The platform may hold the other nodes back until this port of the hub's answers.
    pub awaited_port: Option<u16>,
    /// `None` where every attempt has every member.
    pub elastic: Option<Elastic>,
}

/// A job whose training nodes come and go. Its `members` say where each would be in a full job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Elastic {
    pub min: u32,
    pub max: u32,
    /// The training nodes are not listed, so any number may join.
    pub is_open: bool,
    /// This node, if it is one of those and does not lead.
    pub stranger: Option<Stranger>,
    /// Only its address says that this node leads, which other nodes on its machine share.
    pub leads_by_address: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stranger {
    /// Drawn at random, as no list gives it one.
    pub id: usize,
    /// From the platform or the user.
    pub rank: Option<u32>,
}

impl Cluster {
    fn stranger(&self) -> Option<Stranger> {
        self.elastic?.stranger
    }

    /// What the gang knows this node by, whatever its rank.
    pub fn own_id(&self) -> usize {
        self.stranger().map_or(self.me, |stranger| stranger.id)
    }

    /// The node rank that it has unless nodes come or go.
    pub fn usual_rank(&self) -> Option<u32> {
        self.stranger().map_or(Some(self.members[self.me].node_rank), |stranger| stranger.rank)
    }

    /// Tells it from the others of its role, in the record and in messages. A node with no rank
    /// gets a number that no ranked node has.
    pub fn own_index(&self) -> u32 {
        let by_chance = |stranger: Stranger| 1_000_000 + (stranger.id % 9_000_000) as u32;
        let of_stranger = self.stranger().map(|it| it.rank.unwrap_or_else(|| by_chance(it)));
        of_stranger.unwrap_or(self.members[self.me].index)
    }
}

/// A member once it has joined.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    /// `host` is always known after a join: the listed name, else the address it was seen at.
    pub member: Member,
    /// How many ranks it holds.
    pub procs: u32,
    /// The address at which the hub reaches it; unknown without a join.
    pub address: Option<IpAddr>,
}

/// The members of one attempt in rank order, and then those that never run trainit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Roster {
    pub peers: Vec<Peer>,
    /// This copy's position in `peers`, which need not be its id.
    pub me: usize,
}

impl Member {
    /// What messages call it.
    pub fn label(&self) -> String {
        self.host.clone().unwrap_or_else(|| format!("{} {}", self.role, self.index))
    }
}

/// Whether every machine takes the address for its own, so that it cannot be told to another.
pub fn is_local_address(address: IpAddr) -> bool {
    let address = address.to_canonical();
    address.is_loopback() || address.is_unspecified()
}

/// As `is_local_address`, for a name or an address.
pub fn is_local_host(host: &str) -> bool {
    let name = host.trim_end_matches('.').to_ascii_lowercase();
    let first_label = name.split('.').next().unwrap_or_default();
    matches!(first_label, "localhost" | "localhost4" | "localhost6" | "ip6-localhost")
        || name.ends_with(".localhost")
        || name.parse().is_ok_and(is_local_address)
}

/// A rank's place in the job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Placement {
    pub rank: u32,
    pub world_size: u32,
    pub local_rank: u32,
    pub local_size: u32,
}
