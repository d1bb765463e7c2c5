//! Stages the job's data. In an elastic job, what follows the node's rank is dealt for each attempt.

use std::cell::RefCell;

use async_trait::async_trait;

use super::step::{Node, Step};
use crate::base::error::{ErrorKind, Result};
use crate::base::outcome::Outcome;
use crate::data::{Request, Staged, Stager};
use crate::job::plan::Job;
use crate::node::launcher::Launch;
use crate::node::state::Phase;

pub struct Stage {
    /// For each source, whether it is dealt.
    is_dealt: Vec<bool>,
    /// Those of them that this node has staged, and claims.
    held: RefCell<Vec<Request>>,
}

impl Stage {
    pub fn new(job: &Job) -> Self {
        let mut is_dealt = job.data_follows_rank();
        // An overlay has to be staged together with what it covers.
        if is_dealt.contains(&true) && job.data.iter().any(|request| request.overlay) {
            is_dealt.fill(true);
        }
        Self { is_dealt, held: RefCell::default() }
    }

    /// The dealt requests, or the others. Each half spares the files of the other.
    fn half(&self, all: &[Request], dealt: bool) -> Vec<Request> {
        let of =
            |dealt| all.iter().zip(&self.is_dealt).filter(move |it| *it.1 == dealt).map(|it| it.0);
        let mut half = Vec::from_iter(of(dealt).cloned());
        for request in &mut half {
            if let Stager::Job { others, .. } = &mut request.stager {
                others.extend(of(!dealt).map(|other| (other.dest.clone(), other.source.clone())));
            }
        }
        half
    }

    async fn stage(&self, node: &Node, half: &[Request], dealt: bool) -> Result<()> {
        let staged = node.data.stage(half).await?;
        let mut all = node.staged.borrow_mut();
        all.resize(self.is_dealt.len(), Staged { fingerprint: String::new() });
        let places = all.iter_mut().zip(&self.is_dealt).filter(|it| *it.1 == dealt);
        places.zip(staged).for_each(|((place, _), staged)| *place = staged);
        Ok(())
    }
}

#[async_trait(?Send)]
impl Step for Stage {
    async fn prepare(&self, node: &Node) -> Outcome {
        let job = &node.job;
        node.state.enter(Phase::Data);
        self.stage(node, &self.half(&job.data, false), false).await?;
        let (rank, size) = (job.cluster.usual_rank(), job.cluster.elastic);
        let is_likely = rank.zip(size).is_some_and(|(rank, size)| rank < size.max);
        // Set-up steps may read a share, even if it is not the one that the node will get.
        if is_likely || !job.setup.is_empty() {
            let guess = self.half(&job.data, true);
            let staged = self.stage(node, &guess, true).await;
            node.data.release(guess).await;
            // On a shared volume, a running node may have that destination.
            staged
                .or_else(|why| if why.kind == ErrorKind::Settings { Ok(()) } else { Err(why) })?;
        }
        Ok(())
    }

    fn prepares_in_parallel(&self) -> bool {
        true
    }

    async fn before_attempt(&self, node: &Node, launch: &mut Launch) -> Outcome {
        let wanted = launch.work.as_ref().map(|work| self.half(&work.data, true));
        let Some(wanted) = wanted.filter(|wanted| *wanted != *self.held.borrow()) else {
            return Ok(());
        };
        node.state.enter(Phase::Data);
        // An attempt that was halted in mid-staging may have claimed some of the wanted ones.
        node.data.release([self.held.take(), wanted.clone()].concat()).await;
        self.stage(node, &wanted, true).await?;
        self.held.replace(wanted);
        Ok(())
    }

    fn stand_by(&self, node: &Node) {
        let (data, held) = (node.data.clone(), self.held.take());
        tokio::task::spawn_local(async move { data.release(held).await });
    }
}
