//! Which of the sources that a destination holds may go, and which forbid a request.

use std::collections::HashSet;
use std::path::PathBuf;

use tracing::warn;

use super::asked::{Asked, FETCH};
use super::destination::Dest;
use super::record::StagedSource;
use super::state::holds_data;
use super::usage::in_use;
use crate::base::error::Error;
use crate::base::secret::redact_url;
use crate::data::fault::Fallible;
use crate::data::id::Id;
use crate::data::location::Location;
use crate::data::request::Stager;

const OTHER_SHARD_HINT: &str = "nodes with different shards cannot share a destination: \
                                give each its own, or empty it if nothing needs that shard";

/// Whether staging failed because another node claims the destination for another shard.
pub fn is_other_shard(error: &Error) -> bool {
    error.hint.as_deref() == Some(OTHER_SHARD_HINT)
}

/// Refuses to take away a shard that another node needs. A job needs its shard only until it ends,
/// so the next job may be sharded differently; `fetch` cannot know who reads after it.
pub fn refuse_other_shards(dest: &Dest, asked: &Asked) -> Fallible<()> {
    for part in &asked.parts {
        let (ours, folder) = (part.shard(), dest.path.join(&part.under));
        let conflicts = |&(id, staged): &(Id, &StagedSource)| {
            let both = ours.is_some() && staged.shard.is_some();
            let is_replaced = id == part.id || (both && !asked.names(id));
            (is_replaced && staged.under == part.under && staged.shard != ours)
                && (dest.is_in_use(id) || (both && part.request.claims_for_good))
        };
        if let Some((_, theirs)) =
            dest.record.sources().find(conflicts).filter(|_| holds_data(&folder))
        {
            let share = |shard: &Option<String>| {
                shard.as_ref().map_or("every shard".into(), |shard| format!("shard {shard}"))
            };
            let (folder, theirs) = (part.request.dest.display(), share(&theirs.shard));
            let message = format!("{folder} holds {theirs}, and this node needs {}", share(&ours));
            return Err(Error::settings(message).hint(OTHER_SHARD_HINT).into());
        }
    }
    Ok(())
}

/// A folder holds one checkout, and the one that `fetch` made must stay.
pub fn refuse_to_replace_fetched_checkout(dest: &Dest, asked: &Asked) -> Fallible<()> {
    let repository = |source: &str| match Location::parse(source) {
        Ok(Location::Git { url, .. }) => Some(url),
        _ => None,
    };
    for part in asked.parts.iter().filter(|_| *asked.stager != Stager::Fetch) {
        let ours = redact_url(part.request.source.trim());
        if let Some(staged) = dest.record.source(part.id)
            && staged.kept_by.contains(FETCH)
            && repository(&staged.name) != repository(&ours)
            && dest.has_checkout(&part.under)
        {
            let (folder, theirs) = (part.request.dest.display(), &staged.name);
            let message = format!("{folder} holds {theirs}, which `trainit fetch` put there");
            let hint = format!("choose another destination for {ours}, or empty this one");
            return Err(Error::settings(message).hint(hint).into());
        }
    }
    Ok(())
}

/// The sources that must go, since the job that is starting does not name them.
pub fn unnamed(dest: &Dest, asked: &Asked) -> Fallible<HashSet<Id>> {
    let (us, mut unnamed) = (asked.kept_by(), HashSet::new());
    for (id, staged) in dest.record.sources() {
        let is_ours =
            asked.names(id) || asked.others.contains(&id) || dest.is_used_by_own_job(id, asked);
        let has_files_in = |at: &[PathBuf]| dest.state.manifest()?.has_files_in(at, Some(id));
        if is_ours || !(asked.is_in_scope(staged) || has_files_in(&asked.places())?) {
            continue;
        }
        let (folder, name) = (dest.path.join(&staged.under), &staged.name);
        let folder = folder.components().as_path().display();
        let is_kept = staged.kept_by.iter().any(|other| Some(other) != us.as_ref());
        if is_kept || *asked.stager == Stager::Fetch || has_files_in(&asked.inputs)? {
            warn!(
                "{folder} also holds files from an earlier source, {name}; they stay. \
                 If they are not wanted, choose a new destination, or empty this one first"
            );
        } else if dest.is_in_use(id) && (staged.is_checkout || has_files_in(&asked.places())?) {
            return Err(in_use(format_args!("the files from {name} in {folder}")));
        } else {
            unnamed.insert(id);
        }
    }
    Ok(unnamed)
}
