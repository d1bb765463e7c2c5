//! Measures a node while it runs and leaves its share of the run's record. None of this exists
//! in a job that does not ask for it.

mod checkpoints;
mod finish;
mod gpus;
mod monitor;
mod pending;
mod writer;

pub use self::checkpoints::save;
pub use self::monitor::Monitor;
pub use self::pending::membership;
