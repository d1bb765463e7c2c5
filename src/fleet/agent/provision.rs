//! Brings a host's folder to the state that the job file describes, and takes that back.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tracing::{info, warn};

use super::ledger::{Ledger, Made, Source};
use super::runs::RunDir;
use super::session::{Session, gone};
use super::{Folder, exports};
use crate::data::{self, Staged};
use crate::digest::Digest;
use crate::error::{Context, Error, Result};
use crate::fleet::protocol::{Env, Exports, Occasion, Product, Provision, Reply};
use crate::fleet::{count, files};
use crate::host::Facts;
use crate::launch::Step;
use crate::outcome::{Cause, Failure};
use crate::record;
use crate::setup::{self, Setup};
use crate::supervise::Phase;

/// One request's work. The agent's working directory is the host's folder.
struct Work<'a> {
    folder: &'a Folder,
    session: &'a Session,
    ledger: Ledger,
    env: &'a Env,
    changes: Vec<String>,
}

pub(super) fn apply(
    folder: &Folder,
    wanted: &Provision,
    session: &Session,
) -> Result<Reply, Failure> {
    folder.remove_other_binaries();
    let ledger = Ledger::load(folder)?;
    let mut work = Work { folder, session, ledger, env: &wanted.env, changes: Vec::new() };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.or_infrastructure("cannot start")?;
    let applied = runtime.block_on(session.hangup.run_until_cancelled(work.apply(wanted)));
    runtime.shutdown_background();
    applied.ok_or_else(gone)?.map(|phases| Reply::Provisioned { changes: work.changes, phases })
}

pub(super) fn delete(folder: &Folder, session: &Session) -> Result<Vec<String>, Failure> {
    if let Some(job) = RunDir::running(folder) {
        let message = format!("the job `{job}` is running in this folder");
        return Err(Error::settings(message).hint("end it with `trainit fleet stop` first").into());
    }
    let ledger = Ledger::load(folder)?;
    Work { folder, session, ledger, env: &Env::new(), changes: Vec::new() }.delete()
}

