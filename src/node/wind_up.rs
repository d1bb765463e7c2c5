//! What a node does once its ranks have ended for good.

use std::future::pending;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, watch};

use super::launcher::Workload;
use super::steps::{LifeCycle, Node};
use crate::base::error::Error;
use crate::base::outcome::Outcome;
use crate::data;
use crate::job::launcher::StartedBy;

/// After a stop, uploads get at least this long. It fits in SageMaker's 120 s after a 110 s grace.
const LEAST_UPLOAD_TIME: Duration = Duration::from_secs(8);

/// The stop signals so far, which limit how long finishing may take.
#[derive(Default)]
pub struct Stops {
    pub first_at: watch::Sender<Option<Instant>>,
    /// Told at a second Ctrl-C.
    pub insisted: Notify,
}

pub struct WoundUp {
    pub result: Outcome,
    /// A lone command's own result.
    pub lone: Option<Outcome>,
}

pub async fn run(
    node: &Node,
    steps: &LifeCycle,
    stops: &Stops,
    workload: Option<Workload>,
    succeeded: bool,
) -> WoundUp {
    let (command, tree) = (node.command.borrow().clone(), &node.spawner.tree);
    let lone = match &workload {
        Some(workload) if node.job.is_bare(&command) => workload.lone_outcome().await,
        _ => None,
    };
    if command.launcher.is(StartedBy::Command) {
        tree.let_relays_finish().await;
    }
    tree.clear();
    let unfinished = workload.and_then(|workload| workload.unfinished_ranks());
    let finished = tokio::select! {
        finished = steps.finish(node, succeeded && unfinished.is_none()) => finished,
        error = run_out_of_time(stops, node.job.limits.stop_grace) => Err(error.into()),
    };
    if finished.is_err() {
        data::let_cancelled_clear_up().await;
    }
    WoundUp { result: unfinished.map_or(finished, Err), lone }
}

async fn run_out_of_time(stops: &Stops, grace: Option<Duration>) -> Error {
    let grace_ends = async {
        let mut first_at = stops.first_at.subscribe();
        let stopped_at = first_at.wait_for(Option::is_some).await.ok().and_then(|at| *at);
        let Some((at, grace)) = stopped_at.zip(grace) else {
            return pending().await;
        };
        tokio::time::sleep(grace.saturating_sub(at.elapsed()).max(LEAST_UPLOAD_TIME)).await;
    };
    tokio::select! {
        () = grace_ends => {
            Error::infrastructure("the upload did not finish within the grace period").hint("raise --grace")
        }
        () = stops.insisted.notified() => Error::infrastructure("the upload was interrupted"),
    }
}
