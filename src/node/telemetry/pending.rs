//! What is waiting to be written to the record.

use super::checkpoints::checkpoints;
use crate::base::outcome::Failure;
use crate::base::secret::redact_args;
use crate::job::plan::Job;
use crate::node::state::{self, NodeState};
use crate::record::{self, Membership, Node, Phase, Process, Reading};

/// Beyond this many unwritten readings the series has gaps, though the figures count them all.
const MAX_READINGS: usize = 100_000;
/// The writer is woken whenever this many more are waiting.
const READINGS_A_WRITE: usize = 5_000;

/// Whoever needs both locks this first, and the node's state second.
pub struct Pending {
    state: NodeState,
    /// What the record has besides the node's state. Setting `ended` asks for the last write.
    pub node: Node,
    pub readings: Vec<Reading>,
    pub written_readings: u64,
}

/// With no changes yet. `None` unless the job is elastic.
pub fn membership(job: &Job) -> Option<Membership> {
    job.cluster.elastic.map(|size| Membership {
        min_nodes: size.min,
        max_nodes: size.max,
        is_expendable: job.is_expendable(),
        changes: Vec::new(),
    })
}

impl Pending {
    pub fn new(job: &Job, state: NodeState) -> Self {
        let me = job.me();
        let mut roles = std::collections::BTreeMap::new();
        job.cluster.members.iter().for_each(|member| *roles.entry(member.role).or_default() += 1);
        let node = Node {
            trainit: env!("CARGO_PKG_VERSION").into(),
            host: me.host.clone().unwrap_or_else(|| job.node.name.clone()),
            role: me.role,
            index: job.cluster.own_index(),
            roles,
            started: record::now(),
            ended: None,
            exit_code: None,
            failure: None,
            launches: 0,
            phases: Vec::new(),
            processes: Vec::new(),
            metrics: Default::default(),
            dropped_readings: 0,
            checkpoint: None,
            membership: membership(job),
        };
        Self { state, node, readings: Vec::new(), written_readings: 0 }
    }

    pub fn queue(&mut self, reading: Reading) {
        if self.readings.len() >= MAX_READINGS {
            self.node.dropped_readings += 1;
            return;
        }
        self.readings.push(reading);
        if self.readings.len().is_multiple_of(READINGS_A_WRITE) {
            self.state.wake_writer();
        }
    }

    /// The node as the record stores it.
    pub fn snapshot(&self) -> Node {
        let state = self.state.lock();
        let phase = |span: &state::Span| Phase {
            name: span.phase.name().into(),
            started: record::time_of(span.start),
            ended: span.end.map(record::time_of),
        };
        // Scripts that prepare the job are left out, because their text may hold a secret.
        let process = |it: &state::Process| {
            let (attempt, pid, argv) = (it.attempt?, it.pid.as_raw() as u32, redact_args(&it.argv));
            Some(Process { name: it.name.clone(), attempt, pid, argv, exit: it.exit })
        };
        let outcome = state.outcome.as_ref().filter(|_| self.node.ended.is_some());
        Node {
            exit_code: outcome.map(|it| it.as_ref().err().map_or(0, Failure::exit_code)),
            failure: outcome.and_then(|outcome| outcome.clone().err()),
            launches: state.launches,
            phases: state.phases.iter().map(phase).collect(),
            processes: state.processes.iter().filter_map(process).collect(),
            metrics: state.metrics.clone(),
            checkpoint: checkpoints(&state, self.node.ended),
            membership: self
                .node
                .membership
                .clone()
                .map(|it| Membership { changes: state.changes.clone(), ..it }),
            ..self.node.clone()
        }
    }
}
