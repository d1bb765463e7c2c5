//! A node's state as the record stores it.

use crate::base::secret::redact_args;
use crate::job::plan::Job;
use crate::node::state::{self, Snapshot};
use crate::record::{self, Node, Phase, Process};

/// The part that never changes.
pub fn blank(job: &Job) -> Node {
    let me = job.me();
    let mut roles = std::collections::BTreeMap::new();
    job.cluster.members.iter().for_each(|member| *roles.entry(member.role).or_default() += 1);
    Node {
        trainit: env!("CARGO_PKG_VERSION").into(),
        host: me.host.clone().unwrap_or_else(|| job.node.name.clone()),
        role: me.role,
        index: me.index,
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
    }
}

pub fn of(state: &Snapshot, blank: &Node) -> Node {
    let phase = |span: &state::Span| Phase {
        name: span.phase.name().into(),
        started: record::time_of(span.start),
        ended: span.end.map(record::time_of),
    };
    // Scripts that prepare the job are left out, because their text may hold a secret.
    let process = |it: &state::Process| {
        let (name, pid) = (it.name.clone(), it.pid.as_raw() as u32);
        Some(Process {
            name,
            attempt: it.attempt?,
            pid,
            argv: redact_args(&it.argv),
            exit: it.exit,
        })
    };
    let outcome = state.outcome.as_ref().filter(|_| blank.ended.is_some());
    Node {
        exit_code: outcome.map(|it| it.as_ref().map_or_else(|failure| failure.exit_code(), |()| 0)),
        failure: outcome.and_then(|outcome| outcome.clone().err()),
        launches: state.launches,
        phases: state.phases.iter().map(phase).collect(),
        processes: state.processes.iter().filter_map(process).collect(),
        metrics: state.metrics.clone(),
        ..blank.clone()
    }
}