impl Work<'_> {
    async fn apply(&mut self, wanted: &Provision) -> Result<Vec<record::Phase>, Failure> {
        // First, so that the steps see them.
        self.adopt_exports(wanted)?;
        let began = record::now();
        let mut staged = self.stage(&wanted.data, wanted.occasion).await?;
        let (has_data, data_changes) = (record::now(), self.changes.len());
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
            name: &setup::step_name,
        };
        let ran = setup.run(async |step| self.run_watched(step)).await?;
        self.note(ran, |ran| format!("ran {}", count(ran, "setup step")));
        let phases = [
            (data_changes > 0, Phase::Data, began, has_data),
            (self.changes.len() > data_changes, Phase::Setup, has_data, record::now()),
        ];
        let phases = phases.into_iter().filter(|(had_work, ..)| *had_work).map(
            |(_, phase, started, ended)| record::Phase {
                name: phase.name().into(),
                started,
                ended: Some(ended),
            },
        );
        let written = exports::write_file(&self.folder.dir, &self.ledger.exports)
            .or_infrastructure(format_args!("cannot write {}", exports::FILE))?;
        self.note(written.into(), |_| format!("wrote {}", exports::FILE));
        Ok(phases.collect())
    }

    fn scope(&self) -> String {
        self.folder.state.display().to_string()
    }

    fn note(&mut self, number: usize, text: impl FnOnce(usize) -> String) {
        self.changes.extend((number > 0).then(|| text(number)));
    }

    fn adopt_exports(&mut self, wanted: &Provision) -> Result<()> {
        let mut exports = match wanted.occasion {
            Occasion::Run => self.ledger.exports.clone(),
            Occasion::Init | Occasion::Update => Exports::default(),
        };
        exports.values.extend(wanted.exports.values.clone());
        exports.paths.extend(wanted.exports.paths.clone());
        if exports == self.ledger.exports {
            return Ok(());
        }
        self.ledger.exports = exports;
        self.ledger.save(self.folder)
    }

    /// Only `update` asks a source again once it has arrived.
    async fn stage(
        &mut self,
        requests: &[data::Request],
        occasion: Occasion,
    ) -> Result<Vec<Staged>> {
        let keys: Vec<_> = requests.iter().map(key_of).collect();
        let fingerprints = |ledger: &Ledger| -> Vec<_> {
            keys.iter().map(|key| ledger.data.get(key)?.fingerprint.clone()).collect()
        };
        let before = fingerprints(&self.ledger);
        let is_there =
            |dest: &Path| names_in(dest).any(|name| !setup::is_incidental(name.as_bytes()));
        let is_needed = |i: usize| {
            occasion == Occasion::Update || before[i].is_none() || !is_there(&requests[i].dest)
        };
        let needed: Vec<_> = (0..requests.len()).filter(|&i| is_needed(i)).collect();
        // Sources that share a destination are staged together, so that the later still wins.
        let shares_dest = |i: usize| {
            !requests[i].is_checkout()
                && needed.iter().any(|&other| requests[other].dest == requests[i].dest)
        };
        let due: Vec<_> =
            (0..requests.len()).filter(|&i| needed.contains(&i) || shares_dest(i)).collect();
        let finished = self.ledger.data.values().filter(|source| source.fingerprint.is_some());
        let held: Vec<_> = finished.map(|source| source.dest.clone()).collect();

        if !due.is_empty() {
            let mut made = Made::load(self.folder)?;
            for &i in &due {
                let dest = requests[i].dest.clone();
                made.expect_folder(&Path::new(".").join(&dest));
                let is_ours = self.ledger.data.values().any(|source| source.dest == dest);
                if !is_ours && data::is_destination(&dest) {
                    self.ledger.shared.insert(dest.clone());
                }
                // What another source once left there may now be replaced.
                let others = self.ledger.data.iter_mut().filter(|(key, _)| !keys.contains(key));
                others.filter(|(_, s)| s.dest == dest).for_each(|(_, s)| s.fingerprint = None);
                self.ledger.data.insert(keys[i].clone(), Source { dest, fingerprint: None });
            }
            // Before the work, so that `delete` also finds what an interrupted one left.
            made.save(self.folder)?;
            self.ledger.save(self.folder)?;

            let mut facts = Facts::probe();
            facts.env.extend(self.variables()?.into_iter().map(|(k, v)| (k.into(), v.into())));
            // The ledger will vouch for it after a reboot too, and to jobs that start much later.
            let lasting = |request: data::Request| {
                // A host may change its own shard, as when the job gains a host.
                let claims_for_good = !held.contains(&request.dest);
                data::Request { flush: true, claims_for_good, ..request }
            };
            let batch: Vec<_> = due.iter().map(|&i| lasting(requests[i].clone())).collect();
            for (&i, Staged { fingerprint }) in due.iter().zip(data::stage(&batch, &facts).await?) {
                if before[i].as_ref() != Some(&fingerprint) {
                    let verb = if before[i].is_some() { "updated" } else { "fetched" };
                    self.changes.push(format!("{verb} {}", requests[i].dest.display()));
                } else if occasion != Occasion::Update && needed.contains(&i) {
                    // What the steps had built there went with it.
                    setup::forget(Path::new("."), &self.scope());
                    self.changes.push(format!("restored {}", requests[i].dest.display()));
                }
                let source =
                    Source { dest: requests[i].dest.clone(), fingerprint: Some(fingerprint) };
                self.ledger.data.insert(keys[i].clone(), source);
            }
            self.ledger.save(self.folder)?;
        }
        let fingerprints = fingerprints(&self.ledger).into_iter().flatten();
        Ok(fingerprints.map(|fingerprint| Staged { fingerprint }).collect())
    }

    fn deliver(&mut self, position: usize, product: &Product) -> Result<(), Failure> {
        let Product { name, dest, install, uninstall, .. } = product;
        let digest =
            Some(Digest::of([&product.digest, &format!("{dest:?} {install:?} {uninstall:?}")]));
        let entry = self.ledger.products.entry(name.clone()).or_default();
        if entry.digest == digest && entry.files.iter().all(|file| file.exists()) {
            return Ok(());
        }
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
            let moved =
                moves.try_for_each(|(name, to)| place(&arrivals.path().join(name), to, &mut made));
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

    fn variables(&self) -> Result<Env> {
        self.folder.variables(self.env.clone())
    }

    /// Records what the step creates. In a home folder much else goes on, so there only the
    /// step's own subfolder is watched.
    fn run_watched(&self, step: Step) -> Result<(), Failure> {
        if let Some(job) = RunDir::running(self.folder) {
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

    fn delete(mut self) -> Result<Vec<String>, Failure> {
        // A command that can never succeed must not make the rest impossible to delete.
        let mut outcome = Ok(());
        for (name, product) in &self.ledger.products {
            if let Some(uninstall) = &product.uninstall {
                let ran =
                    self.run(shell_step(format!("the removal of {name}"), uninstall, Vec::new()));
                self.changes.extend(ran.is_ok().then(|| format!("uninstalled {name}")));
                outcome = outcome.and(ran);
            }
        }
        if self.session.hangup.is_cancelled() {
            return Err(gone().into());
        }
        setup::forget(Path::new("."), &self.scope());
        // Should the rest be cut short, `init` must not take these for present.
        self.ledger.data.values_mut().for_each(|source| source.fingerprint = None);
        self.ledger.products.clear();
        // On a full disk this fails, and deleting is the cure.
        let _ = self.ledger.save(self.folder);

        let mut made = Made::load(self.folder)?;
        made.spare_repositories_in_use();
        self.note(made.remove_files()?, |files| format!("removed {}", count(files, "built file")));
        // Builds make folders inside the data, and the data's folders were made for it.
        made.remove_empty_folders();
        let dests: BTreeSet<_> = self.ledger.data.values().map(|source| &source.dest).collect();
        for dest in dests.into_iter().rev() {
            if self.ledger.shared.contains(dest) {
                self.changes.push(format!("left {}, where others stage data too", dest.display()));
                continue;
            }
            self.changes.push(match data::remove(dest)? {
                data::Removal::Done => format!("removed {}", dest.display()),
                data::Removal::Kept { reason } => format!("left {}: {reason}", dest.display()),
            });
        }
        made.remove_empty_folders();
        exports::write_file(&self.folder.dir, &Exports::default())
            .or_infrastructure(format_args!("cannot remove {}", exports::FILE))?;
        for run in RunDir::all(self.folder) {
            self.changes.extend(run.rescue()?);
        }
        let dir = self.folder.dir.display();
        self.changes.push(match self.folder.remove_state()? {
            true => format!("removed {dir}"),
            false => format!("left {dir} and whatever else it holds"),
        });
        outcome.map(|()| self.changes)
    }
}

fn names_in(dir: &Path) -> impl Iterator<Item = OsString> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.file_name())
}

fn key_of(request: &data::Request) -> String {
    let data::Request { source, dest, unpack, sha256, shard, .. } = request;
    let options = format!("{unpack:?} {sha256:?} {shard:?}");
    Digest::of([source.as_bytes(), dest.as_os_str().as_bytes(), options.as_bytes()])
}

/// The script sees `files` as `"$@"`.
fn shell_step(name: String, script: &str, files: Vec<PathBuf>) -> Step {
    let mut argv: Vec<OsString> = vec!["/bin/sh".into(), "-c".into(), script.into(), "sh".into()];
    argv.extend(files.into_iter().map(Into::into));
    Step { name, argv, env: Vec::new(), dir: None }
}

fn place(from: &Path, to: &Path, made: &mut Made) -> Result<()> {
    let folder = to.parent().unwrap_or(Path::new("."));
    made.expect_folder(folder);
    fs::create_dir_all(folder)
        // The destination may be on another file system.
        .and_then(|()| fs::rename(from, to).or_else(|_| fs::copy(from, to).map(drop)))
        .or_infrastructure(format_args!("cannot write {}", to.display()))?;
    made.add(to);
    Ok(())
}
