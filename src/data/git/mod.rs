//! `git+URL@ref`: a real checkout, made and refreshed by the system's git, so that the user's
//! configuration, credential helpers and ssh agent apply.

mod command;
mod own_work;
mod record;
mod update;

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use tracing::info;

use self::command::Git;
pub use self::command::probe;
pub use self::own_work::reason_to_keep;
use self::record::CheckoutRecord;
use super::dest::{Asked, Dest, Part, checkout};
use super::fault::{Fallible, Fault, OnDisk};
use super::location::Location;
use super::request::Staged;
use super::transfer::session::Session;
use crate::base::error::Error;
use crate::base::secret::redact_url;

pub fn refuse_several(checkouts: &[Part]) -> Fallible<()> {
    let mut folders = HashSet::new();
    let second = checkouts.iter().find(|part| !folders.insert(&part.under));
    let Some(second) = second else { return Ok(()) };
    let dest = second.request.dest.display();
    let message = format!("several git repositories are to be checked out in {dest}");
    Err(Error::settings(message).hint("give each a destination of its own").into())
}

/// Brings back the tracked files that were removed with a source that had them too.
pub fn restore_missing(session: &Session, dest: &Dest, part: &Part) -> Fallible<()> {
    update::restore_missing(&Git::new(session, &dest.path.join(&part.under), "")?).map(drop)
}

pub fn stage(session: &Session, dest: &Dest, asked: &Asked, part: &Part) -> Fallible<Staged> {
    let request = part.request;
    let Location::Git { url, reference } = Location::parse(&request.source)? else {
        return Err(Error::settings("it is no git URL").into());
    };
    if request.sha256.is_some() || request.shard.is_some() {
        let error = Error::settings("`sha256` and `shard` do not apply to a git repository");
        return Err(error.hint("to pin its content, give a commit as the ref").into());
    }
    let url = fs::canonicalize(&url).map_or(url, |path| path.to_string_lossy().into_owned());
    // Nothing is created where there is no git.
    command::find(&session.facts)?;
    let folder = dest.path.join(&part.under);
    create_repository(&folder, &request.dest)?;
    let git = Git::new(session, &folder, &url)?;

    let mut record = CheckoutRecord::read(&git.folder)?;
    if let Some(commit) = record.commit.as_ref().filter(|_| dest.is_used_by_own_job(part.id, asked))
    {
        // All nodes of a job run one commit, though the branch may have moved meanwhile.
        return Ok(Staged::new(commit, record.copy.as_deref()));
    }
    let was_interrupted = std::mem::replace(&mut record.busy, true);
    record.save(&git.folder, dest.flush)?;
    if was_interrupted {
        git.remove_locks();
    }
    let result = update::run(&git, dest, part, reference.as_deref(), &mut record);
    if !matches!(result, Err(Fault::Cancelled)) {
        record.busy = false;
        record.save(&git.folder, dest.flush)?;
    }
    let commit = result?;
    info!("checked out {} at {commit:.12}", redact_url(&request.source));
    Ok(Staged::new(commit, record.copy.as_deref()))
}

/// Makes a `.git` that is marked as trainit's, unless there is one. `shown` names the folder.
fn create_repository(folder: &Path, shown: &Path) -> Fallible<()> {
    fs::create_dir_all(folder).writing(folder)?;
    let repository = folder.join(".git");
    // An empty one was left by a run that was killed in this function.
    let _ = fs::remove_dir(&repository);
    if checkout::is_ours(folder) {
        return Ok(());
    }
    if repository.symlink_metadata().is_ok() {
        let message = format!("{} is a repository that trainit did not make", shown.display());
        return Err(Error::settings(message).hint("choose another destination").into());
    }
    fs::create_dir(&repository).writing(&repository)?;
    fs::write(checkout::state(folder)?.path(checkout::RECORD), "").writing(&repository)
}
