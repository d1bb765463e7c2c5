//! Stages the job's data. In an elastic job, what follows the node's rank is dealt for each attempt.

use std::cell::{OnceCell, RefCell};
use std::time::{Duration, Instant};

use async_trait::async_trait;

use super::step::{Node, Step};
use crate::base::error::Result;
use crate::base::outcome::Outcome;
use crate::data::{self, PeerEvent, Request, Staged, Stager};
use crate::job::plan::Job;
use crate::node::launcher::Launch;
use crate::node::state::Phase;

/// How long a dead machine's claim on a shared destination may last at a file server.
const CLAIM_PATIENCE: Duration = Duration::from_secs(100);

pub struct Stage {
    leader: usize,
    client: OnceCell<data::Client>,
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
        Self {
            leader: job.cluster.hub,
            client: OnceCell::new(),
            is_dealt,
            held: RefCell::default(),
        }
    }

    fn let_go(&self) {
        let (client, held) = (self.client.get().cloned(), self.held.take());
        if let Some(client) = client.filter(|_| !held.is_empty()) {
            tokio::task::spawn_local(async move { client.release(held).await });
        }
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
        self.client.get_or_init(|| node.data.clone());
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
            staged.or_else(|why| if data::is_other_shard(&why) { Ok(()) } else { Err(why) })?;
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
        let (began, mut has_said) = (Instant::now(), false);
        loop {
            // Staging that failed, or was halted, may have claimed some of the wanted ones.
            node.data.release([self.held.take(), wanted.clone()].concat()).await;
            let may_pass = launch.assignment.attempt > 0 && began.elapsed() < CLAIM_PATIENCE;
            match self.stage(node, &wanted, true).await {
                Err(why) if may_pass && data::is_other_shard(&why) => {
                    if !std::mem::replace(&mut has_said, true) {
                        tracing::info!("{}; waiting for its last user to let go", why.message);
                    }
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
                staged => break staged?,
            }
        }
        self.held.replace(wanted);
        Ok(())
    }

    fn stand_by(&self, _: &Node) {
        self.let_go();
    }

    /// A node that has left or lost the leader may have lost its rank too.
    fn hear(&self, event: &PeerEvent) {
        if matches!(event, PeerEvent::Left(id) if *id == self.leader) {
            self.let_go();
        }
    }
}
