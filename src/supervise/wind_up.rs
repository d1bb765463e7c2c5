//! What a node does once its ranks have ended for good.

use std::future::pending;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, watch};

use super::{Hooks, Phase, Timeline};
use crate::data;
use crate::error::{Error, Result};
use crate::launch::{Tree, Workload};
use crate::outcome::{Failure, Outcome};
use crate::plan::Job;
use crate::settings::Launcher;

/// After a stop, uploads get at least this long: what is left of SageMaker's 120 s after the 110 s.
const LEAST_UPLOAD_TIME: Duration = Duration::from_secs(8);

/// Signals that bear on an upload, whenever they come.
#[derive(Default)]
pub struct Pressure {
    pub stopped_at: watch::Sender<Option<Instant>>,
    pub insisted: Notify,
}

pub struct WindUp {
    pub job: Rc<Job>,
    pub hooks: Rc<dyn Hooks>,
    pub tree: Rc<Tree>,
    pub timeline: Rc<Timeline>,
    pub pressure: Rc<Pressure>,
    pub workload: Option<Workload>,
    pub has_launched: bool,
}

pub struct WoundUp {
    pub result: Outcome,
    /// A lone command's own result.
    pub lone: Option<Outcome>,
}

impl WindUp {
    pub async fn run(mut self) -> WoundUp {
        let lone = match &self.workload {
            Some(workload) if self.job.is_bare_command() => workload.lone_outcome().await,
            _ => None,
        };
        if matches!(self.job.launcher, Launcher::Leader | Launcher::Node) {
            self.tree.let_relays_finish().await;
        }
        self.tree.clear();
        let objection = self.workload.take().and_then(|workload| workload.objection());
        let uploaded = tokio::select! {
            (uploaded, ()) = async { tokio::join!(self.upload(), self.hooks.wind_up()) } => uploaded,
            error = self.run_out_of_time() => Err(error),
        };
        WoundUp { result: objection.map_or(uploaded.map_err(Failure::from), Err), lone }
    }

    async fn upload(&self) -> Result<()> {
        if !self.has_launched || self.job.outputs.is_empty() {
            return Ok(());
        }
        self.timeline.enter(Phase::Upload);
        data::upload(&self.job.outputs, &self.job.facts).await
    }

    async fn run_out_of_time(&self) -> Error {
        let grace_ends = async {
            let mut stops = self.pressure.stopped_at.subscribe();
            let stopped_at = stops.wait_for(Option::is_some).await.ok().and_then(|at| *at);
            let Some((at, grace)) = stopped_at.zip(self.job.limits.stop_grace) else {
                return pending().await;
            };
            tokio::time::sleep(grace.saturating_sub(at.elapsed()).max(LEAST_UPLOAD_TIME)).await;
        };
        tokio::select! {
            () = grace_ends => {
                Error::infrastructure("the upload did not finish within the grace period").hint("raise --grace")
            }
            () = self.pressure.insisted.notified() => Error::infrastructure("the upload was interrupted"),
        }
    }
}
