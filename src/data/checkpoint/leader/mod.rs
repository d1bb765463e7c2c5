//! The leader's part: it judges what is whole across all nodes, and commits the generations.

mod conduct;
mod habits;
mod meeting;
mod nodes;
mod parcels;
mod recovery;
mod rescue;
mod round;
mod state;
mod uploads;
mod verdicts;

pub use self::state::Leader;
