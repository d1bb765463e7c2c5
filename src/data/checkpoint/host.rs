//! What keeping checkpoints needs from its node.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::naming::Rules;
use super::settings::Checkpoint;
use super::sight::Ranks;
use super::standing::Standing;
use crate::base::outcome::Failure;
use crate::data::location::Location;
use crate::data::names::{Name, name_of};
use crate::data::upload::Output;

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
    pub outputs: Vec<Output>,
    pub host: Arc<dyn Host>,
}

impl Setup {
    /// The starts of the keys below `url` that `--output` may replace. No manifest may name those.
    pub fn keys_of_outputs(&self, url: &str) -> Vec<Name> {
        let own = format!("{}/", url.trim_end_matches('/'));
        let start = |output: &Output| {
            let other =
                format!("{}/", Location::parse(&output.url).ok()?.identity().trim_end_matches('/'));
            let holds_saves = || {
                std::path::absolute(&output.dir).is_ok_and(|it| self.settings.dir.starts_with(it))
            };
            match other.strip_prefix(&own) {
                Some(inside) => Some(name_of(inside.as_ref())),
                None => (own.starts_with(&other) && holds_saves()).then(Name::new),
            }
        };
        self.outputs.iter().filter_map(start).collect()
    }

    /// Enough for judging. Only a folder needs the rules that depend on paths.
    pub fn rules(&self) -> Rules {
        Rules::new(self.settings.marker.as_deref(), &[]).unwrap_or_default()
    }
}
