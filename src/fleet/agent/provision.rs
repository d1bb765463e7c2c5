//! Brings a host's folder to the state that the job file describes.

mod delete;
mod sources;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tracing::{info, warn};

pub(super) use self::delete::delete;
use super::ledger::{Ledger, Made};
use super::owners::{Owner, Owners};
use super::runs::RunDir;
use super::session::{Session, gone};
use super::{Folder, exports};
use crate::base::digest::Digest;
use crate::base::error::{Context, Error, Result};
use crate::base::outcome::{Cause, Failure};
use crate::base::secret;
use crate::data::Staged;
use crate::fleet::identity::Identity;
use crate::fleet::protocol::{Env, Product, Provision, Reply};
use crate::fleet::{count, files};
use crate::node::Phase;
use crate::node::process::steps::Step;
use crate::node::steps::setup::{self, Setup};
use crate::os::host::Facts;
use crate::record;

/// One request's work. The agent's working directory is the host's folder.
struct Work<'a> {
    folder: &'a Folder,
    session: &'a Session,
    job: &'a Identity,
    ledger: Ledger,
    env: &'a Env,
    changes: Vec<String>,
}

pub(super) fn apply(
    folder: &Folder,
    wanted: &Provision,
    session: &Session,
) -> Result<Reply, Failure> {
    wanted.env.iter().for_each(|(name, value)| secret::withhold(name, value));
    folder.remove_other_binaries();
    let ledger = Ledger::load(folder)?;
    let job = &wanted.job;
    let mut work = Work { folder, session, job, ledger, env: &wanted.env, changes: Vec::new() };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.or_infrastructure("cannot start")?;
    let applied = runtime.block_on(session.hangup.run_until_cancelled(work.apply(wanted)));
    runtime.shutdown_background();
    applied.ok_or_else(gone)?.map(|phases| Reply::Provisioned { changes: work.changes, phases })
}

