//! Describes a job to the gang, and reads what the join found out.

use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use tracing::Level;

use super::state::Phase;
use super::status;
use super::steps::Node;
use crate::base::cluster::{Member, Roster, is_local_host};
use crate::base::error::Result;
use crate::gang::{
    self, Gang, Identity, JoinOptions, LocalNode, NodeId, NodeStatus, Participant, Registration,
    Rules, Timeouts,
};
use crate::job::framework::Layout;
use crate::job::plan::{Assignment, Job};
use crate::job::settings::{Ending, LogFormat, LogLevel};
use crate::node::logs::messages;

/// Without a control channel the node is a gang of one, and all else is the same.
fn rules(job: &Job) -> Rules {
    let (mut members, mut hub) = (job.cluster.members.clone(), job.cluster.hub);
    if !job.has_gang() {
        hub = job.cluster.me;
        members.iter_mut().enumerate().for_each(|(place, member)| member.joins = place == hub);
    }
    let (limits, size) = (&job.limits, job.cluster.elastic);
    // In an open job the other training nodes are only placeholders for a plan.
    let is_listed = |(id, member): &(NodeId, Member)| {
        id.0 == hub || !member.role.trains() || size.is_none_or(|size| !size.is_open)
    };
    Rules {
        listed: (0..).map(NodeId).zip(members).filter(is_listed).collect(),
        elastic: size.map(|size| gang::Elastic {
            min: size.min as usize,
            max: size.max as usize,
            is_open: size.is_open,
            last_call: limits.last_call,
        }),
        keeps_checkpoints: job.checkpoint.is_some(),
        hub: NodeId(hub),
        max_restarts: limits.max_restarts,
        timeouts: Timeouts {
            join: limits.join_timeout,
            peer: limits.peer_timeout,
            stall: limits.stall_timeout,
            stop_grace: limits.stop_grace,
            failure_grace: limits.failure_grace,
        },
    }
}

/// Sets up this node's messages and logs the job's warnings. Returns what messages call the node.
pub fn introduce(job: &Job) -> String {
    messages::set_level(match job.logs.level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    });
    if job.logs.format == LogFormat::Json {
        messages::write_json(&job.node.name);
    }
    let (own, rules, id) = (job.me(), rules(job), NodeId(job.cluster.own_id()));
    let label = if rules.listed.contains_key(&id) { rules.label(id) } else { own.label() };
    if label != own.label() {
        messages::speak_as(format!("{} {}", own.role, own.index));
    }
    job.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    if job.has_gang() && own.host.is_some() { label } else { job.node.name.clone() }
}

pub fn only_address(job: &Job) -> Option<IpAddr> {
    job.has_gang().then(|| gang::only_address(&rules(job))).flatten()
}

pub fn join(node: &Rc<Node>) -> Result<Gang> {
    let (job, cluster) = (&node.job, &node.job.cluster);
    let mut peer = Assignment::provisional(job, &job.command).me().clone();
    peer.member = Member { index: cluster.own_index(), ..job.me().clone() };
    let registration = Registration {
        id: NodeId(cluster.own_id()),
        peer,
        usual_rank: cluster.usual_rank(),
        hostname: if job.node.renames_host { &job.node.name } else { &job.facts.hostname }.clone(),
        awaited: job.node.ending == Ending::Awaited,
        uploads: !job.outputs.is_empty(),
    };
    let identity = Identity {
        job_id: cluster.job_id.clone(),
        shape: job.shape(),
        program: job.command.program_and_script(),
        token: job.network.gang.as_ref().and_then(|gang| gang.token.clone()),
        trust_network: job.network.gang.as_ref().is_some_and(|gang| gang.trust_network),
    };
    Gang::join(JoinOptions {
        rules: rules(job),
        identity,
        registration,
        port: job.gang_port(),
        awaited_port: cluster.awaited_port.filter(|_| job.has_gang()),
        local: node.clone(),
    })
}

impl LocalNode for Node {
    fn login_key(&self) -> Option<String> {
        self.tools.keys.as_ref().map(|keys| keys.login.clone())
    }

