//! What a node does once its ranks have ended for good.

use std::future::pending;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::{Notify, watch};

use super::hooks::Hooks;
use super::launcher::Workload;
use super::process::stop::Tree;
use super::timeline::{Phase, Timeline};
use crate::base::error::{Error, Result};
use crate::base::outcome::{Failure, Outcome};
use crate::data::{self, Occasion, Party};
use crate::job::plan::Job;
use crate::job::settings::Launcher;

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
    pub first_launch: Option<FirstLaunch>,
    pub succeeded: bool,
    pub party: Option<Party>,
}

#[derive(Clone, Copy)]
pub struct FirstLaunch {
    pub attempt: u32,
    pub at: SystemTime,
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
        self.succeeded &= objection.is_none();
        let party = self.party.take();
        let uploaded = tokio::select! {
            (uploaded, ()) = async { tokio::join!(self.upload(party), self.hooks.wind_up()) } => uploaded,
            error = self.run_out_of_time() => Err(error),
        };
        if uploaded.is_err() {
            data::let_cancelled_clear_up().await;
        }
        WoundUp { result: objection.map_or(uploaded.map_err(Failure::from), Err), lone }
    }

    async fn upload(&self, party: Option<Party>) -> Result<()> {
        let outputs = if self.first_launch.is_some() { &self.job.outputs[..] } else { &[] };
        // The leader directs the others' uploads even if it has none of its own.
        let Some(party) = party.filter(|party| !outputs.is_empty() || party.is_chair()) else {
            return Ok(());
        };
        self.timeline.enter(Phase::Upload);
        if self.job.logs.dir.is_some() {
            // They may lie in a folder that is uploaded.
            crate::node::logs::let_files_catch_up().await;
        }
        let cluster = &self.job.cluster;
        let me = &cluster.members[cluster.me];
        let (kind, place) = match me.role.trains() {
            true => ("node".into(), me.node_rank),
            false => (me.role.to_string(), (cluster.members.len() + cluster.me) as u32),
        };
        let occasion = Occasion {
            node: format!("{kind}-{}", me.node_rank),
            precedence: place,
            succeeded: self.succeeded,
            launched: self.first_launch.map_or_else(SystemTime::now, |launch| launch.at),
            came_late: self.first_launch.is_some_and(|launch| launch.attempt > 0),
        };
        data::upload(outputs, &self.job.facts, occasion, party).await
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
