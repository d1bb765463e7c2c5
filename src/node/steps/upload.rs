//! Uploads the job's outputs when it has ended.

use std::cell::RefCell;
use std::time::SystemTime;

use async_trait::async_trait;

use super::step::{Node, Step};
use crate::base::outcome::Outcome;
use crate::data::{self, Output, UploadContext};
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

/// The job's outputs, each with a list of what its folder held before the first attempt.
#[derive(Default)]
pub struct Upload(RefCell<Vec<Output>>);

#[async_trait(?Send)]
impl Step for Upload {
    async fn prepare(&self, node: &Node) -> Outcome {
        let mut outputs = node.job.outputs.clone();
        data::record_baselines(&mut outputs).await;
        self.0.replace(outputs);
        Ok(())
    }

    async fn finish(&self, node: &Node, succeeded: bool) -> Outcome {
        let (job, first) = (&node.job, node.state.lock().attempts.first().copied());
        let outputs = if first.is_some() { self.0.take() } else { Vec::new() };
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
        let (cluster, me) = (&job.cluster, job.me());
        let (kind, place) = match me.role.trains() {
            true => ("node".into(), me.node_rank),
            false => (me.role.to_string(), (cluster.members.len() + cluster.me) as u32),
        };
        let context = UploadContext {
            node: format!("{kind}-{}", me.node_rank),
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
