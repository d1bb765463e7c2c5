//! Stages the job's data.

use async_trait::async_trait;

use super::step::{Node, Step};
use crate::base::outcome::Outcome;
use crate::node::state::Phase;

pub struct Stage;

#[async_trait(?Send)]
impl Step for Stage {
    async fn prepare(&self, node: &Node) -> Outcome {
        node.state.enter(Phase::Data);
        node.staged.replace(node.data.stage(&node.job.data).await?);
        Ok(())
    }

    fn prepares_in_parallel(&self) -> bool {
        true
    }
}
