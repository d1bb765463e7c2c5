//! In an elastic job, holds the ranks back until every member has the data for its rank.

use async_trait::async_trait;

use super::step::{Node, Step};
use crate::base::outcome::Outcome;
use crate::gang::Report;
use crate::node::launcher::Launch;
use crate::node::state::Phase;

pub struct AwaitMembers;

#[async_trait(?Send)]
impl Step for AwaitMembers {
    /// It has nothing to prepare, and must not part neighbours that prepare together.
    fn prepares_in_parallel(&self) -> bool {
        true
    }

    async fn before_attempt(&self, node: &Node, _: &mut Launch) -> Outcome {
        let may_proceed = node.may_proceed.notified();
        node.state.enter(Phase::Waiting);
        // The supervisor listens for as long as it runs steps.
        let _ = node.reports.send(Report::Seated);
        may_proceed.await;
        node.state.start_training();
        Ok(())
    }
}