impl Work<'_> {
    async fn apply(&mut self, wanted: &Provision) -> Result<Vec<record::Phase>, Failure> {
        Owners::update(self.folder, self.job, |uses| {
            uses.dests.extend(wanted.data.iter().map(|request| request.dest.clone()));
            uses.products.extend(wanted.products.iter().map(|product| product.name.clone()));
        })?;
        // First, so that the steps see them.
        self.adopt_exports(wanted)?;
        let began = self.mark();
        let mut staged = self.stage(&wanted.data, wanted.occasion).await?;
        let mut phases = Vec::from_iter(self.phase_since(Phase::Data, began));
        let began = self.mark();
        for (position, product) in wanted.products.iter().enumerate() {
            self.deliver(position, product)?;
            staged.push(Staged { fingerprint: product.digest.clone() });
        }
        let scope = self.scope();
        let setup = Setup {
            base: Path::new("."),
            scope: &scope,
            steps: &wanted.setup,
            staged: &staged,
            env: &wanted.env,
            facts: &Facts::probe().with_env(&self.variables()?),
            name: &setup::step_name,
        };
        let ran = setup.run(async |step| self.run_watched(step)).await?;
        self.note(ran, |ran| format!("ran {}", count(ran, "setup step")));
        phases.extend(self.phase_since(Phase::Setup, began));
        let written = exports::write_file(&self.folder.dir, &self.ledger.exports)
            .or_infrastructure(format_args!("cannot write {}", exports::FILE))?;
        self.note(written.into(), |_| format!("wrote {}", exports::FILE));
        Ok(phases)
    }

    /// The time, and how many changes have been made by then.
    fn mark(&self) -> (record::Time, usize) {
        (record::now(), self.changes.len())
    }

    /// `None` if there was nothing to do.
    fn phase_since(
        &self,
        phase: Phase,
        (started, changes): (record::Time, usize),
    ) -> Option<record::Phase> {
        let ended = Some(record::now());
        (self.changes.len() > changes).then(|| record::Phase {
            name: phase.name().into(),
            started,
            ended,
        })
    }

    fn scope(&self) -> String {
        self.folder.state.display().to_string()
    }

    fn note(&mut self, number: usize, text: impl FnOnce(usize) -> String) {
        self.changes.extend((number > 0).then(|| text(number)));
    }

    fn adopt_exports(&mut self, wanted: &Provision) -> Result<()> {
        let exports = exports::adopted(&self.ledger.exports, &wanted.exports, wanted.occasion);
        if exports == self.ledger.exports {
            return Ok(());
        }
        self.ledger.exports = exports;
        self.ledger.save(self.folder)
    }

    fn deliver(&mut self, position: usize, product: &Product) -> Result<(), Failure> {
        let Product { name, dest, install, uninstall, .. } = product;
        let digest =
            Some(Digest::of([&product.digest, &format!("{dest:?} {install:?} {uninstall:?}")]));
        let entry = self.ledger.products.entry(name.clone()).or_default();
        if entry.digest == digest && entry.files.iter().all(|file| file.exists()) {
            return Ok(());
        }
        if entry.digest.is_some() && entry.digest != digest {
            self.refuse_to_replace_anothers(name)?;
        }
        let entry = self.ledger.products.entry(name.clone()).or_default();
        entry.digest = None;
        let earlier = std::mem::take(&mut entry.files);

        let arrivals = tempfile::Builder::new().prefix("products-").tempdir_in(&self.folder.state);
        let arrivals = arrivals.or_infrastructure("cannot store the copied files")?;
        self.session.reply(&Reply::Wants(position));
        self.session.receive_archive(arrivals.path())?;
        let mut names = files::walk(arrivals.path(), |_| false).or_infrastructure(name)?;
        names.retain(|name| arrivals.path().join(name).is_file());

        let home =
            dest.as_ref().map_or(arrivals.path().to_owned(), |dest| Path::new(".").join(dest));
        let files: Vec<_> = names.iter().map(|name| home.join(name)).collect();
        let mut made = Made::load(self.folder)?;
        // An old wheel beside the new one would confuse `pip install *.whl`.
        earlier.iter().try_for_each(|file| made.remove_file(file).map(drop))?;
        if dest.is_some() {
            let mut moves = names.iter().zip(&files);
            let moved: Result<()> = moves.try_for_each(|(name, to)| {
                let aside = put(&arrivals.path().join(name), to, &mut made)?;
                self.changes.extend(aside.map(|aside| format!("set aside {}", aside.display())));
                Ok(())
            });
            made.save(self.folder)?;
            moved?;
            self.ledger.products.entry(name.clone()).or_default().files = files.clone();
        }
        self.ledger.save(self.folder)?;

        if let Some(install) = install {
            let step = shell_step(format!("the installation of {name}"), install, files);
            info!("running {}", step.name);
            self.run_watched(step)?;
        }
        let entry = self.ledger.products.entry(name.clone()).or_default();
        (entry.digest, entry.uninstall) = (digest, uninstall.clone());
        self.changes
            .push(format!("{} {name}", if install.is_some() { "installed" } else { "copied" }));
        Ok(self.ledger.save(self.folder)?)
    }

    fn refuse_to_replace_anothers(&self, product: &str) -> Result<()> {
        let needs_it = |owner: &Owner| {
            !owner.project.is(&self.job.project)
                && owner.uses.as_ref().is_some_and(|uses| uses.products.contains(product))
        };
        match Owners::running(self.folder, |owner| owner.is_some_and(needs_it))? {
            Some(job) if job != self.job.key => {
                let message = format!("the running job `{job}` uses another {product}");
                Err(Error::settings(message).hint("wait for it, or give this job its own `dir`"))
            }
            _ => Ok(()),
        }
    }

    fn variables(&self) -> Result<Env> {
        self.folder.variables(self.env.clone())
    }

    /// Records what the step creates. In a home folder much else goes on, so there only the
    /// step's own subfolder is watched.
    fn run_watched(&self, step: Step) -> Result<(), Failure> {
        if let Some(job) = RunDir::running(self.folder).next().map(|run| run.job()) {
            // Its checkpoints would be taken for the step's products.
            warn!("`{job}` is running here, so `delete` will leave what this step creates");
            return self.run(step);
        }
        let is_busy = |dir: &Path| {
            let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
            home.zip(dir.canonicalize().ok()).is_none_or(|(home, dir)| home.starts_with(dir))
        };
        let candidates =
            [Some(PathBuf::from(".")), step.dir.as_ref().map(|dir| Path::new(".").join(dir))];
        let Some(root) = candidates.into_iter().flatten().find(|dir| !is_busy(dir)) else {
            return self.run(step);
        };
        let mut made = Made::load(self.folder)?;
        let ran = made.watch(&root, || self.run(step))?;
        // If the step filled the disk, its own failure says more.
        ran.and(made.save(self.folder).map_err(Failure::from))
    }

    fn run(&self, step: Step) -> Result<(), Failure> {
        let mut command = Command::new(&step.argv[0]);
        command.args(&step.argv[1..]).envs(self.variables()?).envs(step.env);
        let ran = self.session.run(command.current_dir(step.dir.unwrap_or_else(|| ".".into())))?;
        if ran.exit.is_success() {
            return Ok(());
        }
        let summary = format!("{} {}", step.name, ran.exit);
        let cause = Cause::Step { name: step.name, exit: ran.exit };
        Err(Failure { stderr_tail: ran.stderr_tail, ..Failure::new(cause, summary) })
    }
}

/// The script sees `files` as `"$@"`.
fn shell_step(name: String, script: &str, files: Vec<PathBuf>) -> Step {
    let mut argv = setup::shell_command(script);
    argv.push("sh".into());
    argv.extend(files.into_iter().map(Into::into));
    Step { name, argv, env: Vec::new(), dir: None }
}

/// Returns the new name of a file of the user's that was in the way.
fn put(from: &Path, to: &Path, made: &mut Made) -> Result<Option<PathBuf>> {
    let doing = format!("cannot write {}", to.display());
    let folder = to.parent().unwrap_or(Path::new("."));
    let is_taken = to.is_symlink() || to.is_file();
    let is_users = is_taken && !made.is_unchanged_file(to) && !has_same_bytes(from, to);
    let aside = is_users.then(|| unused_name(to));
    made.expect_folder(folder);
    (aside.as_ref().map_or(Ok(()), |aside| fs::rename(to, aside)))
        .and_then(|()| fs::create_dir_all(folder))
        // The destination may be on another file system.
        .and_then(|()| fs::rename(from, to).or_else(|_| fs::copy(from, to).map(drop)))
        .or_infrastructure(doing)?;
    made.add(to);
    Ok(aside)
}

fn has_same_bytes(a: &Path, b: &Path) -> bool {
    let digest = |path: &Path| {
        let (file, mut digest) = (fs::File::open(path).ok()?, Digest::default());
        digest.add_reader(file).ok()?;
        Some(digest.finish())
    };
    b.is_file() && digest(a).is_some_and(|ours| Some(ours) == digest(b))
}

/// `NAME.~1~`, as `cp --backup` would call it.
fn unused_name(path: &Path) -> PathBuf {
    let mut names = (1..).map(|number| path.with_added_extension(format!("~{number}~")));
    names.find(|name| name.symlink_metadata().is_err()).unwrap_or_default()
}
