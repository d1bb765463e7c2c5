//! What trainit remembers of a checkout.

use std::collections::BTreeSet;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::data::dest::checkout::{self, RECORD};
use crate::data::dest::manifest::too_new;
use crate::data::fault::{Fallible, OnDisk};

const VERSION: u32 = 2;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CheckoutRecord {
    version: u32,
    /// The last commit that was checked out completely.
    pub commit: Option<String>,
    /// Each branch with the commit that trainit put it at, which the remote may since have dropped.
    pub tips: BTreeSet<(String, String)>,
    /// A git command may have been killed, leaving its locks.
    pub busy: bool,
    /// The files may be a mixture of two commits.
    pub switching: bool,
    /// A random id that changes with each checkout, and whenever missing files are put back.
    pub copy: Option<String>,
}

impl CheckoutRecord {
    pub fn read(folder: &Path) -> Fallible<Self> {
        let state = checkout::state(folder)?;
        let text = state.read(RECORD).reading(state.path(RECORD))?;
        let record: Self = serde_json::from_slice(&text).unwrap_or_default();
        if record.version > VERSION {
            return Err(too_new(format_args!("{} was checked out", folder.display())));
        }
        Ok(Self { version: VERSION, ..record })
    }

    pub fn save(&self, folder: &Path, flush: bool) -> Fallible<()> {
        checkout::state(folder)?.write_json(RECORD, self, flush)
    }
}
