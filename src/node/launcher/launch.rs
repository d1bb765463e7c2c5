//! An attempt that is about to start.

use super::tools::Tools;
use crate::base::error::Result;
use crate::gang::Members;
use crate::job::plan::{Assignment, Job, Plan, Work};
use crate::job::settings::RESUME_VARIABLE;
use crate::node::process::environment::Environment;
use crate::node::process::hostname;

pub struct Launch {
    pub assignment: Assignment,
    pub plan: Plan,
    /// For every process of the attempt.
    pub env: Environment,
    /// How to log in to each node.
    pub members: Members,
    /// In an elastic job: what this node stages, sets up and uploads with this attempt's rank.
    pub work: Option<Work>,
    /// The names that Open MPI's parameter files set.
    pub mpi_parameters: Vec<String>,
}

impl Launch {
    pub fn new(job: &Job, tools: &Tools, assignment: Assignment, members: Members) -> Result<Self> {
        // The save is not known yet: `replan` brings it.
        let resume_from = job.promised_save();
        let plan = Plan::new(job, &Assignment { resume_from, ..assignment.clone() })?;
        let mut env = Environment::inherited(&job.facts);
        if job.names_the_save() {
            env = without_a_save(&env);
        }
        let mut env = env.with(&plan.node_env);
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
        let work = job.work_in(&assignment.roster)?;
        Ok(Self { assignment, plan, env, members, work, mpi_parameters: Vec::new() })
    }

    /// Plans again for `assignment.resume_from`. What steps have added to `env` stays.
    pub fn replan(&mut self, job: &Job) -> Result<()> {
        let plan = Plan::new(job, &self.assignment)?;
        self.env = without_a_save(&self.env);
        if let Some(save) = &self.assignment.resume_from {
            self.env.set(RESUME_VARIABLE, save);
        }
        for (name, set) in &plan.node_env {
            if name == RESUME_VARIABLE || self.plan.node_env.get(name) != Some(set) {
                self.env.set(name, &set.value);
            }
        }
        self.plan = plan;
        Ok(())
    }
}

fn without_a_save(env: &Environment) -> Environment {
    let mut pairs = Vec::from(env.clone());
    pairs.retain(|(name, _)| name != RESUME_VARIABLE);
    pairs.into()
}
