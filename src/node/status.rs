//! Answers `trainit status`, on an abstract socket: that needs no writable folder and no clean-up.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use nix::unistd::Uid;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use super::logs::Activity;
use super::state::Phase;
use super::steps::Node;
use super::telemetry;
use crate::base::crypto::random_hex;
use crate::base::table::one_line;
use crate::data::checkpoint::Standing;
use crate::gang::{MemberStatus, NodeStatus, ProcessStatus, StatusQuery, Transfer};
use crate::record::{self, Membership, Save};

pub const SOCKET_PREFIX: &str = "trainit-status-";
/// After this the node answers for itself alone, as the leader may be what is wrong.
const LEADER_DEADLINE: Duration = Duration::from_secs(2);
const READER_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Debug, Serialize, Deserialize)]
pub struct JobStatus {
    pub job_id: Option<String>,
    pub platform: Option<String>,
    pub control_port: Option<u16>,
    /// The node that was asked, and its phase.
    pub node: String,
    pub phase: String,
    pub attempt: u32,
    /// Why the job ended, while a failed node is kept alive.
    pub failure: Option<String>,
    /// False when `nodes` holds this node alone, for want of an answer from the leader.
    pub complete: bool,
    pub nodes: Vec<MemberStatus>,
    /// `None` until the first attempt, and in a job that keeps no checkpoints.
    pub checkpoint: Option<CheckpointStatus>,
    /// `None` unless the job is elastic.
    pub membership: Option<Membership>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct CheckpointStatus {
    pub safe: Option<Save>,
    pub age_seconds: Option<u64>,
    pub trouble: Option<String>,
}

impl CheckpointStatus {
    /// As it stands now.
    pub fn new(safe: Option<Save>, trouble: Option<String>) -> Self {
        let age_seconds = safe.as_ref().map(|safe| safe.age_at(record::now()) as u64);
        Self { safe, age_seconds, trouble }
    }

    /// One line, and another for any trouble.
    pub fn text(&self) -> String {
        let safe = match self.safe.as_ref().zip(self.age_seconds) {
            Some((safe, age)) => {
                let age = humantime::format_duration(Duration::from_secs(age));
                format!("{} is safe, and {age} old", safe.label())
            }
            None => "no save is safe yet".into(),
        };
        let lines = [&safe].into_iter().chain(&self.trouble);
        lines.map(|line| format!("checkpoint: {}\n", one_line(line))).collect()
    }
}

pub fn describe(node: &Node) -> NodeStatus {
    let state = node.state.lock();
    let seconds = |output: &Activity| output.since_output().map(|idle| idle.as_secs());
    let current = state.processes.iter().filter(|process| process.attempt == state.attempt());
    let mut processes = Vec::from_iter(current.map(|process| ProcessStatus {
        name: process.name.clone(),
        rank: process.rank,
        pid: process.pid.as_raw(),
        exit: process.exit,
        seconds_since_output: seconds(&process.output),
    }));
    processes.sort_by_key(|process| process.rank);
    let span = state.phases.last().filter(|span| span.end.is_none());
    NodeStatus {
        phase: span.map_or("ended", |span| span.phase.name()).to_owned(),
        seconds_in_phase: span.map(|span| span.duration().as_secs()),
        transfer: node.data.progress().map(|(done_bytes, total)| Transfer {
            done_bytes,
            total_bytes: Some(total).filter(|&total| total > 0),
        }),
        seconds_since_output: seconds(&state.output),
        processes,
    }
}

/// A job runs just as well without it, so a failure is only logged.
pub async fn serve(node: Rc<Node>, query: StatusQuery) {
    let serve = async {
        let name = format!("{SOCKET_PREFIX}{}", random_hex().map_err(io::Error::other)?);
        let listener =
            std::os::unix::net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
        listener.set_nonblocking(true)?;
        let listener = UnixListener::from_std(listener)?;
        loop {
            let (mut asker, _) = listener.accept().await?;
            if may_ask(&asker) {
                let text = serde_json::to_vec(&gather(&node, &query).await)?;
                // An asker that has gone needs no answer.
                let _ = timeout(READER_DEADLINE, asker.write_all(&text)).await;
            }
        }
    };
    let Err(error): io::Result<std::convert::Infallible> = serve.await;
    tracing::debug!("`trainit status` will not find this job: {error}");
}

/// Other containers may share the network namespace, but their processes have no id in ours.
fn may_ask(asker: &UnixStream) -> bool {
    asker.peer_cred().is_ok_and(|peer| {
        [0, Uid::effective().as_raw()].contains(&peer.uid())
            && peer.pid().is_some_and(|pid| pid > 0)
    })
}

async fn gather(node @ Node { job, state, spawner, .. }: &Node, query: &StatusQuery) -> JobStatus {
    let all = timeout(LEADER_DEADLINE, query.ask()).await.ok().flatten();
    let (own, node) = (describe(node), spawner.label.clone());
    let state = state.lock();
    JobStatus {
        job_id: job.cluster.job_id.clone(),
        platform: job.cluster.platform.map(String::from),
        control_port: job.gang_port(),
        phase: own.phase.clone(),
        // A spare knows of attempts that it has no part in.
        attempt: state.attempt().max(state.changes.last().map(|it| it.attempt)).unwrap_or(0),
        membership: telemetry::membership(job)
            .map(|it| Membership { changes: state.changes.clone(), ..it }),
        failure: state.outcome.clone().and_then(Result::err).map(|failure| failure.summary),
        complete: all.is_some() || !job.has_gang(),
        nodes: all.filter(|_| job.has_gang()).unwrap_or_else(|| {
            let (host, role, index) =
                (job.node.name.clone(), job.me().role, job.cluster.own_index());
            vec![MemberStatus {
                host,
                role,
                index,
                spare: state.phase() == Some(Phase::Spare),
                absent: None,
                seconds_since_heard: Some(0),
                state: Some(own),
            }]
        }),
        node,
        checkpoint: state.checkpoint.as_ref().map(|Standing { safe, trouble }| {
            CheckpointStatus::new(safe.as_ref().map(telemetry::save), trouble.clone())
        }),
    }
}
