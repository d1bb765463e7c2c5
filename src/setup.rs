//! The job file's `setup` steps, each rerun only when something it depends on has changed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use crate::data::{self, Staged};
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::host::root_identity;
use crate::launch::{Step, Steps};
use crate::outcome::Failure;
use crate::plan::Job;
use crate::settings::SetupStep;
use crate::stored;

/// Inside the folder that the steps run in, unless that is a destination of data.
pub const STATE_DIR: &str = ".trainit-setup";
const VERSION: u32 = 1;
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
    /// What messages call a step, given its number.
    pub name: &'a dyn Fn(usize, &SetupStep) -> String,
}

/// For each step that succeeded, the state of its data and inputs.
#[derive(Default, Serialize, Deserialize)]
struct Done {
    steps: BTreeMap<String, String>,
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
        let state_dir = state_dir(self.base);
        let machine = root_identity();
        let record = record_file(&state_dir, &machine, self.scope);
        // A read-only folder remembers nothing, so every step runs, which is always safe.
        let _ = fs::create_dir_all(&state_dir);
        let _machine_lock = lock(&state_dir.join(format!("{machine}.lock"))).await;

        let identities = self.identities();
        let mut done: Done = stored::read(&record, VERSION).ok().flatten().unwrap_or_default();
        // A step that was edited and then changed back has to run again.
        done.steps.retain(|identity, _| identities.contains(identity));

        let mut ran = 0;
        for (number, (step, identity)) in (1..).zip(self.steps.iter().zip(identities)) {
            let name = (self.name)(number, step);
            if done.steps.get(&identity) == Some(&self.state_of(step).await?) {
                continue;
            }
            let dir = self.dir_of(step);
            if !dir.is_dir() {
                let message = format!("{name}: its folder {} does not exist", dir.display());
                let hint = "`dir` is relative to the job's folder; create it with `data` or a step";
                return Err(Error::settings(message).hint(hint).into());
            }
            // Nodes that share a volume must not build in one folder at the same time.
            let _folder_lock = match step.dir {
                Some(_) => lock(&state_dir.join("folders.lock")).await,
                None => None,
            };
            done.steps.remove(&identity);
            remember(&record, &done);
            info!("running {name}");
            execute(Step {
                name,
                argv: vec!["/bin/sh".into(), "-c".into(), step.run.clone().into()],
                env: step.env.clone().into_iter().collect(),
                dir: step.dir.clone(),
            })
            .await?;
            // Measured again, because a build may write among its own inputs.
            done.steps.insert(identity, self.state_of(step).await?);
            remember(&record, &done);
            ran += 1;
        }
        Ok(ran)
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
        if step.inputs.is_empty() {
            return Ok(digest.finish());
        }
        let (dir, inputs) = (self.dir_of(step), step.inputs.clone());
        // Inputs may be large, and the caller has heartbeats to send meanwhile.
        let reading = tokio::task::spawn_blocking(move || {
            for input in &inputs {
                let doing = format!("cannot read the setup input {}", input.display());
                digest.add(input.as_os_str().as_bytes());
                add_tree(&mut digest, &dir.join(input), true).or_infrastructure(doing)?;
            }
            Ok(digest.finish())
        });
        reading.await.or_infrastructure("cannot read the setup inputs")?
    }
}

/// Makes every step of the scope out of date.
pub fn forget(base: &Path, scope: &str) {
    // With no record there is nothing to forget.
    let _ = fs::remove_file(record_file(&state_dir(base), &root_identity(), scope));
}

/// A step's effects, such as an installed package, live in the root file system, and the record
/// may outlive that on a volume. So each root has a record of its own.
fn record_file(state_dir: &Path, machine: &str, scope: &str) -> PathBuf {
    state_dir.join(Digest::of([machine, scope]) + ".json")
}

/// Scripts that read every entry of a destination must find only data.
fn state_dir(base: &Path) -> PathBuf {
    let inside = base.join(STATE_DIR);
    let Some(outside) = data::setup_notes(base) else { return inside };
    if inside.exists() {
        // Where the notes cannot be moved, the steps run again, which is always safe.
        let _ = fs::create_dir_all(&outside).and_then(|()| fs::rename(&inside, &outside));
    }
    outside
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

/// By content, because a copy or a checkout changes times without changing anything.
fn add_tree(digest: &mut Digest, path: &Path, follow_link: bool) -> io::Result<()> {
    let metadata = if follow_link { path.metadata() } else { path.symlink_metadata() };
    let kind = match metadata {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        metadata => metadata?.file_type(),
    };
    if kind.is_file() {
        digest.add("file").add_reader(File::open(path)?)?;
    } else if kind.is_symlink() {
        digest.add("link").add(fs::read_link(path)?.as_os_str().as_bytes());
    } else if kind.is_dir() {
        let names = fs::read_dir(path)?.map(|entry| entry.map(|entry| entry.file_name()));
        let mut names = names.collect::<io::Result<Vec<_>>>()?;
        names.retain(|name| !is_incidental(name.as_bytes()));
        names.sort();
        digest.add("folder").add(names.len().to_le_bytes());
        for name in names {
            add_tree(digest.add(name.as_bytes()), &path.join(&name), false)?;
        }
    }
    Ok(())
}

/// Names that change without the sources changing.
pub fn is_incidental(name: &[u8]) -> bool {
    name.starts_with(b".trainit") || name == b".git" || name == b"__pycache__"
}

/// Waits as long as the holder's step takes. `None` where no file can be made.
async fn lock(path: &Path) -> Option<File> {
    let file = File::options().create(true).append(true).open(path).ok()?;
    if !stored::try_lock(&file) {
        info!("waiting for another node's setup steps in this folder");
        while !stored::try_lock(&file) {
            tokio::time::sleep(LOCK_RETRY).await;
        }
    }
    Some(file)
}

fn remember(record: &Path, done: &Done) {
    if let Err(error) = stored::write(record, VERSION, done) {
        // Removing needs no space, and a stale record could make a later run skip a step.
        let _ = fs::remove_file(record);
        if !done.steps.is_empty() {
            warn!("the setup steps will run again next time: {}", error.message);
        }
    }
}
