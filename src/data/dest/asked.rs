//! What one destination is asked to hold.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use indexmap::IndexMap;

use super::nesting::nested;
use super::record::StagedSource;
use crate::data::fault::Fallible;
use crate::data::id::Id;
use crate::data::location::Location;
use crate::data::request::{Request, Stager};
use crate::data::source::Item;

/// How the record names `trainit fetch` among those who keep a source.
pub const FETCH: &str = "fetch";

/// The objects that a destination should hold, in order: an overlay replaces what comes before it.
pub type Wanted = IndexMap<Id, Item>;

pub struct Asked<'a> {
    /// The outermost destination, as the user spelt it.
    pub path: PathBuf,
    pub stager: &'a Stager,
    pub parts: Vec<Part<'a>>,
    /// The sources that the stager has for other nodes, or for other batches.
    pub others: HashSet<Id>,
    /// The local sources that lie in this destination.
    pub inputs: Vec<PathBuf>,
}

#[derive(Clone)]
pub struct Part<'a> {
    /// The source's id in the record and the manifest.
    pub id: Id,
    pub request: &'a Request,
    /// The request's place among all that are staged together.
    pub index: usize,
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

    pub(super) fn shard(&self) -> Option<String> {
        self.request.shard.map(|shard| format!("{}/{}", shard.index, shard.count))
    }
}

impl Asked<'_> {
    pub(super) fn names(&self, source: Id) -> bool {
        self.parts.iter().any(|part| part.id == source)
    }

    pub fn part_of(&self, item: &Item) -> &Part<'_> {
        let Request { source, dest, .. } = &item.source.request;
        let is_it = |part: &&Part| part.request.source == *source && part.request.dest == *dest;
        self.parts.iter().find(is_it).unwrap_or(&self.parts[0])
    }

    /// The stager's name in `StagedSource::kept_by`.
    pub(super) fn kept_by(&self) -> Option<String> {
        match self.stager {
            Stager::Fetch => Some(FETCH.into()),
            Stager::Job { .. } => None,
            Stager::Fleet { name, .. } => Some(format!("fleet {name}")),
        }
    }

    /// An id for the source that all nodes of this job share, and no other job does.
    pub(super) fn id_in_job(&self, source: Id) -> Option<Id> {
        let Stager::Job { key: Some(key), .. } = self.stager else { return None };
        Some(Id::of([&source.0.to_le_bytes(), key.as_bytes()]))
    }

    pub(super) fn places(&self) -> Vec<PathBuf> {
        self.parts.iter().map(|part| part.under.clone()).collect()
    }

    pub(super) fn is_in_scope(&self, staged: &StagedSource) -> bool {
        self.parts.iter().any(|part| staged.under.starts_with(&part.under))
    }

    /// Whether an earlier overlay stays on top of the request. `fetch` and a fleet stage one
    /// source at a time, so their not naming the overlay does not mean that it should go.
    pub(super) fn yields_to(&self, staged: &StagedSource, request: &Request) -> bool {
        let is_job = matches!(self.stager, Stager::Job { .. });
        staged.overlaid && !staged.kept_by.is_empty() && !is_job && !request.overlay
    }
}
