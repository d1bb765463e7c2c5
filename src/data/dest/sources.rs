//! Which sources a destination is asked to hold, and which of its others may go.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use tracing::warn;

use super::Dest;
use super::books::holds_data;
use super::checkout;
use super::claims::in_use;
use super::nesting::nested;
use super::record::Origin;
use crate::base::error::Error;
use crate::base::secret::redact_url;
use crate::data::fault::Fallible;
use crate::data::id::Id;
use crate::data::location::Location;
use crate::data::request::{Request, Stager};
use crate::data::source::Item;

const FETCH: &str = "fetch";

/// The requests for one destination.
pub struct Asked<'a> {
    pub stager: &'a Stager,
    pub parts: Vec<Part<'a>>,
    /// The sources that the stager has for other nodes, or for other batches.
    pub others: HashSet<Id>,
    /// The local sources that lie in this destination.
    pub inputs: Vec<PathBuf>,
}

pub struct Part<'a> {
    /// The source's id in the books.
    pub id: Id,
    pub request: &'a Request,
    /// Where its own destination lies in the outermost.
    pub under: PathBuf,
}

impl Part<'_> {
    pub fn id_of(source: &str, under: &Path) -> Fallible<Id> {
        let identity = match Location::parse(source)? {
            // A folder holds one checkout, whichever repository it is of.
            Location::Git { .. } => "checkout".into(),
            location => location.identity(),
        };
        Ok(nested(Id::of([identity]), under))
    }

    fn shard(&self) -> Option<String> {
        self.request.shard.map(|shard| format!("{}/{}", shard.index, shard.count))
    }
}

impl Asked<'_> {
    pub fn names(&self, source: Id) -> bool {
        self.parts.iter().any(|part| part.id == source)
    }

    pub fn part_of(&self, item: &Item) -> &Part<'_> {
        let Request { source, dest, .. } = &item.source.request;
        let is_it = |part: &&Part| part.request.source == *source && part.request.dest == *dest;
        self.parts.iter().find(is_it).unwrap_or(&self.parts[0])
    }

    fn keeper(&self) -> Option<String> {
        match self.stager {
            Stager::Fetch => Some(FETCH.into()),
            Stager::Job { .. } => None,
            Stager::Fleet { name, .. } => Some(format!("fleet {name}")),
        }
    }

    pub(super) fn places(&self) -> Vec<PathBuf> {
        self.parts.iter().map(|part| part.under.clone()).collect()
    }

    pub(super) fn is_in_scope(&self, origin: &Origin) -> bool {
        self.parts.iter().any(|part| origin.under.starts_with(&part.under))
    }

    /// Whoever stages one source at a time gives an overlay's files no reason to go.
    pub(super) fn yields_to(&self, origin: &Origin, request: &Request) -> bool {
        let is_job = matches!(self.stager, Stager::Job { .. });
        origin.overlaid && !origin.keepers.is_empty() && !is_job && !request.overlay
    }
}

impl Dest {
    /// Refuses to take away a shard that another node needs. A job holds its claim until it
    /// ends, so the next job may be sharded differently; `fetch` cannot know who reads after it.
    pub fn refuse_other_shards(&self, asked: &Asked) -> Fallible<()> {
        for part in &asked.parts {
            let (ours, folder) = (part.shard(), self.path.join(&part.under));
            let is_at_odds = |&(id, origin): &(Id, &Origin)| {
                let both = ours.is_some() && origin.shard.is_some();
                let is_rival = id == part.id || (both && !asked.names(id));
                (is_rival && origin.under == part.under && origin.shard != ours)
                    && (self.is_in_use(id) || (both && part.request.claims_for_good))
            };
            let rival = self.record.origins().find(is_at_odds).filter(|_| holds_data(&folder));
            if let Some((_, theirs)) = rival {
                let share = |shard: &Option<String>| {
                    shard.as_ref().map_or("every shard".into(), |shard| format!("shard {shard}"))
                };
                let (folder, theirs) = (part.request.dest.display(), share(&theirs.shard));
                let message =
                    format!("{folder} holds {theirs}, and this node needs {}", share(&ours));
                let hint = "nodes with different shards cannot share a destination: \
                            give each its own, or empty it if nothing needs that shard";
                return Err(Error::settings(message).hint(hint).into());
            }
        }
        Ok(())
    }

