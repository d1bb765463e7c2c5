//! What `init` and `delete` work with: the inventory, the list of changes, and a way to run steps.

use std::path::{Path, PathBuf};

use tracing::warn;

use crate::base::error::Result;
use crate::base::outcome::{Cause, Failure, Outcome};
use crate::base::plural::counted;
use crate::fleet::agent::created::Created;
use crate::fleet::agent::folder::{Folder, StateFile};
use crate::fleet::agent::inventory::Inventory;
use crate::fleet::agent::run_dir::RunDir;
use crate::fleet::agent::session::Session;
use crate::fleet::agent::{command, exports};
use crate::fleet::protocol::{Env, Identity};
use crate::node::process::script::Script;
use crate::node::steps::setup;
use crate::os::host::{Facts, inherited};

/// One request's work. The agent's working directory is the host's folder.
pub struct Work<'a> {
    pub folder: &'a Folder,
    pub session: &'a Session,
    pub job: &'a Identity,
    pub inventory: Inventory,
    pub env: &'a Env,
    pub changes: Vec<String>,
}

impl Work<'_> {
    pub fn scope(&self) -> String {
        self.folder.state.display().to_string()
    }

    /// Adds a change such as `ran 2 setup steps`, unless the count is zero.
    pub fn note(&mut self, verb: &str, count: usize, noun: &str) {
        self.changes.extend((count > 0).then(|| format!("{verb} {}", counted(count, noun))));
    }

    /// The host as steps and data sources see it.
    pub fn facts(&self) -> Result<Facts> {
        Ok(Facts::probe().with_env(&exports::before(self.env.clone(), self.folder)?))
    }

    /// Runs the step and records what it creates. Other programs write to a home folder too, so
    /// there only the step's own subfolder is watched.
    pub fn run_watched(&self, step: Script) -> Outcome {
        if let Some(job) = RunDir::running(self.folder).next().map(|run| run.key()) {
            // Its checkpoints would be taken for the step's products.
            warn!("`{job}` is running here, so `delete` will leave what this step creates");
            return self.run(step);
        }
        let holds_home = |dir: &Path| {
            let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
            home.zip(dir.canonicalize().ok()).is_none_or(|(home, dir)| home.starts_with(dir))
        };
        let candidates =
            [Some(PathBuf::from(".")), step.dir.as_ref().map(|dir| Path::new(".").join(dir))];
        let Some(root) = candidates.into_iter().flatten().find(|dir| !holds_home(dir)) else {
            return self.run(step);
        };
        let mut created = Created::load(self.folder)?;
        let ran = created.watch(&root, || self.run(step))?;
        // If the step filled the disk, its own failure says more.
        ran.and(created.save(self.folder).map_err(Failure::from))
    }

    pub fn run(&self, step: Script) -> Outcome {
        let mut command = inherited::command(&step.argv[0]);
        command.envs(exports::before(self.env.clone(), self.folder)?).envs(step.env);
        command.args(&step.argv[1..]).current_dir(step.dir.unwrap_or_else(|| ".".into()));
        let (exit, stderr_tail) = command::run(&mut command, self.session)?;
        if exit.is_success() {
            return Ok(());
        }
        let summary = format!("{} {}", step.name, exit);
        let cause = Cause::Step { name: step.name, exit };
        Err(Failure { stderr_tail, ..Failure::new(cause, summary) })
    }
}

/// The script sees `files` as `"$@"`.
pub fn shell_step(name: String, script: &str, files: Vec<PathBuf>) -> Script {
    let mut argv = setup::shell_command(script);
    argv.push("sh".into());
    argv.extend(files.into_iter().map(Into::into));
    Script { name, argv, env: Vec::new(), dir: None }
}
