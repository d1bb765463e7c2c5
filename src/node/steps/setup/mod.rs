//! The job file's `setup` steps, each rerun only when something it depends on has changed.

mod inputs;
mod named;
mod script;
mod state;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use tracing::info;

pub use self::inputs::is_incidental;
use self::named::{Files, Names, Snapshot};
pub use self::script::shell_command;
pub use self::state::STATE_DIR;
use self::state::{Done, Lock, StateFiles};
use super::step::{Node, Step};
use crate::base::digest::Digest;
use crate::base::error::{Context, Error, Result};
use crate::base::outcome::Failure;
use crate::data::Staged;
use crate::job::settings::SetupStep;
use crate::node::launcher::Launch;
use crate::node::process::script::Script;
use crate::node::state::Phase;
use crate::os::host::Facts;

const LOCK_RETRY: Duration = Duration::from_millis(50);
const NAME_LENGTH: usize = 60;

/// The steps that it has last run, and the data that they found.
#[derive(Default)]
pub struct RunSetup(RefCell<(Vec<SetupStep>, Vec<Staged>)>);

impl RunSetup {
    async fn run(&self, node: &Node, steps: &[SetupStep]) -> Result<(), Failure> {
        let (job, scripts) = (&node.job, node.scripts());
        let wanted = (steps.to_vec(), node.staged.borrow().clone());
        if *self.0.borrow() == wanted {
            return Ok(());
        }
        let env = job.user_env(&node.command.borrow());
        node.state.enter(Phase::Setup);
        let setup = Setup {
            base: job.workdir.as_deref().unwrap_or(Path::new(".")),
            scope: &format!("{} {}", job.me().role, job.me().index),
            steps,
            staged: &wanted.1,
            env: &env.into_iter().map(|(name, set)| (name, set.value)).collect::<Vec<_>>(),
            facts: &job.facts,
            name: &step_name,
        };
        setup.run(async |script| scripts.run(script).await).await?;
        // A step may have signed in anew.
        node.data.forget_credentials();
        self.0.replace(wanted);
        Ok(())
    }
}

#[async_trait(?Send)]
impl Step for RunSetup {
    async fn prepare(&self, node: &Node) -> Result<(), Failure> {
        self.run(node, &node.job.setup).await
    }

    /// In an elastic job, the node may have another rank or share by now.
    async fn before_attempt(&self, node: &Node, launch: &mut Launch) -> Result<(), Failure> {
        match &launch.work {
            Some(work) if node.job.me().role.trains() => self.run(node, &work.setup).await,
            _ => Ok(()),
        }
    }
}

pub struct Setup<'a> {
    /// What a step's `dir` is relative to.
    pub base: &'a Path,
    /// Keeps apart the records of nodes that share a folder and a machine.
    pub scope: &'a str,
    pub steps: &'a [SetupStep],
    pub staged: &'a [Staged],
    /// The job's own variables, which every step gets.
    pub env: &'a [(String, String)],
    /// Has the other variables, which steps inherit.
    pub facts: &'a Facts,
    /// What messages call a step, given its number.
    pub name: &'a dyn Fn(usize, &SetupStep) -> String,
}

