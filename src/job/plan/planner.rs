//! From a job and an assignment to this node's processes.

use std::borrow::Cow;

use super::assignment::Assignment;
use super::expansion::Expansion;
use super::job::Job;
use super::process::{Plan, Process};
use super::{fitting, machine};
use crate::base::cluster::{Member, Peer, Placement, Role};
use crate::base::error::{Error, Result};
use crate::base::sourced::Vars;
use crate::job::framework::Framework;
use crate::job::framework::{Context, Layout, Out, Scope, Task};
use crate::job::settings::Problems;

impl Plan {
    pub fn new(job: &Job, assignment: &Assignment) -> Result<Self> {
        let assignment = &with_every_host(job, assignment);
        let mut planner = Planner::new(job, assignment)?;
        let (role, launcher) = (assignment.me().member.role, assignment.command.launcher);
        if let Some(scope) = launcher.scope_of_logins(&planner.layout).filter(|_| role.trains()) {
            let vars = planner.process(scope).map(|process| process.env);
            planner.node_env.extend(vars.unwrap_or_default());
        }
        let scopes = match role {
            // The launcher pod of an MPI job: the leader does its work.
            Role::Controller if launcher.needs_remote_shell() => vec![],
            _ if !role.trains() => vec![Scope::Service],
            _ => launcher.processes(&planner.layout, job.mpi.num_procs),
        };
        let sidecars = assignment.command.sidecars.iter().map(|sidecar| Process {
            placement: None,
            name: sidecar.name.clone(),
            argv: sidecar.argv.clone(),
            env: sidecar.env.clone(),
            error_file: None,
            sidecar: true,
        });
        let processes = scopes.into_iter().map(|scope| planner.process(scope));
        let processes = processes.chain(sidecars.map(Ok)).collect::<Result<_>>()?;
        let Planner { layout, node_env, .. } = planner;
        let mut plan = Self { node_env, processes, shape: None, files: Vec::new() };
        fitting::fit(job, assignment, &layout, &mut plan).map(|()| plan)
    }

    /// As far as this node knows it before it has prepared or met its peers.
    pub fn provisional(job: &Job) -> Result<Self> {
        Self::new(job, &Assignment::provisional(job, &job.command))
    }
}

impl Process {
    /// For a rank that mpirun has placed on this node.
    pub fn of_rank(job: &Job, assignment: &Assignment, placement: Placement) -> Result<Self> {
        Planner::new(job, &with_every_host(job, assignment))?.process(Scope::Rank(placement))
    }
}

/// Names this node where nobody else does, and marks the hosts that only the join will tell.
fn with_every_host<'a>(job: &Job, assignment: &'a Assignment) -> Cow<'a, Assignment> {
    if assignment.roster.peers.iter().all(|peer| peer.member.host.is_some()) {
        return Cow::Borrowed(assignment);
    }
    let Member { role, node_rank, .. } = assignment.me().member;
    let is_here = |member: &Member| (member.role, member.node_rank) == (role, node_rank);
    let mut named = assignment.clone();
    let peers = &mut named.roster.peers;
    let own = match peers.iter().all(|peer| is_here(&peer.member)) {
        true => "127.0.0.1".into(),
        false => job.facts.own_address().map_or(job.node.name.clone(), |ip| ip.to_string()),
    };
    for Peer { member, .. } in peers.iter_mut().filter(|peer| peer.member.host.is_none()) {
        let pending = job.has_gang().then(|| format!("<{}{}>", member.role, member.node_rank));
        member.host = if is_here(member) { Some(own.clone()) } else { pending };
    }
    Cow::Owned(named)
}

struct Planner<'a> {
    job: &'a Job,
    assignment: &'a Assignment,
    layout: Layout<'a>,
    node_env: Vars,
}

impl<'a> Planner<'a> {
    fn new(job: &'a Job, assignment: &'a Assignment) -> Result<Self> {
        let layout = assignment.layout(job);
        let mut node_env = assignment.command.vars.clone();
        let expansion = Expansion::new(job, assignment, &layout, Scope::Node, own_task(&layout)?);
        node_env.extend(expansion.node_vars());
        let mut planner = Self { job, assignment, layout, node_env };
        if job.tuning.covers_machine {
            let tuned = planner.machine_vars();
            planner.node_env.extend(tuned);
        }
        Ok(planner)
    }

