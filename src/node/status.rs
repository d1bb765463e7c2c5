//! Answers `trainit status`, on an abstract socket: that needs no writable folder and no clean-up.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use nix::unistd::Uid;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use super::process::spawn::Spawner;
use super::timeline::Timeline;
use crate::base::crypto::random_hex;
use crate::gang::{NodeStatus, RollCall, SeatStatus, Transfer};
use crate::job::plan::Job;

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
    pub nodes: Vec<SeatStatus>,
}

/// What this node is doing.
pub struct Board {
    pub timeline: Rc<Timeline>,
    pub spawner: Rc<Spawner>,
    /// The latest attempt, and when it was launched.
    pub attempt: Cell<Option<(u32, Instant)>>,
    pub failure: RefCell<Option<String>>,
}

impl Board {
    pub fn describe(&self) -> NodeStatus {
        let span = self.timeline.spans().pop().filter(|span| span.end.is_none());
        let transfer = crate::data::progress().map(|(done_bytes, total)| Transfer {
            done_bytes,
            total_bytes: Some(total).filter(|&total| total > 0),
        });
        NodeStatus {
            phase: span.as_ref().map_or("ended", |span| span.phase.name()).to_owned(),
            seconds_in_phase: span.map(|span| span.duration().as_secs()),
            transfer,
            seconds_since_output: self.spawner.activity.since_output().map(|idle| idle.as_secs()),
            processes: self.spawner.watched.borrow().describe(),
        }
    }
}

/// A job runs just as well without it, so a failure is only logged.
pub async fn serve(job: Rc<Job>, board: Rc<Board>, roll_call: RollCall) {
    let serve = async {
        let name = format!("{SOCKET_PREFIX}{}", random_hex().map_err(io::Error::other)?);
        let listener =
            std::os::unix::net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
        listener.set_nonblocking(true)?;
        let listener = UnixListener::from_std(listener)?;
        loop {
            let (mut asker, _) = listener.accept().await?;
            if may_ask(&asker) {
                let text = serde_json::to_vec(&gather(&job, &board, &roll_call).await)?;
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

async fn gather(job: &Job, board: &Board, roll_call: &RollCall) -> JobStatus {
    let all = timeout(LEADER_DEADLINE, roll_call.ask()).await.ok().flatten();
    let (own, node) = (board.describe(), board.spawner.label.clone());
    JobStatus {
        job_id: job.cluster.job_id.clone(),
        platform: job.cluster.platform.map(String::from),
        control_port: job.gang.as_ref().map(|gang| gang.port),
        phase: own.phase.clone(),
        attempt: board.attempt.get().map_or(0, |(number, _)| number),
        failure: board.failure.borrow().clone(),
        complete: all.is_some() || job.gang.is_none(),
        nodes: all.filter(|_| job.gang.is_some()).unwrap_or_else(|| {
            let (host, role, index) = (job.node_name.clone(), job.me().role, job.me().index);
            vec![SeatStatus {
                host,
                role,
                index,
                absent: None,
                seconds_since_heard: Some(0),
                state: Some(own),
            }]
        }),
        node,
    }
}