impl Setup<'_> {
    /// Hands each step that is out of date to `execute`, and returns how many there were.
    pub async fn run(
        &self,
        mut execute: impl AsyncFnMut(Script) -> Result<(), Failure>,
    ) -> Result<usize, Failure> {
        if self.steps.is_empty() {
            return Ok(0);
        }
        let (base, scope) = (self.base.to_owned(), self.scope.to_owned());
        let state = off_loop(move || StateFiles::of(&base, &scope)).await?;
        let machine_lock = lock(&state.machine_lock).await?;

        let identities = self.identities();
        let reader = state.clone();
        let mut done = off_loop(move || reader.read()).await?;
        // A step that was edited and then changed back has to run again.
        done.steps.retain(|identity, _| identities.contains(identity));
        done.files.retain(|identity, _| done.steps.contains_key(identity));

        let mut ran = 0;
        for (position, (step, identity)) in self.steps.iter().zip(&identities).enumerate() {
            if self.is_up_to_date(step, identity, &state, &mut done).await? {
                continue;
            }
            let name = (self.name)(position + 1, step);
            let dir = self.dir_of(step);
            if let Some(dir) = off_loop(move || Some(dir).filter(|dir| !dir.is_dir())).await? {
                let message = format!("{name}: its folder {} does not exist", dir.display());
                let hint = "`dir` is relative to the job's folder; create it with `data` or a step";
                return Err(Error::settings(message).hint(hint).into());
            }
            // Nodes that share a volume must not build in one folder at the same time.
            let folders_lock = match step.dir {
                Some(_) => Some(lock(&state.folders_lock).await?),
                None => None,
            };
            done.steps.remove(identity);
            save(&state, &done).await?;
            let before = self.snapshot(step).await?;
            info!("running {name}");
            execute(Script {
                name,
                argv: shell_command(&step.run),
                env: step.env.clone().into_iter().collect(),
                dir: step.dir.clone(),
            })
            .await?;
            // Measured again, because a build may write among its own inputs.
            done.steps.insert(identity.clone(), self.digest_of(step).await?);
            let after = self.snapshot(step).await?;
            done.files.insert(identity.clone(), Files::between(&before, &after));
            // A step that changes an earlier step's files must not make that one run again.
            for (earlier, identity) in self.steps.iter().zip(&identities).take(position) {
                let now = self.snapshot(earlier).await?;
                done.files.entry(identity.clone()).or_default().accept(&now);
            }
            save(&state, &done).await?;
            off_loop(move || folders_lock.map(Lock::release)).await?;
            ran += 1;
        }
        off_loop(move || machine_lock.release()).await?;
        Ok(ran)
    }

    async fn is_up_to_date(
        &self,
        step: &SetupStep,
        identity: &str,
        state: &StateFiles,
        done: &mut Done,
    ) -> Result<bool> {
        let Some(digest) = done.steps.get(identity) else { return Ok(false) };
        if *digest != self.digest_of(step).await? {
            return Ok(false);
        }
        let now = self.snapshot(step).await?;
        if let Some(files) = done.files.get(identity) {
            return Ok(!files.have_changed(&now, done.files.values()));
        }
        done.files.entry(identity.into()).or_default().accept(&now);
        save(state, done).await?;
        Ok(true)
    }

    /// The files that the step names, as they are now.
    async fn snapshot(&self, step: &SetupStep) -> Result<Snapshot> {
        let variable = |name: &str| {
            let of_job =
                || self.env.iter().find(|(given, _)| given == name).map(|(_, value)| value);
            let set = step.env.get(name).or_else(of_job).map(String::as_str);
            // The shell sets PWD to the step's folder.
            set.or(if name == "PWD" { Some(".") } else { self.facts.var(name) }).map(String::from)
        };
        let names =
            Names::in_script(&step.run, step.dir.as_deref().unwrap_or("".as_ref()), &variable);
        let base = self.base.to_owned();
        off_loop(move || names.snapshot(&base)).await
    }

    fn dir_of(&self, step: &SetupStep) -> PathBuf {
        step.dir.as_ref().map_or_else(|| self.base.to_owned(), |dir| self.base.join(dir))
    }

    /// An identity leaves out the step's position, so that inserting one does not rerun the others.
    fn identities(&self) -> Vec<String> {
        let identity = |(position, step): (usize, &SetupStep)| {
            let twins = self.steps[..position].iter().filter(|earlier| *earlier == step).count();
            let mut digest = Digest::default();
            digest.add(&step.run).add(twins.to_le_bytes());
            digest.add(step.dir.as_deref().unwrap_or(Path::new("")).as_os_str().as_bytes());
            for (name, value) in BTreeMap::from_iter(&step.env) {
                digest.add(name).add(value);
            }
            digest.finish()
        };
        self.steps.iter().enumerate().map(identity).collect()
    }

    async fn digest_of(&self, step: &SetupStep) -> Result<String> {
        let mut digest = Digest::over(self.staged.iter().map(|staged| &staged.fingerprint));
        for (name, value) in BTreeMap::from_iter(self.env.iter().cloned()) {
            digest.add(name).add(value);
        }
        let (dir, paths) = (self.dir_of(step), step.inputs.clone());
        off_loop(move || inputs::add(&mut digest, &dir, &paths).map(|()| digest.finish())).await?
    }
}

/// Makes every step of the scope out of date.
pub fn forget(base: &Path, scope: &str) {
    StateFiles::of(base, scope).forget();
}

/// Only the program is named: the rest of the text may hold a secret.
pub fn step_name(number: usize, step: &SetupStep) -> String {
    let words = shlex::split(&step.run).unwrap_or_default();
    // The words after `$(` are part of a value, so none of them is the program.
    let mut plain = words.iter().take_while(|word| !word.contains(['(', '`']));
    match plain.find(|word| !word.contains('=')) {
        Some(program) if program.len() <= NAME_LENGTH => format!("setup step {number} ({program})"),
        _ => format!("setup step {number}"),
    }
}

/// Waits as long as the holder's step takes.
async fn lock(path: &Path) -> Result<Lock> {
    let mut has_waited = false;
    loop {
        let path = path.to_owned();
        if let Some(lock) = off_loop(move || Lock::try_take(&path)).await? {
            return Ok(lock);
        }
        if !std::mem::replace(&mut has_waited, true) {
            info!("waiting for another node's setup steps in this folder");
        }
        tokio::time::sleep(LOCK_RETRY).await;
    }
}

async fn save(state: &StateFiles, done: &Done) -> Result<()> {
    let (state, done) = (state.clone(), done.clone());
    off_loop(move || state.write(&done)).await
}

/// All file I/O goes through this: a volume may be slow, and the caller has heartbeats to send.
async fn off_loop<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.or_infrastructure("cannot check the setup steps")
}
