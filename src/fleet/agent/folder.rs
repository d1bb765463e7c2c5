//! A host's folder, and the state that the fleet stores inside it.

use std::fs;
use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::error::Result;
use crate::base::stored;

pub const STATE_ROOT: &str = ".trainit-fleet";
/// The format of every file that the fleet stores on a host.
pub const STATE_VERSION: u32 = 1;
pub const LOCK: &str = "lock";
/// Guards the runs' folders. Another job's download may hold `LOCK` for hours, and the clean-up
/// of a run must not wait for that.
pub const RUNS_LOCK: &str = "runs.lock";

/// One per host, because hosts may share their folder over the network.
pub fn state_dir(host: &str) -> String {
    format!("{STATE_ROOT}/{host}")
}

#[derive(Clone)]
pub struct Folder {
    pub dir: PathBuf,
    /// This host's `state_dir` inside `dir`.
    pub state: PathBuf,
}

impl Folder {
    pub fn state_names(&self) -> impl Iterator<Item = String> {
        let entries = fs::read_dir(&self.state).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok())
    }
}

/// A JSON file in a host's state folder. One that is missing reads as the default.
pub trait StateFile: Serialize + DeserializeOwned + Default {
    const NAME: &str;

    fn load(folder: &Folder) -> Result<Self> {
        stored::read(&folder.state.join(Self::NAME), STATE_VERSION).map(Option::unwrap_or_default)
    }

    fn save(&self, folder: &Folder) -> Result<()> {
        stored::write(&folder.state.join(Self::NAME), STATE_VERSION, self)
    }
}
