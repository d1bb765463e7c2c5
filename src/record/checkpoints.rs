//! What the record says of a job's checkpoints.

use serde::{Deserialize, Serialize};

use super::time::Time;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Checkpoints {
    /// What the job would go on from if it lost every node.
    pub safe: Option<Save>,
    /// How old that was when the node ended, in seconds.
    pub age_at_end: Option<f64>,
    /// Why something newer is not safe.
    pub trouble: Option<String>,
    /// The latest of the saves that were the safe one before it, oldest first.
    pub earlier: Vec<Save>,
}

/// Its times are on the leader's clock.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Save {
    /// `None` with no URL.
    pub generation: Option<u64>,
    pub name: Option<String>,
    /// When it was found whole.
    pub saved: Time,
    /// When it became safe. `None` if the job started from it.
    pub committed: Option<Time>,
    pub bytes: u64,
    pub sent_bytes: u64,
}

impl Save {
    /// In seconds. It is never negative, though the clocks of two nodes may differ.
    pub fn age_at(&self, time: Time) -> f64 {
        ((time - self.saved).max(0.0) * 1000.0).round() / 1000.0
    }

    pub fn label(&self) -> String {
        match (self.generation, &self.name) {
            (Some(generation), Some(name)) => format!("generation {generation} (`{name}`)"),
            (Some(generation), None) => format!("generation {generation}"),
            (None, Some(name)) => format!("`{name}`"),
            (None, None) => "the folder".into(),
        }
    }
}
