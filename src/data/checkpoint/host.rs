//! What keeping checkpoints needs from its node.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::naming::Rules;
use super::settings::Checkpoint;
use super::sight::Ranks;
use super::standing::Standing;
use crate::base::outcome::Failure;

/// These are called from other threads.
pub trait Host: Send + Sync {
    fn ranks(&self) -> Ranks;

    /// When a stop began to signal this attempt's processes, and what they had open for writing.
    fn stopped_at(&self) -> Option<(Instant, Vec<PathBuf>)>;

    /// The files below `root` that the job's processes have open for writing. With `or_mapped`,
    /// also those in their memory, which takes longer to find out.
    fn writing(&self, root: &Path, or_mapped: bool) -> Vec<PathBuf>;

    fn note(&self, standing: Standing);

    /// Ends the job.
    fn fail(&self, failure: Failure);
}

pub struct Setup {
    pub settings: Checkpoint,
    /// Nodes are numbers of the caller's choice.
    pub me: usize,
    pub leader: usize,
    /// The place in rank order that this node will probably get.
    pub likely_place: u32,
    /// How long a restart waits for a store that is down.
    pub restart_patience: Duration,
    /// How long the end of the job does.
    pub final_patience: Duration,
    pub host: Arc<dyn Host>,
}

impl Setup {
    /// Enough for judging. Only a folder needs the rules that depend on paths.
    pub fn rules(&self) -> Rules {
        Rules::new(self.settings.marker.as_deref(), &[]).unwrap_or_default()
    }
}
