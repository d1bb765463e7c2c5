//! Uploads the job's outputs when it has ended.

use std::cell::{Cell, RefCell};
use std::time::SystemTime;

use async_trait::async_trait;

use super::step::{Node, Step};
use crate::base::outcome::Outcome;
use crate::data::{self, Output, UploadContext};
use crate::job::settings::value::MAX_NODES;
use crate::node::launcher::Launch;
use crate::node::logs;
use crate::node::state::Phase;

/// A store that refuses should say so now, and not after hours of training.
pub struct TryOutputs;

#[async_trait(?Send)]
impl Step for TryOutputs {
    async fn prepare(&self, node: &Node) -> Outcome {
        Ok(node.data.try_outputs(&node.job.outputs).await?)
    }

    fn prepares_in_parallel(&self) -> bool {
        true
    }
}

#[derive(Default)]
pub struct Upload {
    /// Each with a list of what its folder held before the first attempt.
    outputs: RefCell<Vec<Output>>,
    /// In this node's latest attempt.
    node_rank: Cell<u32>,
    /// Another node has had that rank since.
    is_spare: Cell<bool>,
}

#[async_trait(?Send)]
impl Step for Upload {
    async fn prepare(&self, node: &Node) -> Outcome {
        let mut outputs = node.job.outputs.clone();
        data::record_baselines(&mut outputs).await;
        self.outputs.replace(outputs);
        self.node_rank.set(node.job.me().node_rank);
        Ok(())
    }

    async fn before_attempt(&self, _: &Node, launch: &mut Launch) -> Outcome {
        self.node_rank.set(launch.assignment.me().member.node_rank);
        self.is_spare.set(false);
        let Some(mut outputs) = launch.work.as_ref().map(|work| work.outputs.clone()) else {
            return Ok(());
        };
        for output in &mut outputs {
            let known = self.outputs.borrow().iter().find(|it| it.dir == output.dir).cloned();
            match known {
                Some(known) => output.before = known.before,
                None => data::record_baselines(std::slice::from_mut(output)).await,
            }
        }
        self.outputs.replace(outputs);
        Ok(())
    }

    fn stand_by(&self, _: &Node) {
        self.is_spare.set(true);
    }

    async fn finish(&self, node: &Node, succeeded: bool) -> Outcome {
        let (job, first) = (&node.job, node.state.lock().attempts.first().copied());
        let outputs = if first.is_some() { self.outputs.take() } else { Vec::new() };
        // The leader directs the others' uploads even if it has none of its own.
        let Some(peers) =
            node.uploaders.take().filter(|it| !outputs.is_empty() || it.is_coordinator())
        else {
            return Ok(());
        };
        node.state.enter(Phase::Upload);
        if job.logs.dir.is_some() {
            // They may lie in a folder that is uploaded.
            logs::let_files_catch_up().await;
        }
        let (cluster, me, rank) = (&job.cluster, job.me(), self.node_rank.get());
        let (kind, place) = match me.role.trains() {
            true if self.is_spare.get() => ("spare".into(), 4 * MAX_NODES + rank),
            true => ("node".into(), rank),
            false => (me.role.to_string(), (cluster.members.len() + cluster.me) as u32),
        };
        let context = UploadContext {
            node: format!("{kind}-{rank}"),
            precedence: place,
            succeeded,
            launched: first.map_or_else(SystemTime::now, |attempt| attempt.began_at),
            came_late: first.is_some_and(|attempt| attempt.number > 0),
        };
        // The ranks may have signed in anew, and the earlier token may have been revoked.
        node.data.forget_credentials();
        Ok(node.data.upload(&outputs, context, peers).await?)
    }
}
