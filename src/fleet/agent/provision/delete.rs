//! `delete`: takes back what `init` did for one project, and on request the files of a job's runs.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use tracing::info;

use super::sources::place;
use super::work::{Work, shell_step};
use crate::base::error::{Context, Error, Result};
use crate::base::outcome::{Failure, Outcome};
use crate::data;
use crate::fleet::agent::cleanup::{self, remove_tree};
use crate::fleet::agent::created::Created;
use crate::fleet::agent::exports;
use crate::fleet::agent::folder::{Folder, LOCK, RUNS_LOCK, STATE_ROOT, StateFile};
use crate::fleet::agent::inventory::Inventory;
use crate::fleet::agent::owners::{Owner, Owners};
use crate::fleet::agent::run_dir::{JOBS_DIR, RunDir};
use crate::fleet::agent::session::{Session, hung_up};
use crate::fleet::protocol::{Deletion, Env, Exports, Identity};
use crate::node::steps::setup;

pub fn delete(
    folder: &Folder,
    wanted: &Deletion,
    session: &Session,
) -> Result<Vec<String>, Failure> {
    let job = &wanted.job;
    if let Some(run) = RunDir::running(folder).next().filter(|_| wanted.setup) {
        let message = format!("the job `{}` is running in this folder", run.key());
        let hint = match run.key() {
            key if key == job.key => "end it with `trainit fleet stop` first".into(),
            key => format!("wait for it, or end it with `trainit fleet stop --name {key}`"),
        };
        return Err(Error::settings(message).hint(hint).into());
    }
    let (inventory, env) = (Inventory::load(folder)?, &Env::new());
    let mut work = Work { folder, session, job, inventory, env, changes: Vec::new() };
    let mut owners = Owners::load(folder)?;
    for key in &wanted.siblings {
        let sibling = Identity { key: key.clone(), name: key.clone(), ..job.clone() };
        owners.enter(folder, &sibling).uses.get_or_insert_default();
    }
    // By `--name`, the job may be another project's than the operator's.
    let Owner { name, project, .. } = owners.enter(folder, job).clone();
    let is_of_project = |owner: &Owner| owner.project.is(&project);
    let is_of_job = |owner: &Owner| is_of_project(owner) && owner.name == name;

    // The runs go first, because they may be what fills the disk.
    if wanted.runs {
        remove_runs(&mut work, &owners, is_of_job)?;
    }
    let undone = match wanted.setup {
        true => leave(&mut work, &mut owners, is_of_project)?,
        false => Ok(()),
    };
    finish(&mut work, owners, is_of_project)?;
    undone.map(|()| work.changes)
}

fn remove_runs(work: &mut Work, owners: &Owners, is_chosen: impl Fn(&Owner) -> bool) -> Result<()> {
    let mut removed = 0;
    for (key, owner) in owners.jobs.iter().filter(|(_, owner)| is_chosen(owner)) {
        let run = RunDir::of(work.folder, key);
        // A run that is not collected yet stays whole, since its record is still wanted.
        if run.status()?.is_some_and(|status| !status.collected) {
            work.changes.push("left the latest run, which is not collected yet".into());
        }
        for path in kept_folders(work, owner) {
            remove_tree(&path)?;
            removed += 1;
        }
    }
    work.note("removed the files of", removed, "run");
    Ok(())
}

fn kept_folders(work: &Work, owner: &Owner) -> Vec<PathBuf> {
    let paths = owner.kept.iter().map(|name| work.folder.dir.join(name));
    paths.filter(|path| path.exists()).collect()
}

/// The last project to leave the folder removes all that `init` recorded; an earlier one only
/// the data that is its alone. The inner result is that of the `uninstall` commands.
fn leave(
    work: &mut Work,
    owners: &mut Owners,
    is_leaving: impl Fn(&Owner) -> bool,
) -> Result<Outcome> {
    let (mut own_dests, mut other_dests) = (BTreeSet::new(), BTreeSet::new());
    let unowned = RunDir::all(work.folder).map(|run| run.key());
    let mut staying: Vec<_> = unowned.filter(|key| !owners.jobs.contains_key(key)).collect();
    let is_all_known = staying.is_empty();
    for (key, owner) in &mut owners.jobs {
        if is_leaving(owner) {
            own_dests.extend(owner.uses.take().into_iter().flat_map(|uses| uses.dests));
            cleanup::remove(&RunDir::of(work.folder, key))?;
        } else if let Some(uses) = &owner.uses {
            other_dests.extend(uses.dests.iter().map(|dest| place(dest)));
            staying.push(key.clone());
        }
    }
    let Some(other) = staying.first() else { return undo_init(work) };
    own_dests.retain(|dest| is_all_known && !other_dests.contains(&place(dest)));
    remove_data(work, &own_dests)?;
    work.changes.push(format!("left what is shared with `{}`", staying.join("`, `")));
    info!("the rest goes with the last project's `delete`, or with `delete --name {other}`");
    Ok(Ok(()))
}

