//! A destination and its state, which lies beside it where that can be done.
//!
//! - The `manifest` lists every path that trainit may have put there, and from which object.
//! - The `record` names the sources and who keeps them, and says whether the manifest is true.
//! - The `work` folder holds what is being downloaded.
//!
//! Staging calls `open`, `survey`, `Work::open` and `publish` in turn. Destinations that one job
//! nests in each other are staged as one, so that clashes between them are found.

mod asked;
pub mod checkout;
mod clashes;
mod destination;
mod early_flush;
mod lock;
pub mod manifest;
mod nesting;
mod open;
mod overlaps;
mod plan;
mod publish;
mod range_lock;
mod record;
mod removal;
mod set_aside;
mod sources;
mod state;
mod survey;
mod usage;
mod volume;
mod work;

use std::path::{Path, PathBuf};
use std::time::Duration;

pub use self::asked::{Asked, Part, Wanted};
pub use self::destination::Dest;
pub use self::early_flush::EarlyFlush;
use self::manifest::Entry;
pub use self::nesting::{nested, root_of};
pub use self::open::{merge_inner, open};
pub use self::publish::{keep, publish};
pub use self::removal::{remove, remove_from_outer, remove_tracked, remove_unnamed};
pub use self::set_aside::SetAside;
pub use self::sources::{
    is_other_shard, refuse_other_shards, refuse_to_replace_fetched_checkout, unnamed,
};
pub use self::state::same_volume;
use self::state::{LOCK, MANIFEST, SETUP, StateFiles};
pub use self::survey::survey;
pub use self::usage::{in_use, release};
pub use self::volume::Volume;
pub use self::work::{Purpose, Work, discard_unfinished};
use super::fault::{Fallible, OnDisk};
use super::folders::{self, Folders};
use super::id::Id;

/// By then the kernel has written the data of its own accord, so the flush costs little.
const FLUSH_DELAY: Duration = Duration::from_secs(120);

/// Whether anybody has begun to stage data there.
pub fn is_destination(path: &Path) -> bool {
    state_of(path).is_some_and(|(state, _)| state.has(LOCK) || state.has(MANIFEST))
}

/// Whether a staged file in `path` is gone, or is not as it was staged. No source is asked.
pub fn has_changed(path: &Path) -> bool {
    let look = || -> Option<bool> {
        let (root, under) = root_of(&path.canonicalize().ok()?, &[]);
        let mut all = [StateFiles::of(&root), StateFiles::inside(&root)].into_iter().flatten();
        let mut manifest = all.find(|state| state.has(MANIFEST))?.manifest().ok()?;
        let dir = folders::open(&root).ok()?;
        let mut folders = Folders::new(&dir);
        while let Some((_, entry, path)) = manifest.next_entry().ok()? {
            if entry.is_leaf()
                && path.starts_with(&under)
                && !Entry::at(&mut folders, &path).ok()?.is_some_and(|it| entry.describes(it))
            {
                return Some(true);
            }
        }
        None
    };
    look().unwrap_or(false)
}

/// A folder outside the destination `path` for the records of the setup steps that run in it.
/// They go when the destination does.
pub fn setup_notes(path: &Path) -> Option<PathBuf> {
    let (state, under) = state_of(path).filter(|(state, _)| state.is_beside && state.has(LOCK))?;
    Some(state.path(SETUP).join(nested(Id::default(), &under).to_string()))
}

/// The state that covers this folder, and where the folder lies in the outermost destination.
fn state_of(path: &Path) -> Option<(StateFiles, PathBuf)> {
    let (root, under) = root_of(&path.canonicalize().ok()?, &[]);
    let state = StateFiles::of(&root).ok()?;
    let is_stale = state.record().is_ok_and(|record| state.is_stale(&record, &root));
    (!is_stale).then_some((state, under))
}

/// A job does not wait for the disk. If it lasts, its data is flushed, and so survives a reboot.
pub fn flush_later(dests: Vec<PathBuf>) {
    let flush = |path: &PathBuf| -> Fallible<()> {
        let (root, _) = root_of(&path.canonicalize().reading(path)?, &[]);
        open(&root, true, Duration::ZERO, || Ok(()))?.flush_if_owed()
    };
    tokio::spawn(async move {
        tokio::time::sleep(FLUSH_DELAY).await;
        // At worst the data is fetched again after a reboot.
        let _ = std::thread::Builder::new().spawn(move || {
            dests.iter().filter(|path| is_destination(path)).for_each(|path| drop(flush(path)));
        });
    });
}
