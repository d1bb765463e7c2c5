//! Restores the checkpoint folder before each attempt, and keeps its saves until the job has ended.

mod ranks;

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use self::ranks::Processes;
use super::step::{Node, Step};
use crate::base::cluster::Role;
use crate::base::outcome::{Cause, Failure, Outcome};
use crate::data::checkpoint::{Attempt, Checkpoint, Checkpoints, Setup};
use crate::data::{DEFAULT_RETRY_TIMEOUT, PeerEvent};
use crate::job::launcher::StartedBy;
use crate::node::launcher::Launch;
use crate::node::logs;
use crate::node::state::Phase;

/// How often a launcher program's ranks are counted, so that one's death is noticed.
const CENSUS_INTERVAL: Duration = Duration::from_secs(2);

pub struct KeepCheckpoints {
    settings: Checkpoint,
    started: OnceCell<(Checkpoints, Arc<Processes>)>,
}

impl KeepCheckpoints {
    pub fn new(settings: Checkpoint) -> Self {
        Self { settings, started: OnceCell::new() }
    }
}

#[async_trait(?Send)]
impl Step for KeepCheckpoints {
    async fn prepare(&self, node: &Node) -> Outcome {
        let (job, processes) = (&node.job, Arc::new(Processes::new(node)));
        let final_patience = job.limits.transfers.retry_timeout.unwrap_or(DEFAULT_RETRY_TIMEOUT);
        let setup = Setup {
            settings: self.settings.clone(),
            me: job.cluster.own_id(),
            leader: if job.has_gang() { job.cluster.hub } else { job.cluster.me },
            likely_place: job.me().node_rank,
            restart_patience: job.limits.join_timeout.max(final_patience),
            final_patience,
            outputs: job.outputs.clone(),
            host: processes.clone(),
        };
        let checkpoints = node.data.keep_checkpoints(setup, node.checkpoint_notes.clone())?;
        let (checkpoints, _) = self.started.get_or_init(|| (checkpoints, processes.clone()));
        if job.data.is_empty() {
            node.state.enter(Phase::Restore);
        }
        if !job.command.launcher.is(StartedBy::Trainit) || job.command.launcher_follows_script {
            let tree = Rc::downgrade(&node.spawner.tree);
            tokio::task::spawn_local(async move {
                while tree.strong_count() > 0 {
                    tokio::time::sleep(CENSUS_INTERVAL).await;
                    processes.count_further_ranks();
                }
            });
        }
        Ok(checkpoints.prepared().await?)
    }

    fn prepares_in_parallel(&self) -> bool {
        true
    }

    async fn before_attempt(&self, node: &Node, launch: &mut Launch) -> Outcome {
        let Some((checkpoints, processes)) = self.started.get() else { return Ok(()) };
        let (job, own) = (&node.job, node.job.cluster.own_id());
        let nodes = if job.has_gang() {
            launch.members.iter().map(|it| it.id.0).collect()
        } else {
            vec![own]
        };
        let attempt = Attempt {
            number: launch.assignment.attempt,
            is_elastic: job.cluster.elastic.is_some(),
            labels: launch.members.iter().map(|member| member.peer.member.label()).collect(),
            ranks: job.mpi.num_procs.unwrap_or(launch.assignment.world_size()),
            nodes,
        };
        let is_calling = !job.has_gang() || own == job.cluster.hub || job.me().role == Role::Ps;
        node.state.enter(Phase::Restore);
        processes.begin_attempt();
        launch.assignment.resume_from = checkpoints.meet(attempt, is_calling).await?;
        node.state.start_training();
        Ok(launch.replan(job)?)
    }

    async fn before_halt(&self, node: &Node, because: &Failure) {
        let signal =
            if let Cause::Stopped { signal } = because.cause { Some(signal) } else { None };
        self.started.get().iter().for_each(|(_, processes)| processes.begin_halt(node, signal));
    }

    async fn after_attempt(&self, node: &Node) {
        if let Some((checkpoints, processes)) = self.started.get() {
            processes.end_attempt(node);
            // The ranks may have signed in anew.
            node.data.forget_credentials();
            checkpoints.stir();
        }
    }

    async fn before_change(&self, leaving: &[usize]) {
        if let Some((checkpoints, _)) = self.started.get() {
            // If its thread has ended, the next attempt says so.
            drop(checkpoints.secure(leaving.to_vec()).await);
        }
    }

    fn stand_by(&self, _: &Node) {
        self.started.get().iter().for_each(|(checkpoints, _)| checkpoints.stand_by());
    }

    async fn finish(&self, node: &Node, succeeded: bool) -> Outcome {
        let Some((checkpoints, _)) = self.started.get() else { return Ok(()) };
        if node.job.outputs.is_empty() && self.settings.url.is_some() {
            node.state.enter(Phase::Upload);
        }
        if node.job.logs.dir.is_some() {
            // They may lie in the checkpoint folder.
            logs::let_files_catch_up().await;
        }
        checkpoints.finish(succeeded).await
    }

    fn hear(&self, event: &PeerEvent) {
        if let Some((checkpoints, _)) = self.started.get() {
            checkpoints.hear(event.clone());
        }
    }
}