fn undo_init(work: &mut Work) -> Result<Outcome> {
    // A command that can never succeed must not make the rest impossible to delete.
    let mut outcome = Ok(());
    for (name, product) in &work.inventory.products {
        if let Some(uninstall) = &product.uninstall {
            let ran = work.run(shell_step(format!("the removal of {name}"), uninstall, Vec::new()));
            work.changes.extend(ran.is_ok().then(|| format!("uninstalled {name}")));
            outcome = outcome.and(ran);
        }
    }
    if work.session.hangup.is_cancelled() {
        return Err(hung_up());
    }
    setup::forget(Path::new("."), &work.scope());
    // If the rest is cut short, `init` must not take these for present.
    work.inventory.data.values_mut().for_each(|source| source.fingerprint = None);
    work.inventory.products.clear();
    // This fails on a full disk, which is when the deletion is needed most.
    let _ = work.inventory.save(work.folder);

    let mut created = Created::load(work.folder)?;
    created.spare_repositories_in_use();
    work.note("removed", created.remove_files()?, "built file");
    // Twice: builds make folders inside the data, and `init` makes folders around it.
    created.remove_empty_folders();
    remove_data(work, &work.inventory.data.values().map(|source| source.dest.clone()).collect())?;
    created.remove_empty_folders();
    exports::write_file(&work.folder.dir, &Exports::default())
        .or_infrastructure(format_args!("cannot remove {}", exports::FILE))?;
    for path in init_records(work.folder) {
        fs::remove_file(&path)
            .or_infrastructure(format_args!("cannot remove {}", path.display()))?;
    }
    Ok(outcome)
}

fn remove_data(work: &mut Work, dests: &BTreeSet<PathBuf>) -> Result<()> {
    for dest in dests.iter().rev() {
        if work.inventory.shared.contains(dest) {
            work.changes.push(format!("left {}, where others stage data too", dest.display()));
            continue;
        }
        let at = place(dest);
        let sources = work.inventory.data.values_mut().filter(|source| place(&source.dest) == at);
        sources.for_each(|source| source.fingerprint = None);
        // The deletion goes on even if the disk is too full for this.
        let _ = work.inventory.save(work.folder);
        work.changes.push(match data::remove(dest)? {
            data::Removal::Done => format!("removed {}", dest.display()),
            data::Removal::Kept { reason } => format!("left {}: {reason}", dest.display()),
        });
    }
    Ok(())
}

/// Says where the project's runs have files left, and removes the state that nobody needs.
fn finish(work: &mut Work, mut owners: Owners, is_ours: impl Fn(&Owner) -> bool) -> Result<()> {
    let ours = owners.jobs.values().filter(|owner| is_ours(owner));
    let kept: Vec<_> = ours.flat_map(|owner| kept_folders(work, owner)).collect();
    work.changes.extend(kept.iter().map(|path| format!("kept {}", path.display())));

    let with_runs: Vec<_> = RunDir::all(work.folder).map(|run| run.key()).collect();
    owners.jobs.retain(|key, owner| {
        owner.uses.is_some() || with_runs.contains(key) || !kept_folders(work, owner).is_empty()
    });
    let is_in_use = init_records(work.folder).next().is_some()
        || !with_runs.is_empty()
        || owners.jobs.values().any(|owner| owner.uses.is_some());
    if is_in_use {
        return owners.save(work.folder);
    }
    remove_binaries_and_temporaries(work.folder);
    let dir = work.folder.dir.display();
    let is_gone = match owners.jobs.is_empty() {
        true => remove_state(work.folder),
        false => owners.save(work.folder).map(|()| false)?,
    };
    work.changes.push(match is_gone {
        true => format!("removed {dir}"),
        false => format!("left {dir} and whatever else it holds"),
    });
    Ok(())
}

/// The files that record what `init` did, of those that exist.
fn init_records(folder: &Folder) -> impl Iterator<Item = PathBuf> {
    let paths = [Created::NAME, Inventory::NAME].map(|name| folder.state.join(name));
    paths.into_iter().filter(|path| path.exists())
}

/// Only trainit's own names go, because a job that writes to `../../..` has files here too.
fn remove_binaries_and_temporaries(folder: &Folder) {
    let is_ours = |name: &String| {
        ["trainit-", "products-", ".trainit"].iter().any(|start| name.starts_with(start))
    };
    for path in folder.state_names().filter(is_ours).map(|name| folder.state.join(name)) {
        // One that stays only takes up space.
        let _ = fs::remove_file(&path).or_else(|_| remove_tree(&path));
    }
}

/// Removes the fleet's last files, and then the folders that `bootstrap.sh` counted as it created
/// them. A folder stays if anything else is in it, which over NFS includes this running program.
/// Returns whether the host's folder is gone.
fn remove_state(folder: &Folder) -> bool {
    let depth = folder.state_names().find_map(|name| name.strip_prefix("made-")?.parse().ok());
    let names = [LOCK, RUNS_LOCK, Owners::NAME].map(String::from);
    for name in names.into_iter().chain(depth.map(|depth| format!("made-{depth}"))) {
        let _ = fs::remove_file(folder.state.join(name));
    }
    let _ = fs::remove_dir(folder.state.join(JOBS_DIR));
    let _ = fs::remove_dir(&folder.state);
    if fs::remove_dir(folder.dir.join(STATE_ROOT)).is_ok() {
        // No other host shares the folder, so only its locks can be left.
        let _ = fs::remove_dir_all(folder.dir.join(setup::STATE_DIR));
    }
    let created = folder.dir.ancestors().take(depth.unwrap_or(0));
    created.take_while(|dir| fs::remove_dir(dir).is_ok()).count() > 0
}
