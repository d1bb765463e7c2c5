//! The record of a destination's sources, and of whether its manifest can be trusted.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::manifest::parse_id;
use crate::data::id::Id;
use crate::os::host::boot_id;

pub const VERSION: u32 = 2;
pub const NAMELESS: &str = "an earlier source";

/// By the id that the manifest uses.
pub type Sources = BTreeMap<String, StagedSource>;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StagingRecord {
    pub version: u32,
    /// Everything that the manifest lists was moved into place.
    pub complete: bool,
    /// The boot that wrote data which may not have reached the disk yet.
    pub unflushed_in_boot: Option<String>,
    /// The identities of the destination and of the lock file.
    pub folder: Option<String>,
    pub lock: Option<String>,
    #[serde(rename = "origins")]
    pub sources: Sources,
    /// Version 1 has only a name for each source.
    #[serde(rename = "sources", skip_serializing)]
    v1_names: BTreeMap<String, String>,
}

/// A source that has files in the destination.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StagedSource {
    pub name: String,
    /// Its own destination, where that lies inside this one.
    pub under: PathBuf,
    /// Who counts on it staying. Empty if only jobs have staged it.
    #[serde(rename = "keepers")]
    pub kept_by: BTreeSet<String>,
    pub shard: Option<String>,
    /// It has replaced other files, as an overlay.
    pub overlaid: bool,
    pub is_checkout: bool,
    /// It lies in the hub's cache. The hub's client may count on any of its files, so none is removed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_in_hub_cache: bool,
    /// A random id that changes whenever any of its files are put in place.
    pub copy: Option<String>,
}

impl StagedSource {
    /// Nothing says who staged it, so it stays.
    pub fn kept_by_unknown(name: &str) -> Self {
        Self { name: name.into(), kept_by: ["unknown".into()].into(), ..Self::default() }
    }
}

impl StagingRecord {
    /// Version 1 wrote a record only when all was in place, and kept the shard in another file.
    pub fn upgrade_v1(&mut self, shard: Option<String>) {
        self.complete = true;
        for (id, name) in std::mem::take(&mut self.v1_names) {
            let staged = StagedSource::kept_by_unknown(&name);
            self.sources.insert(id, StagedSource { shard: shard.clone(), ..staged });
        }
    }

    pub fn is_trusted(&self) -> bool {
        self.complete && (self.unflushed_in_boot.is_none() || self.unflushed_in_boot == boot_id())
    }

    pub fn source(&self, id: Id) -> Option<&StagedSource> {
        self.sources.get(&id.to_string())
    }

    pub fn name_of(&self, id: Id) -> &str {
        self.source(id).map_or(NAMELESS, |staged| &staged.name)
    }

    pub fn sources(&self) -> impl Iterator<Item = (Id, &StagedSource)> {
        self.sources.iter().filter_map(|(digits, staged)| Some((parse_id(digits)?, staged)))
    }

    pub fn remove<'a>(&mut self, ids: impl IntoIterator<Item = &'a Id>) {
        ids.into_iter().for_each(|id| drop(self.sources.remove(&id.to_string())));
    }
}
