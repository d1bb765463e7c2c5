//! The job file's `setup` steps, each rerun only when something it depends on has changed.

mod inputs;
mod named;
mod notes;
mod script;

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tracing::info;

pub use self::inputs::is_incidental;
use self::named::{Files, Names, Sight};
pub use self::notes::STATE_DIR;
use self::notes::{Done, Lock, Notes};
pub use self::script::shell_command;
use crate::base::digest::Digest;
use crate::base::error::{Context, Error, Result};
use crate::base::outcome::Failure;
use crate::data::Staged;
use crate::job::plan::Job;
use crate::job::settings::SetupStep;
use crate::node::process::steps::{Step, Steps};
use crate::os::host::Facts;

const LOCK_RETRY: Duration = Duration::from_millis(50);
const NAME_LENGTH: usize = 60;

pub async fn run(job: &Job, staged: &[Staged], steps: &Steps) -> Result<(), Failure> {
    let me = &job.cluster.members[job.cluster.me];
    let setup = Setup {
        base: job.workdir.as_deref().unwrap_or(Path::new(".")),
        scope: &format!("{} {}", me.role, me.index),
        steps: &job.setup,
        staged,
        env: &job.user_env().into_iter().map(|(name, set)| (name, set.value)).collect::<Vec<_>>(),
        facts: &job.facts,
        name: &step_name,
    };
    setup.run(async |step| steps.run(step).await).await.map(drop)
}

pub struct Setup<'a> {
    /// What a step's `dir` is relative to.
    pub base: &'a Path,
    /// Tells apart those who run steps in one folder on one machine.
    pub scope: &'a str,
    pub steps: &'a [SetupStep],
    pub staged: &'a [Staged],
    /// The job's own variables, which every step gets.
    pub env: &'a [(String, String)],
    /// For the other variables that steps inherit.
    pub facts: &'a Facts,
    /// What messages call a step, given its number.
    pub name: &'a dyn Fn(usize, &SetupStep) -> String,
}

impl Setup<'_> {
    /// Hands each step that is out of date to `execute`, and returns how many there were.
    pub async fn run(
        &self,
        mut execute: impl AsyncFnMut(Step) -> Result<(), Failure>,
    ) -> Result<usize, Failure> {
        if self.steps.is_empty() {
            return Ok(0);
        }
        let (base, scope) = (self.base.to_owned(), self.scope.to_owned());
        let notes = aside(move || Notes::of(&base, &scope)).await?;
        let machine_lock = lock(&notes.machine_lock).await?;

        let identities = self.identities();
        let reader = notes.clone();
        let mut done = aside(move || reader.read()).await?;
        // A step that was edited and then changed back has to run again.
        done.steps.retain(|identity, _| identities.contains(identity));
        done.files.retain(|identity, _| done.steps.contains_key(identity));

        let mut ran = 0;
        for (position, (step, identity)) in self.steps.iter().zip(&identities).enumerate() {
            if self.is_up_to_date(step, identity, &notes, &mut done).await? {
                continue;
            }
            let name = (self.name)(position + 1, step);
            let dir = self.dir_of(step);
            if let Some(dir) = aside(move || Some(dir).filter(|dir| !dir.is_dir())).await? {
                let message = format!("{name}: its folder {} does not exist", dir.display());
                let hint = "`dir` is relative to the job's folder; create it with `data` or a step";
                return Err(Error::settings(message).hint(hint).into());
            }
            // Nodes that share a volume must not build in one folder at the same time.
            let folders_lock = match step.dir {
                Some(_) => Some(lock(&notes.folders_lock).await?),
                None => None,
            };
            done.steps.remove(identity);
            remember(&notes, &done).await?;
            let before = self.look(step).await?;
            info!("running {name}");
            execute(Step {
                name,
                argv: shell_command(&step.run),
                env: step.env.clone().into_iter().collect(),
                dir: step.dir.clone(),
            })
            .await?;
            // Measured again, because a build may write among its own inputs.
            done.steps.insert(identity.clone(), self.state_of(step).await?);
            done.files.insert(identity.clone(), Files::between(&before, &self.look(step).await?));
            // What a later step does to an earlier one's files is a part of the same set-up.
            for (earlier, identity) in self.steps.iter().zip(&identities).take(position) {
                done.files.entry(identity.clone()).or_default().accept(&self.look(earlier).await?);
            }
            remember(&notes, &done).await?;
            aside(move || folders_lock.map(Lock::release)).await?;
            ran += 1;
        }
        aside(move || machine_lock.release()).await?;
        Ok(ran)
    }

    async fn is_up_to_date(
        &self,
        step: &SetupStep,
        identity: &str,
        notes: &Notes,
        done: &mut Done,
    ) -> Result<bool> {
        let Some(state) = done.steps.get(identity) else { return Ok(false) };
        if *state != self.state_of(step).await? {
            return Ok(false);
        }
        let now = self.look(step).await?;
        if let Some(files) = done.files.get(identity) {
            return Ok(!files.have_changed(&now, done.files.values()));
        }
        done.files.entry(identity.into()).or_default().accept(&now);
        remember(notes, done).await?;
        Ok(true)
    }

    /// At the files that the step names.
    async fn look(&self, step: &SetupStep) -> Result<Sight> {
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
        aside(move || names.look(&base)).await
    }

    fn dir_of(&self, step: &SetupStep) -> PathBuf {
        step.dir.as_ref().map_or_else(|| self.base.to_owned(), |dir| self.base.join(dir))
    }

    /// Independent of a step's position, so that inserting one does not rerun the others.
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

    async fn state_of(&self, step: &SetupStep) -> Result<String> {
        let mut digest = Digest::default();
        for staged in self.staged {
            digest.add(&staged.fingerprint);
        }
        for (name, value) in BTreeMap::from_iter(self.env.iter().cloned()) {
            digest.add(name).add(value);
        }
        let (dir, paths) = (self.dir_of(step), step.inputs.clone());
        aside(move || inputs::add(&mut digest, &dir, &paths).map(|()| digest.finish())).await?
    }
}

/// Makes every step of the scope out of date.
pub fn forget(base: &Path, scope: &str) {
    Notes::of(base, scope).forget();
}

/// Only the program is named: the rest of the text may hold a secret.
pub fn step_name(number: usize, step: &SetupStep) -> String {
    let words = shlex::split(&step.run).unwrap_or_default();
    // A substitution's words are a part of the value before them.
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
        if let Some(lock) = aside(move || Lock::try_take(&path)).await? {
            return Ok(lock);
        }
        if !std::mem::replace(&mut has_waited, true) {
            info!("waiting for another node's setup steps in this folder");
        }
        tokio::time::sleep(LOCK_RETRY).await;
    }
}

async fn remember(notes: &Notes, done: &Done) -> Result<()> {
    let (notes, done) = (notes.clone(), done.clone());
    aside(move || notes.write(&done)).await
}

/// For all that touches a file: a volume may be slow, and the caller has heartbeats to send.
async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.or_infrastructure("cannot check the setup steps")
}