    fn machine_vars(&self) -> Vars {
        let Self { job, layout, node_env, .. } = self;
        let mut tuned = Vars::new();
        let given = &|name: &str| job.given(node_env, name);
        if let Some(interface) = &self.assignment.interface {
            let origin = &format!("interface {interface}");
            machine::network(&job.facts, interface, &mut Out { vars: &mut tuned, origin, given });
        }
        let out = &mut Out { vars: &mut tuned, origin: "a fair share of the CPUs", given };
        // Paddle runs model replicas instead of threads, and warns at more than one.
        if !job.uses(Framework::Paddle) {
            let granted = job.tuning.cpus.map(|cpus| cpus / job.ranks.count.max(1));
            machine::threads(&job.facts, granted, layout.neighbours(), out);
        }
        if self.assignment.roster.peers.len() > 1 {
            let out = &mut Out { vars: &mut tuned, origin: "the peers", given };
            machine::proxy_exceptions(layout, out);
        }
        tuned.retain(|name, tuned| {
            given(name).as_ref() != Some(&tuned.value) || !node_env.contains_key(name)
        });
        tuned
    }

    fn process(&self, scope: Scope) -> Result<Process> {
        let Self { job, assignment, layout, node_env } = self;
        let (member, attempt) = (&layout.me.member, assignment.attempt);
        let placement = if let Scope::Rank(placement) = scope { Some(placement) } else { None };
        // mpirun may oversubscribe, and then a rank has no task of its own.
        let task = placement.and_then(|at| layout.trainers().nth(at.rank as usize));
        let task = task.map_or_else(|| own_task(layout), Ok)?;
        let name = match scope {
            Scope::Rank(placement) => placement.rank.to_string(),
            Scope::Node => format!("node{}", member.node_rank),
            Scope::Job => "leader".into(),
            Scope::Service => format!("{}{}", member.role, member.index),
        };
        let records_errors = job.uses(Framework::Torch) && placement.is_some();
        let error_dir = assignment.files.error_dir.as_ref().filter(|_| records_errors);
        let error_file = error_dir.map(|dir| dir.join(format!("error-{attempt}-{name}.json")));

        let context = Context {
            layout,
            scope,
            task,
            given: &|name| job.given(node_env, name),
            gpus: job.tuning.gpus,
            has_only_cpus: job.tuning.has_only_cpus,
            launcher_procs: job.ranks.could_run,
            is_drop_in: job.tuning.is_drop_in,
            job_id: job.cluster.job_id.as_deref(),
            attempt,
            max_restarts: job.limits.max_restarts,
            error_file: error_file.as_deref(),
            leader_is_set: job.is_set.leader,
            port_is_set: job.is_set.port,
            cluster_is_set: job.is_set.cluster,
        };
        let (mut env, mut problems) = (Vars::new(), Problems::default());
        for framework in &job.tuning.frameworks {
            let mut vars = Vars::new();
            match framework.value.set_vars(&context, &mut vars) {
                Ok(()) => env.extend(vars),
                Err(why) if job.is_set.frameworks || job.has_gang() => {
                    problems.push(why.context(&framework.origin))
                }
                // Nobody asked for this framework, and a job with no gang may never know enough for it.
                Err(_) => {}
            }
        }
        env.retain(|name, set| node_env.get(name).is_none_or(|node| node.value != set.value));
        let expansion = Expansion::new(job, assignment, layout, scope, task);
        let argv = expansion.process(node_env, &mut env, &mut problems);
        problems.finish()?;
        Ok(Process { placement, name, argv, env, error_file, sidecar: false })
    }
}

fn own_task<'a>(layout: &'a Layout) -> Result<&'a Task<'a>> {
    layout.own_task().ok_or_else(|| Error::infrastructure("the roster gives this node no process"))
}