    /// A folder holds one checkout, and the one that `fetch` made must stay.
    pub fn refuse_to_replace_fetched_checkout(&self, asked: &Asked) -> Fallible<()> {
        let repository = |source: &str| match Location::parse(source) {
            Ok(Location::Git { url, .. }) => Some(url),
            _ => None,
        };
        for part in asked.parts.iter().filter(|_| *asked.stager != Stager::Fetch) {
            let ours = redact_url(part.request.source.trim());
            if let Some(origin) = self.record.origin(part.id)
                && origin.keepers.contains(FETCH)
                && repository(&origin.name) != repository(&ours)
                && checkout::is_ours(&self.path.join(&part.under))
            {
                let (folder, theirs) = (part.request.dest.display(), &origin.name);
                let message = format!("{folder} holds {theirs}, which `trainit fetch` put there");
                let hint = format!("choose another destination for {ours}, or empty this one");
                return Err(Error::settings(message).hint(hint).into());
            }
        }
        Ok(())
    }

    pub fn copy_of(&self, source: Id) -> Option<&str> {
        self.record.origin(source)?.copy.as_deref()
    }

    /// The sources that must go, since the job that is starting does not name them.
    pub fn unnamed(&self, asked: &Asked) -> Fallible<HashSet<Id>> {
        let (keeper, mut unnamed) = (asked.keeper(), HashSet::new());
        for (id, origin) in self.record.origins() {
            let is_ours =
                asked.names(id) || asked.others.contains(&id) || self.is_used_by_own_job(id, asked);
            let has_files_in = |places: &[PathBuf]| self.books.lists(places, |it| it == id);
            if is_ours || !(asked.is_in_scope(origin) || has_files_in(&asked.places())?) {
                continue;
            }
            let (folder, name) = (self.path.join(&origin.under), &origin.name);
            let folder = folder.components().as_path().display();
            let is_kept = origin.keepers.iter().any(|other| Some(other) != keeper.as_ref());
            if is_kept || *asked.stager == Stager::Fetch || has_files_in(&asked.inputs)? {
                warn!(
                    "{folder} also holds files from an earlier source, {name}; they stay. \
                     If they are not wanted, choose a new destination, or empty this one first"
                );
            } else if self.is_in_use(id) && (origin.is_checkout || has_files_in(&asked.places())?) {
                return Err(in_use(&format_args!("the files from {name} in {folder}")));
            } else {
                unnamed.insert(id);
            }
        }
        Ok(unnamed)
    }

    /// The record's sources, with these parts among them.
    pub(super) fn origins_with<'a>(
        &self,
        asked: &Asked,
        parts: impl Iterator<Item = &'a Part<'a>>,
    ) -> BTreeMap<String, Origin> {
        let mut origins = self.record.origins.clone();
        for part in parts {
            let is_checkout = part.request.is_checkout();
            let origin = origins.entry(part.id.to_string()).or_insert_with(|| {
                match is_checkout && checkout::is_ours(&self.path.join(&part.under)) {
                    true => Origin::of_unknown_keeper(""),
                    false => Origin::default(),
                }
            });
            origin.name = redact_url(part.request.source.trim());
            (origin.under, origin.shard) = (part.under.clone(), part.shard());
            origin.is_checkout = is_checkout;
            origin.overlaid &= part.request.overlay;
            origin.keepers.extend(asked.keeper());
        }
        origins
    }

    /// Notes who has staged these parts.
    pub fn enter<'a>(
        &mut self,
        asked: &Asked,
        parts: impl Iterator<Item = &'a Part<'a>>,
    ) -> Fallible<()> {
        let origins = self.origins_with(asked, parts);
        if origins == self.record.origins || !self.books.is_writable() {
            return Ok(());
        }
        self.record.origins = origins;
        self.save_record(self.record.complete)
    }
}