    fn authorise(&self, key: &str) {
        if let Some(Err(error)) = self.tools.keys.as_ref().map(|keys| keys.authorise_leader(key)) {
            tracing::warn!("the leader will not be able to log in: {error}");
        }
    }

    fn idle(&self) -> Duration {
        let attempt = self.state.lock().attempts.last().copied();
        let may_stall = self.job.limits.stall_timeout.is_some()
            && self.state.lock().phase() == Some(Phase::Training);
        let Some(attempt) = attempt.filter(|_| may_stall) else {
            return Duration::ZERO;
        };
        let heartbeat = self.tools.rank_files().ok().and_then(|files| files.since_heartbeat());
        let signs = [self.state.lock().output.since_output(), heartbeat];
        signs.into_iter().flatten().fold(attempt.began.elapsed(), Duration::min)
    }

    fn status(&self) -> NodeStatus {
        status::describe(self)
    }

    /// This asks the kernel and does not connect: a proxy would accept any call, and a server may
    /// count its callers.
    fn server_listens(&self, members: &[Participant]) -> bool {
        let (job, roster) = (&self.job, roster(&self.job, members));
        let layout = Layout::new(&roster, job.network.base_port.value, true);
        let port = layout.own_task().and_then(|task| task.port().ok());
        // Servers on one machine may share a port, each at a loopback address of its own.
        let only = gang::loopback_of(job.me().host.as_deref());
        let is_ours = |at: &IpAddr| at.is_unspecified() || only.is_none_or(|own| own == *at);
        port.is_some_and(|port| crate::os::host::listeners(port).iter().any(is_ours))
    }
}

/// `dialled_from` is the address from which this node reached the leader.
pub fn assignment(
    node: &Node,
    attempt: u32,
    members: &[Participant],
    dialled_from: Option<IpAddr>,
) -> Assignment {
    let roster = roster(&node.job, members);
    Assignment {
        attempt,
        interface: interface(&node.job, &roster, dialled_from),
        roster,
        command: node.command.borrow().clone(),
        files: node.tools.runtime_files(),
        resume_from: None,
    }
}

/// The attempt's members, and then those that never run trainit.
fn roster(job: &Job, members: &[Participant]) -> Roster {
    let listed = Assignment::provisional(job, &job.command).roster;
    if !job.has_gang() {
        return listed;
    }
    let place = |id: usize| members.iter().position(|member| member.id == NodeId(id));
    let mut peers: Vec<_> = members.iter().map(|member| member.peer.clone()).collect();
    peers.extend(listed.peers.into_iter().filter(|peer| !peer.member.joins));
    // The hub's name for itself may resolve nowhere else. The one that this node dialled does.
    let hub = job.cluster.hub;
    let dialled = job.cluster.members[hub].host.as_ref().filter(|host| !is_local_host(host));
    let own = place(hub).and_then(|hub| peers[hub].member.host.as_mut());
    if let Some((own, dialled)) = own.zip(dialled)
        && own.parse::<IpAddr>().is_err()
    {
        own.clone_from(dialled);
    }
    // The hub sends the launch order to the attempt's members alone.
    Roster { peers, me: place(job.cluster.own_id()).unwrap_or_default() }
}

/// The interface that the control channel itself used is one that reaches the peers.
fn interface(job: &Job, roster: &Roster, dialled_from: Option<IpAddr>) -> Option<String> {
    let mut addresses: Vec<_> =
        roster.peers[roster.me].address.into_iter().chain(dialled_from).collect();
    // A node on the leader's own machine may have reached it over loopback.
    addresses.sort_by_key(IpAddr::is_loopback);
    let holder = |address: &IpAddr| {
        let holds = |own: &IpAddr| own == address || (own.is_loopback() && address.is_loopback());
        let mut interfaces = crate::os::host::interfaces().into_iter();
        Some(interfaces.find(|interface| interface.addresses.iter().any(holds))?.name)
    };
    job.network.interface.clone().or_else(|| addresses.iter().find_map(holder))
}
