//! Ports for a job that starts while others are running on its hosts.

use serde::{Deserialize, Serialize};

use crate::job::plan::Job;

/// Tasks count up from the base port, so each job gets this many.
const BLOCK: u16 = 100;
/// Keeps the ports below the kernel's range for outgoing connections.
const BLOCKS: u16 = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ports {
    pub gang: u16,
    pub base: u16,
}

/// For a stored run that does not give its own.
impl Default for Ports {
    fn default() -> Self {
        Self { gang: 29300, base: 29500 }
    }
}

impl Ports {
    pub fn of(job: &Job) -> Self {
        let gang = job.gang.as_ref().map_or(Self::default().gang, |gang| gang.port);
        Self { gang, base: job.base_port() }
    }

    /// Moves each port that is a default to the nearest block that no other job uses.
    pub fn clear_of(self, job: &Job, taken: &[Self]) -> Self {
        let choose = |setting: &str, own: u16, other: u16, step: i16| {
            let used = taken.iter().flat_map(|ports| [ports.gang, ports.base]).chain([other]);
            let is_clear = |port: &u16| used.clone().all(|used| used.abs_diff(*port) >= BLOCK);
            let is_ours_to_move = job.is_default(setting) && !taken.is_empty();
            let mut blocks = (0..BLOCKS as i16).map(|n| own.wrapping_add_signed(n * step));
            blocks.find(is_clear).filter(|_| is_ours_to_move).unwrap_or(own)
        };
        Self {
            gang: choose("gang_port", self.gang, self.base, -(BLOCK as i16)),
            base: choose("base_port", self.base, self.gang, BLOCK as i16),
        }
    }
}
