//! Commands that prepare a job, run with its logging and signal handling.

use std::ffi::OsString;
use std::path::PathBuf;
use std::rc::Rc;

use super::command::Command;
use super::environment::Environment;
use super::spawn::Spawner;
use crate::base::outcome::{Cause, Failure};

pub struct Script {
    /// What messages call it. The arguments are never shown, as they may hold a secret.
    pub name: String,
    pub argv: Vec<OsString>,
    /// Set on top of `Job::script_env`.
    pub env: Vec<(String, String)>,
    pub dir: Option<PathBuf>,
}

pub struct Scripts {
    pub spawner: Rc<Spawner>,
    pub env: Environment,
}

impl Scripts {
    pub async fn run(&self, script: Script) -> Result<(), Failure> {
        let Script { name, argv, dir, .. } = script;
        let mut env = self.env.clone();
        script.env.into_iter().for_each(|(name, value)| env.set(name, value));
        let command = Command {
            name: "setup".to_owned(),
            is_step: true,
            argv,
            env,
            dir,
            ..Command::default()
        };
        let mut child = self.spawner.spawn(command).await.map_err(|error| error.context(&name))?;
        let exit = child.wait().await;
        if exit.is_success() {
            return Ok(());
        }
        Err(child.failure(&name, exit, Cause::Step { name: name.clone(), exit }).await)
    }
}
