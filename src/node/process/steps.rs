//! Commands that prepare a job, run with its logging and signal handling.

use std::ffi::OsString;
use std::path::PathBuf;
use std::rc::Rc;

use super::environment::Environment;
use super::spawn::{Command, Spawner};
use crate::base::outcome::{Cause, Failure};
use crate::job::plan::Job;

pub struct Step {
    /// What messages call it. The arguments are never shown, as they may hold a secret.
    pub name: String,
    pub argv: Vec<OsString>,
    /// Set on top of `Job::step_env`.
    pub env: Vec<(String, String)>,
    pub dir: Option<PathBuf>,
}

pub struct Steps {
    spawner: Rc<Spawner>,
    env: Environment,
}

impl Steps {
    pub fn new(job: &Job, spawner: Rc<Spawner>) -> Self {
        Self { spawner, env: Environment::inherited(&job.facts).with(&job.step_env()) }
    }

    pub async fn run(&self, step: Step) -> Result<(), Failure> {
        let Step { name, argv, dir, .. } = step;
        let mut env = self.env.clone();
        step.env.into_iter().for_each(|(name, value)| env.set(name, value));
        let command = Command { name: "setup".to_owned(), argv, env, dir, ..Command::default() };
        let mut child = self.spawner.spawn(command).map_err(|error| error.context(&name))?;
        let exit = child.wait().await;
        if exit.is_success() {
            return Ok(());
        }
        Err(child.failure(&name, exit, Cause::Step { name: name.clone(), exit }).await)
    }
}
