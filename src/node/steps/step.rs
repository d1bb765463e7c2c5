//! What a life-cycle step is, and what it has to work with.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::Notify;
use tokio::sync::mpsc::UnboundedSender;

use crate::base::outcome::{Failure, Outcome};
use crate::data;
use crate::gang::Report;
use crate::job::plan::{Command, Job};
use crate::node::launcher::{Launch, Tools};
use crate::node::process::environment::Environment;
use crate::node::process::script::Scripts;
use crate::node::process::spawn::Spawner;
use crate::node::state::NodeState;

/// A step overrides the methods that concern it. They run on the event loop's thread, so they must
/// not block. A stop or a failure cancels `prepare` and `before_attempt`.
#[async_trait(?Send)]
pub trait Step {
    /// Once, while the nodes meet. It may change `Node::command`.
    async fn prepare(&self, _node: &Node) -> Outcome {
        Ok(())
    }

    /// Neighbours in the list that say yes prepare at the same time.
    fn prepares_in_parallel(&self) -> bool {
        false
    }

    /// When the attempt's members and ranks are known, before any of its processes starts.
    async fn before_attempt(&self, _node: &Node, _launch: &mut Launch) -> Outcome {
        Ok(())
    }

    /// When a failure or a stop is about to end the node's processes.
    async fn before_halt(&self, _node: &Node, _because: &Failure) {}

    /// When the attempt's processes on this node have ended, however they did.
    async fn after_attempt(&self, _node: &Node) {}

    /// On the leader, when a change of members has ended the ranks, and before those nodes leave.
    async fn before_change(&self, _leaving: &[usize]) {}

    /// When an attempt has been cleared away, before the node says that it is ready for the next.
    async fn between_attempts(&self, _node: &Node) {}

    /// When the node has become a spare.
    fn stand_by(&self, _node: &Node) {}

    /// Once, after the last attempt or in place of the first. All steps finish at the same time.
    async fn finish(&self, _node: &Node, _succeeded: bool) -> Outcome {
        Ok(())
    }

    /// Gets the checkpoints' notes from other nodes, and the news that one is gone.
    fn hear(&self, _event: &data::PeerEvent) {}

    /// Tells the platform the job's outcome, even if the supervisor is killed.
    fn notice(&self, _has_failed: bool) -> Option<Notice> {
        None
    }
}

pub struct Notice {
    /// What a warning calls it.
    pub name: String,
    /// It may block, as it gets a thread or a process of its own.
    pub write: Box<dyn FnOnce(&Outcome) + Send>,
}

pub struct Node {
    pub job: Arc<Job>,
    pub state: NodeState,
    pub spawner: Rc<Spawner>,
    pub tools: Rc<Tools>,
    pub data: data::Client,
    /// The job's command, as far as the steps have completed it.
    pub command: RefCell<Command>,
    pub staged: RefCell<Vec<data::Staged>>,
    /// The other nodes that upload, once the gang has named them.
    pub uploaders: Cell<Option<data::Peers>>,
    /// To the gang. Work that a step leaves running can fail the attempt this way.
    pub reports: UnboundedSender<Report>,
    /// Told when every member has answered `Report::Seated`.
    pub may_proceed: Notify,
    /// Each goes to those nodes' `Step::hear`.
    pub checkpoint_notes: UnboundedSender<(Vec<usize>, String)>,
}

impl Node {
    pub fn new(
        spawner: Spawner,
        reports: UnboundedSender<Report>,
        checkpoint_notes: UnboundedSender<(Vec<usize>, String)>,
    ) -> Self {
        let job = spawner.job.clone();
        Self {
            state: spawner.state.clone(),
            spawner: Rc::new(spawner),
            tools: Rc::new(Tools::new(&job)),
            data: data::Client::new(&job.facts, job.limits.transfers),
            command: job.command.clone().into(),
            staged: RefCell::default(),
            uploaders: Cell::default(),
            reports,
            may_proceed: Notify::new(),
            checkpoint_notes,
            job,
        }
    }

    /// For programs that run before the ranks do.
    pub fn script_env(&self) -> Environment {
        Environment::inherited(&self.job.facts).with(&self.job.script_env(&self.command.borrow()))
    }

    pub fn scripts(&self) -> Scripts {
        Scripts { spawner: self.spawner.clone(), env: self.script_env() }
    }
}
