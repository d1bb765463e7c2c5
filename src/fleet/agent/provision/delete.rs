//! `delete`: takes back what `init` did for one project, and on request the files of a job's runs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use tracing::info;

use super::sources::place;
use super::{Work, shell_step};
use crate::base::error::{Context, Error, Result};
use crate::base::outcome::{Failure, Outcome};
use crate::data;
use crate::fleet::agent::ledger::{Ledger, Made};
use crate::fleet::agent::owners::{Owner, Owners};
use crate::fleet::agent::runs::{RunDir, remove_tree};
use crate::fleet::agent::session::{Session, gone};
use crate::fleet::agent::{Folder, exports};
use crate::fleet::count;
use crate::fleet::identity::Identity;
use crate::fleet::protocol::{Deletion, Env, Exports};
use crate::node::steps::setup;

pub(in crate::fleet::agent) fn delete(
    folder: &Folder,
    wanted: &Deletion,
    session: &Session,
) -> Result<Vec<String>, Failure> {
    let job = &wanted.job;
    if let Some(run) = RunDir::running(folder).next().filter(|_| wanted.setup) {
        let message = format!("the job `{}` is running in this folder", run.job());
        let hint = match run.job() {
            key if key == job.key => "end it with `trainit fleet stop` first".into(),
            key => format!("wait for it, or end it with `trainit fleet stop --name {key}`"),
        };
        return Err(Error::settings(message).hint(hint).into());
    }
    let (ledger, env) = (Ledger::load(folder)?, &Env::new());
    let mut work = Work { folder, session, job, ledger, env, changes: Vec::new() };
    let mut owners = Owners::load(folder)?;
    for key in &wanted.siblings {
        let sibling = Identity { key: key.clone(), name: key.clone(), ..job.clone() };
        owners.enter(folder, &sibling).uses.get_or_insert_default();
    }
    // By `--name`, the job may be another project's than the operator's.
    let Owner { name, project, .. } = owners.enter(folder, job).clone();
    let is_of_project = |owner: &Owner| owner.project.is(&project);
    let is_of_job = |owner: &Owner| is_of_project(owner) && owner.name == name;

    // First, because they may be what fills the disk.
    if wanted.runs {
        work.remove_runs(&owners, is_of_job)?;
    }
    let undone = match wanted.setup {
        true => work.leave(&mut owners, is_of_project)?,
        false => Ok(()),
    };
    work.wind_up(owners, is_of_project)?;
    undone.map(|()| work.changes)
}

impl Work<'_> {
    fn remove_runs(&mut self, owners: &Owners, is_chosen: impl Fn(&Owner) -> bool) -> Result<()> {
        let mut removed = 0;
        for (key, owner) in owners.jobs.iter().filter(|(_, owner)| is_chosen(owner)) {
            let run = RunDir::of(self.folder, key);
            // A run that is not collected yet stays whole, since its record is still wanted.
            if run.status()?.is_some_and(|status| !status.collected) {
                self.changes.push("left the latest run, which is not collected yet".into());
            }
            for path in self.kept_folders(owner) {
                remove_tree(&path)
                    .or_infrastructure(format_args!("cannot remove {}", path.display()))?;
                removed += 1;
            }
        }
        self.note(removed, |runs| format!("removed the files of {}", count(runs, "run")));
        Ok(())
    }

    fn kept_folders(&self, owner: &Owner) -> Vec<PathBuf> {
        let paths = owner.kept.iter().map(|name| self.folder.dir.join(name));
        paths.filter(|path| path.exists()).collect()
    }

    /// The last project to leave the folder removes all that `init` recorded; an earlier one only
    /// the data that is its alone. The inner result is that of the `uninstall` commands.
    fn leave(
        &mut self,
        owners: &mut Owners,
        is_leaving: impl Fn(&Owner) -> bool,
    ) -> Result<Outcome> {
        let (mut own_dests, mut other_dests) = (BTreeSet::new(), BTreeSet::new());
        let unowned = RunDir::all(self.folder).map(|run| run.job());
        let mut staying: Vec<_> = unowned.filter(|key| !owners.jobs.contains_key(key)).collect();
        let is_all_known = staying.is_empty();
        for (key, owner) in &mut owners.jobs {
            if is_leaving(owner) {
                own_dests.extend(owner.uses.take().into_iter().flat_map(|uses| uses.dests));
                RunDir::of(self.folder, key).remove()?;
            } else if let Some(uses) = &owner.uses {
                other_dests.extend(uses.dests.iter().map(|dest| place(dest)));
                staying.push(key.clone());
            }
        }
        let Some(other) = staying.first() else { return self.undo_init() };
        own_dests.retain(|dest| is_all_known && !other_dests.contains(&place(dest)));
        self.remove_data(&own_dests)?;
        self.changes.push(format!("left what is shared with `{}`", staying.join("`, `")));
        info!("the rest goes with the last project's `delete`, or with `delete --name {other}`");
        Ok(Ok(()))
    }

    fn undo_init(&mut self) -> Result<Outcome> {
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
            return Err(gone());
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
        self.remove_data(&self.ledger.data.values().map(|source| source.dest.clone()).collect())?;
        made.remove_empty_folders();
        exports::write_file(&self.folder.dir, &Exports::default())
            .or_infrastructure(format_args!("cannot remove {}", exports::FILE))?;
        Ledger::remove(self.folder)?;
        Ok(outcome)
    }

    fn remove_data(&mut self, dests: &BTreeSet<PathBuf>) -> Result<()> {
        for dest in dests.iter().rev() {
            if self.ledger.shared.contains(dest) {
                self.changes.push(format!("left {}, where others stage data too", dest.display()));
                continue;
            }
            let at = place(dest);
            let sources = self.ledger.data.values_mut().filter(|source| place(&source.dest) == at);
            sources.for_each(|source| source.fingerprint = None);
            // As above.
            let _ = self.ledger.save(self.folder);
            self.changes.push(match data::remove(dest)? {
                data::Removal::Done => format!("removed {}", dest.display()),
                data::Removal::Kept { reason } => format!("left {}: {reason}", dest.display()),
            });
        }
        Ok(())
    }

    /// Says where the project's runs have files left, and removes the state that nobody needs.
    fn wind_up(&mut self, mut owners: Owners, is_ours: impl Fn(&Owner) -> bool) -> Result<()> {
        let ours = owners.jobs.values().filter(|owner| is_ours(owner));
        let kept: Vec<_> = ours.flat_map(|owner| self.kept_folders(owner)).collect();
        self.changes.extend(kept.iter().map(|path| format!("kept {}", path.display())));

        let with_runs: Vec<_> = RunDir::all(self.folder).map(|run| run.job()).collect();
        owners.jobs.retain(|key, owner| {
            owner.uses.is_some() || with_runs.contains(key) || !self.kept_folders(owner).is_empty()
        });
        let is_in_use = Ledger::exists(self.folder)
            || !with_runs.is_empty()
            || owners.jobs.values().any(|owner| owner.uses.is_some());
        if is_in_use {
            return owners.save(self.folder);
        }
        self.folder.remove_binaries_and_scraps();
        let dir = self.folder.dir.display();
        let is_gone = match owners.jobs.is_empty() {
            true => self.folder.remove_state(),
            false => owners.save(self.folder).map(|()| false)?,
        };
        self.changes.push(match is_gone {
            true => format!("removed {dir}"),
            false => format!("left {dir} and whatever else it holds"),
        });
        Ok(())
    }
}
