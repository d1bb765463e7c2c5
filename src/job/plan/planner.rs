//! From a job and an assignment to this node's processes.

use std::cell::LazyCell;
use std::ffi::OsString;
use std::path::PathBuf;

use super::assignment::Assignment;
use super::command::{Sidecar, lossy};
use super::expansion::Expansion;
use super::job::Job;
use super::machine;
use crate::base::cluster::{Member, Peer, Placement, Role};
use crate::base::error::Result;
use crate::base::sourced::{Sourced, Vars};
use crate::job::framework::{Context, Framework, Given, Layout, Scope};
use crate::job::launcher::StartedBy;
use crate::job::programs::{Call, Place, Shape};
use crate::job::settings::Problems;

/// Stands for the run directory in a plan.
const RUN_DIR: &str = "<run-dir>";

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Process {
    /// `None` for a command that is no rank: a server, or one that starts ranks itself.
    pub placement: Option<Placement>,
    /// What logs call it: the rank number, else a word such as `ps0` or `node1`.
    pub name: String,
    pub argv: Vec<OsString>,
    /// Set on top of `Plan::node_env`.
    pub env: Vars,
    /// Where the process may leave a traceback in torch's `@record` format.
    pub error_file: Option<PathBuf>,
    /// It lives as long as the job and is then stopped, successfully.
    pub sidecar: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plan {
    /// For every process on this node, remote logins and mpirun included.
    pub node_env: Vars,
    /// This node's processes. Under `mpi`, the ranks that mpirun places here by default.
    pub processes: Vec<Process>,
    /// The job as known programs are to see it; `None` where they are left as they are.
    pub shape: Option<Shape>,
    /// Files that the command needs, such as a launcher's configuration.
    pub files: Vec<(PathBuf, String)>,
}

impl Plan {
    pub fn new(job: &Job, assignment: &Assignment) -> Result<Self> {
        let assignment = &with_every_host(job, assignment);
        let mut planner = Planner::new(job, assignment)?;
        let (role, launcher) = (assignment.me().member.role, assignment.command.launcher);
        if let Some(scope) = (launcher.scope_of_logins)(&planner.layout).filter(|_| role.trains()) {
            let vars = planner.process(scope).map(|process| process.env);
            planner.node_env.extend(vars.unwrap_or_default());
        }
        let scopes = match role {
            // The launcher pod of an MPI job: the leader does its work.
            Role::Controller if launcher.needs_remote_shell => vec![],
            _ if !role.trains() => vec![Scope::Service],
            _ => (launcher.processes)(&planner.layout, job.mpi.num_procs),
        };
        let processes = scopes.into_iter().map(|scope| planner.process(scope));
        let (node_env, processes) = (planner.node_env.clone(), processes.collect::<Result<_>>()?);
        let mut plan = Self { node_env, processes, shape: None, files: Vec::new() };
        for Sidecar { name, argv, env } in assignment.command.sidecars.clone() {
            plan.processes.push(Process { name, argv, env, sidecar: true, ..Process::default() });
        }
        planner.fit(&mut plan).map(|()| plan)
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
fn with_every_host(job: &Job, assignment: &Assignment) -> Assignment {
    let Member { role, node_rank, .. } = assignment.me().member;
    let is_here = |member: &Member| (member.role, member.node_rank) == (role, node_rank);
    let mut named = assignment.clone();
    let peers = &mut named.roster.peers;
    let is_alone = peers.iter().all(|peer| is_here(&peer.member));
    let own = LazyCell::new(|| match is_alone {
        true => "127.0.0.1".into(),
        false => job.facts.own_address().map_or(job.node.name.clone(), |ip| ip.to_string()),
    });
    for Peer { member, .. } in peers.iter_mut().filter(|peer| peer.member.host.is_none()) {
        let pending = job.has_gang().then(|| format!("<{}{}>", member.role, member.node_rank));
        member.host = if is_here(member) { Some(own.clone()) } else { pending };
    }
    named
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
        node_env.extend(Expansion::new(job, assignment, &layout, Scope::Node)?.node_vars());
        if job.tuning.covers_machine {
            let interface = assignment.interface.as_deref();
            node_env.extend(machine::vars(job, interface, &layout, &node_env));
        }
        Ok(Self { job, assignment, layout, node_env })
    }

    fn process(&self, scope: Scope) -> Result<Process> {
        let Self { job, assignment, layout, node_env } = self;
        let (member, attempt) = (&layout.me.member, assignment.attempt);
        let expansion = Expansion::new(job, assignment, layout, scope)?;
        let placement = scope.placement();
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
            task: expansion.values.task,
            given: &|name| job.given(node_env, name),
            tuning: &job.tuning,
            is_set: &job.is_set,
            could_run: job.ranks.could_run,
            job_id: job.cluster.job_id.as_deref(),
            attempt,
            max_restarts: job.limits.max_restarts,
            error_file: error_file.as_deref(),
        };
        let (mut env, mut problems) = (Vars::new(), Problems::default());
        for framework in &job.frameworks {
            let mut vars = Vars::new();
            match framework.value.set_vars(&context, &mut vars) {
                Ok(()) => env.extend(vars),
                // Nobody asked for this framework, and a job with no gang may never know enough for it.
                Err(_) if !job.is_set.frameworks && !job.has_gang() => {}
                Err(why) => problems.push(why.context(&framework.origin)),
            }
        }
        env.retain(|name, set| node_env.get(name).is_none_or(|node| node.value != set.value));
        let argv = expansion.apply(node_env, &mut env, &mut problems);
        problems.finish()?;
        Ok(Process { placement, name, argv, env, error_file, sidecar: false })
    }

    /// Gives the plan the job's shape, and completes a command that is a program such as torchrun.
    fn fit(&self, plan: &mut Plan) -> Result<()> {
        let (job, command) = (self.job, &self.assignment.command);
        let Some(process) = plan.processes.first_mut().filter(|_| job.ranks.fits_programs) else {
            return Ok(());
        };
        let vars = plan.node_env.clone().into_iter().chain(process.env.clone()).collect();
        let given = &|name: &str| job.given(&vars, name);
        let Some(shape) = self.shape(given) else { return Ok(()) };
        let call = Call::find(&lossy(&process.argv)).zip(command.calls.direct.as_ref());
        // Until the nodes have met, the leader cannot count their ranks, so it might refuse wrongly.
        let is_early = shape.place == Place::OnTheLeader && !shape.has_met;
        if let Some((call, as_read)) = call.filter(|_| !is_early) {
            let call = call.with_config_of(as_read);
            let fitted = call.fit(&Shape { is_command: true, ..shape.clone() }, given)?;
            fitted.apply(&mut process.argv);
            for (name, value) in fitted.vars {
                if !job.user.previews.contains_key(name) {
                    let origin = format!("for {}", call.known.name);
                    process.env.insert(name.into(), Sourced::new(value, origin));
                }
            }
            plan.files = fitted.files;
        }
        // A watch for known programs would find trainit's own mpirun.
        plan.shape = Some(shape).filter(|_| !command.launcher.is(StartedBy::Mpirun));
        Ok(())
    }

    fn shape(&self, given: Given) -> Option<Shape> {
        let Self { job, assignment: Assignment { command, files, .. }, layout, .. } = self;
        let (place, procs) = (command.launcher.place_of_program)(layout, job.ranks.could_run);
        // A program that starts one node's ranks may run as another user, behind `gosu`.
        let folder = if place == Place::OnTheLeader { &files.run_dir } else { &files.error_dir };
        let workers = layout.trainers().filter(|task| task.host().ok() != layout.leader().ok());
        let has_addresses = layout.tasks.iter().any(|task| task.peer.address.is_some());
        Some(Shape {
            place,
            procs,
            node_rank: layout.me.member.node_rank,
            leader: given("MASTER_ADDR").or(layout.leader().ok().map(String::from))?,
            workers: workers.filter_map(|task| task.host().ok().map(String::from)).collect(),
            port: given("MASTER_PORT").and_then(|it| it.parse().ok()).unwrap_or(layout.base_port),
            gpus: job.tuning.gpus,
            procs_are_set: job.is_set.ranks,
            nodes_are_set: job.is_set.cluster,
            has_met: has_addresses || !job.has_gang() || !job.facts.online,
            is_command: false,
            folder: folder.clone().unwrap_or(RUN_DIR.into()),
        })
    }
}
