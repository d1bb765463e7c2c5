//! Describes a job to the gang, and reads what the join found out.

use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use tracing::Level;

use super::status;
use super::steps::Node;
use crate::base::cluster::{Roster, is_local_host};
use crate::base::error::Result;
use crate::gang::{self, Attendee, Entrant, Gang, Identity, Rules, Setup};
use crate::job::framework::Layout;
use crate::job::plan::{Assignment, Job};
use crate::job::settings::{Ending, LogFormat, LogLevel};
use crate::node::logs::messages;

/// Without a control channel the node is a gang of one, and all else is the same.
fn rules(job: &Job) -> Rules {
    let (mut members, mut hub) = (job.cluster.members.clone(), job.cluster.hub);
    if !job.has_gang() {
        hub = job.cluster.me;
        members.iter_mut().enumerate().for_each(|(seat, member)| member.joins = seat == hub);
    }
    Rules { members, hub, limits: job.limits.clone() }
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
    let (own, label) = (job.me(), rules(job).label(job.cluster.me));
    if label != own.label() {
        messages::speak_as(format!("{} {}", own.role, own.index));
    }
    job.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    if job.has_gang() && own.host.is_some() { label } else { job.node.name.clone() }
}

pub fn join(node: &Rc<Node>) -> Result<Gang> {
    let Node { job, tools, .. } = &**node;
    let (cluster, rules) = (&job.cluster, rules(job));
    let entrant = Entrant {
        seat: cluster.me,
        peer: Assignment::provisional(job, &job.command).me().clone(),
        hostname: if job.node.renames_host { &job.node.name } else { &job.facts.hostname }.clone(),
        awaited: job.node.ending == Ending::Awaited,
        uploads: !job.outputs.is_empty(),
        attempt: 0,
    };
    let identity = Identity {
        job_id: cluster.job_id.clone(),
        shape: job.shape(),
        program: job.command.program_and_script(),
        members: rules.members.clone(),
        token: job.network.gang.as_ref().and_then(|gang| gang.token.clone()),
        trust_network: job.network.gang.as_ref().is_some_and(|gang| gang.trust_network),
    };
    let (for_keys, for_heartbeat) = (tools.clone(), tools.clone());
    let (for_idle, for_status) = (node.state.clone(), node.state.clone());
    let for_server = job.clone();
    let watches_stalls = job.limits.stall_timeout.is_some();
    Gang::join(Setup {
        rules,
        identity,
        entrant,
        port: job.gang_port(),
        awaited_port: cluster.awaited_port.filter(|_| job.has_gang()),
        listens: Box::new(move |attendees| server_listens(&for_server, attendees)),
        login_key: tools.login_key(),
        authorise: Box::new(move |key| for_keys.authorise_leader(key)),
        idle: Box::new(move || {
            let state = for_idle.lock();
            let Some(attempt) = state.attempts.last().filter(|_| watches_stalls) else {
                return Duration::ZERO;
            };
            let signs = [state.output.since_output(), for_heartbeat.since_heartbeat()];
            signs.into_iter().flatten().fold(attempt.began.elapsed(), Duration::min)
        }),
        describe: Box::new(move || status::describe(&for_status)),
    })
}

/// The kernel is asked, not the port: a sidecar accepts any call, and a server may count its callers.
fn server_listens(job: &Job, attendees: &[Attendee]) -> bool {
    let roster = roster(job, attendees);
    let layout = Layout::new(&roster, job.network.base_port.value, true);
    let port = layout.own_task().and_then(|task| task.port().ok());
    // Servers on one machine may share a port, each at a loopback address of its own.
    let only = gang::loopback_of(job.me().host.as_deref());
    let is_ours = |at: &IpAddr| at.is_unspecified() || only.is_none_or(|own| own == *at);
    port.is_some_and(|port| crate::os::host::listeners(port).iter().any(is_ours))
}

/// `dialled_from` is the address from which this node reached the leader.
pub fn assignment(
    node: &Node,
    attempt: u32,
    attendees: &[Attendee],
    dialled_from: Option<IpAddr>,
) -> Assignment {
    let roster = roster(&node.job, attendees);
    Assignment {
        attempt,
        interface: interface(&node.job, &roster, dialled_from),
        roster,
        command: node.command.borrow().clone(),
        files: node.tools.runtime_files(),
    }
}

fn roster(job: &Job, attendees: &[Attendee]) -> Roster {
    let mut roster = Assignment::provisional(job, &job.command).roster;
    for attendee in attendees.iter().filter(|_| job.has_gang()) {
        if let Some(peer) = roster.peers.get_mut(attendee.seat) {
            *peer = attendee.peer.clone();
        }
    }
    // The hub's name for itself may resolve nowhere else. The one that this node dialled does.
    let hub = job.cluster.hub;
    let dialled = job.cluster.members[hub].host.as_ref().filter(|host| !is_local_host(host));
    if let Some((own, dialled)) = roster.peers[hub].member.host.as_mut().zip(dialled)
        && own.parse::<IpAddr>().is_err()
    {
        own.clone_from(dialled);
    }
    roster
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
