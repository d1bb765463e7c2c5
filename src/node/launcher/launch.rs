//! An attempt that is about to start.

use super::tools::Tools;
use crate::base::error::Result;
use crate::gang::Participant;
use crate::job::plan::{Assignment, Job, Plan};
use crate::node::process::environment::Environment;
use crate::node::process::hostname;

pub struct Launch {
    pub assignment: Assignment,
    pub plan: Plan,
    /// For every process of the attempt.
    pub env: Environment,
    /// How to log in to each node.
    pub members: Vec<Participant>,
    /// The names that Open MPI's parameter files set.
    pub mpi_parameters: Vec<String>,
}

impl Launch {
    pub fn new(
        job: &Job,
        tools: &Tools,
        assignment: Assignment,
        members: Vec<Participant>,
    ) -> Result<Self> {
        let plan = Plan::new(job, &assignment)?;
        let mut env = Environment::inherited(&job.facts).with(&plan.node_env);
        if !job.is_plain_init() || job.limits.max_restarts > 0 {
            env.set("TRAINIT_ATTEMPT", assignment.attempt.to_string());
        }
        if !job.is_plain_init() {
            // A platform reads the output through a pipe, where Python would lose it in a crash.
            env.default_to("PYTHONUNBUFFERED", "1");
        }
        if let Ok(files) = tools.rank_files() {
            env.set("TRAINIT_HEARTBEAT_FILE", &files.heartbeat);
        }
        if job.node.renames_host {
            hostname::rename(&mut env, &job.node.name, &tools.rank_files()?.dir)?;
        }
        Ok(Self { assignment, plan, env, members, mpi_parameters: Vec::new() })
    }
}
