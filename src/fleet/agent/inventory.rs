//! What `init` has done in a host's folder. `delete` removes this and nothing else.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::folder::StateFile;
use crate::fleet::protocol::Exports;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Inventory {
    /// By a digest of the request, because a source may hold a secret.
    pub data: BTreeMap<String, Source>,
    /// Destinations that somebody else had staged into before `init` did.
    pub shared: BTreeSet<PathBuf>,
    pub products: BTreeMap<String, Delivered>,
    pub exports: Exports,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Source {
    pub dest: PathBuf,
    /// `None` while it is being staged.
    pub fingerprint: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Delivered {
    /// Covers the files and how they are installed; `None` until that has succeeded.
    pub digest: Option<String>,
    pub files: Vec<PathBuf>,
    pub uninstall: Option<String>,
}

impl StateFile for Inventory {
    const NAME: &str = "ledger.json";
}

impl Inventory {
    /// Where data and copied products are: each path once, and parents first.
    pub fn destinations(&self) -> BTreeSet<&Path> {
        let files = self.products.values().flat_map(|product| &product.files);
        self.data.values().map(|source| &source.dest).chain(files).map(PathBuf::as_path).collect()
    }
}
