//! The record of the steps that have succeeded, and the locks beside it. Everything here blocks.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tracing::warn;

use super::named::Files;
use crate::base::digest::Digest;
use crate::base::stored;
use crate::data;
use crate::os::host::root_identity;

/// Inside the folder that the steps run in, unless that is a destination of data.
pub const STATE_DIR: &str = ".trainit-setup";
const VERSION: u32 = 1;

/// The steps that have succeeded, by their identity.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Done {
    /// A digest of its data, variables and `inputs`.
    pub steps: BTreeMap<String, String>,
    /// Older records have no entry here, and their steps count as up to date with their files.
    #[serde(default)]
    pub files: BTreeMap<String, Files>,
}

#[derive(Clone)]
pub struct StateFiles {
    record: PathBuf,
    /// Held by whoever runs steps on this machine.
    pub machine_lock: PathBuf,
    /// Held by whoever runs a step that has a `dir`.
    pub folders_lock: PathBuf,
}

impl StateFiles {
    /// A step's effects, such as an installed package, live in the root file system, and the record
    /// may outlive that on a volume. So each root has a record of its own.
    pub fn of(base: &Path, scope: &str) -> Self {
        let (dir, machine) = (state_dir(base), root_identity());
        Self {
            record: dir.join(Digest::of([&machine, scope]) + ".json"),
            machine_lock: dir.join(format!("{machine}.lock")),
            folders_lock: dir.join("folders.lock"),
        }
    }

    pub fn read(&self) -> Done {
        stored::read(&self.record, VERSION).ok().flatten().unwrap_or_default()
    }

    pub fn write(&self, done: &Done) {
        if let Err(error) = stored::write(&self.record, VERSION, done) {
            // Removing needs no space, and a stale record could make a later run skip a step.
            self.forget();
            if !done.steps.is_empty() {
                warn!("the setup steps will run again next time: {}", error.message);
            }
        }
    }

    pub fn forget(&self) {
        // With no record there is nothing to forget.
        let _ = fs::remove_file(&self.record);
    }
}

/// Scripts that read every entry of a destination must find only data.
fn state_dir(base: &Path) -> PathBuf {
    let inside = base.join(STATE_DIR);
    let Some(outside) = data::setup_notes(base) else { return inside };
    if inside.exists() {
        // Where the state cannot be moved, the steps run again, which is always safe.
        let _ = fs::create_dir_all(&outside).and_then(|()| fs::rename(&inside, &outside));
    }
    outside
}

/// Where no lock file can be made, it is taken and locks nothing.
pub struct Lock(Option<File>);

impl Lock {
    /// `None` while another process holds it.
    pub fn try_take(path: &Path) -> Option<Self> {
        // A read-only folder remembers nothing, so every step runs, which is always safe.
        let _ = path.parent().map(fs::create_dir_all);
        match File::options().create(true).append(true).open(path) {
            Ok(file) => stored::try_lock(&file).then(|| Self(Some(file))),
            Err(_) => Some(Self(None)),
        }
    }

    pub fn release(mut self) {
        self.0 = None;
    }
}

/// After a failure or a stop the file is closed on a thread, as even that waits for a slow volume.
impl Drop for Lock {
    fn drop(&mut self) {
        if let Some(file) = self.0.take() {
            // With no thread to be had, the file is closed here.
            let _ = std::thread::Builder::new().spawn(move || drop(file));
        }
    }
}
