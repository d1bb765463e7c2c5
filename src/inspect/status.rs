//! `trainit status`: asks the jobs that run in this container what they are doing.

use std::collections::{BTreeSet, HashSet};
use std::io::Read;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::Duration;

use bytesize::ByteSize;
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Uid;

use crate::base::error::{Context, Error, Result};
use crate::base::outcome::{Exit, signal_name};
use crate::base::table::{one_line, table};
use crate::gang::{MemberStatus, NodeStatus};
use crate::node::status::{CheckpointStatus, JobStatus, SOCKET_PREFIX};
use crate::record::{self, Membership};

const CHANGES_SHOWN: usize = 5;
const ANSWER_DEADLINE: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: u64 = 64 << 20;

/// Returns what to print: a table or a line of JSON for each job, or for the one with this id.
pub fn run(job_id: Option<&str>, as_json: bool) -> Result<String> {
    let sockets = std::fs::read("/proc/net/unix")
        .or_infrastructure("cannot list this container's sockets")?;
    let sockets = String::from_utf8_lossy(&sockets);
    let names: BTreeSet<_> = (sockets.lines())
        .filter_map(|line| line.rsplit_once(" @").map(|(_, name)| name))
        .filter(|name| name.starts_with(SOCKET_PREFIX))
        .collect();
    let mut jobs: Vec<_> = std::thread::scope(|scope| {
        let asking: Vec<_> = names.iter().map(|name| scope.spawn(|| ask(name))).collect();
        asking.into_iter().filter_map(|answer| answer.join().ok()?).collect()
    });
    jobs.retain(|job| job_id.is_none() || job_id == job.job_id.as_deref());
    // Several nodes of one job may run here, and each would tell the same.
    let mut told = HashSet::new();
    jobs.retain(|job| {
        job.control_port.is_none_or(|port| !job.complete || told.insert((job.job_id.clone(), port)))
    });
    if jobs.is_empty() {
        return Err(Error::infrastructure("no trainit job answers here")
            .hint("run this in the job's container (`docker exec`, `kubectl exec`), as the job's user or root"));
    }
    if !as_json {
        return Ok(jobs.iter().map(describe).collect::<Vec<_>>().join("\n"));
    }
    let lines = jobs.iter().map(|job| serde_json::to_string(job).map(|line| line + "\n"));
    lines.collect::<Result<_, _>>().or_infrastructure("cannot write the status")
}

/// `None` for a job that has just ended, or is not ours to see.
fn ask(name: &str) -> Option<JobStatus> {
    let stream = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name).ok()?).ok()?;
    let (owner, me) = (getsockopt(&stream, sockopt::PeerCredentials).ok()?, Uid::effective());
    if owner.pid() == 0 || !(me.is_root() || me.as_raw() == owner.uid()) {
        return None;
    }
    stream.set_read_timeout(Some(ANSWER_DEADLINE)).ok()?;
    let mut answer = Vec::new();
    stream.take(MAX_ANSWER_BYTES).read_to_end(&mut answer).ok()?;
    serde_json::from_slice(&answer).ok()
}

fn describe(job: &JobStatus) -> String {
    let id = job.job_id.as_ref().map(|id| format!(" {id}")).unwrap_or_default();
    let platform =
        job.platform.as_ref().map(|name| format!(", platform {name}")).unwrap_or_default();
    let mut text =
        one_line(&format!("job{id}{platform}, attempt {}: {}", job.attempt, job.phase)) + "\n";
    if let Some(failure) = &job.failure {
        text += &(one_line(failure) + "\n");
    } else if !job.complete {
        text += "the leader has not answered, so this is one node's view\n";
    }
    text.extend(job.checkpoint.iter().map(CheckpointStatus::text));
    text.extend(job.membership.iter().map(membership));
    text += "\n";
    let header = ["NODE", "HOST", "PHASE", "FOR", "LAST OUTPUT", "NOTE"];
    text += &table(header, job.nodes.iter().map(node_row));
    let states = job.nodes.iter().filter_map(|member| Some((member, member.state.as_ref()?)));
    let processes: Vec<_> =
        states.flat_map(|(member, state)| process_rows(member, state)).collect();
    if !processes.is_empty() {
        text += "\n";
        text += &table(["PROCESS", "NODE", "PID", "STATE", "LAST OUTPUT"], processes);
    }
    text
}

fn membership(Membership { min_nodes, max_nodes, changes, .. }: &Membership) -> String {
    let latest = changes[changes.len().saturating_sub(CHANGES_SHOWN)..].iter().map(|change| {
        let age = span((record::now() - change.time) as u64);
        format!("  {age} ago, {}\n", one_line(&change.summary))
    });
    format!("nodes: {min_nodes} to {max_nodes}\n{}", String::from_iter(latest))
}

fn name_of(member: &MemberStatus) -> String {
    if member.spare { "spare".into() } else { format!("{} {}", member.role, member.index) }
}

fn node_row(member: &MemberStatus) -> [String; 6] {
    let (name, host) = (name_of(member), member.host.clone());
    let Some(state) = &member.state else {
        let phase = if member.absent.is_some() { "missing" } else { "joined" };
        let note = member.absent.clone().unwrap_or_default();
        return [name, host, phase.into(), "-".into(), "-".into(), note];
    };
    let transfer = state.transfer.as_ref().map(|transfer| {
        let done = ByteSize(transfer.done_bytes);
        transfer.total_bytes.map_or(done.to_string(), |total| {
            let percent = transfer.done_bytes as f64 / total as f64 * 100.0;
            format!("{done} of {} ({percent:.0}%)", ByteSize(total))
        })
    });
    // Nodes report every second.
    let silence = member.seconds_since_heard.filter(|&seconds| seconds > 2);
    let silence = silence.map(|seconds| format!("not heard from for {}", span(seconds)));
    let time = state.seconds_in_phase.map_or("-".into(), span);
    let note = silence.or(transfer).unwrap_or_default();
    [name, host, state.phase.clone(), time, ago(state.seconds_since_output), note]
}

fn process_rows(member: &MemberStatus, state: &NodeStatus) -> impl Iterator<Item = [String; 5]> {
    state.processes.iter().map(|process| {
        [
            process.rank.map_or(process.name.clone(), |rank| format!("rank {rank}")),
            name_of(member),
            process.pid.to_string(),
            match process.exit {
                None => "running".to_owned(),
                Some(Exit::Code(code)) => format!("exited {code}"),
                Some(Exit::Signal(signal)) => format!("killed by {}", signal_name(signal)),
            },
            ago(process.seconds_since_output),
        ]
    })
}

fn span(seconds: u64) -> String {
    humantime::format_duration(Duration::from_secs(seconds)).to_string()
}

fn ago(seconds: Option<u64>) -> String {
    seconds.map_or("-".into(), |seconds| format!("{} ago", span(seconds)))
}
