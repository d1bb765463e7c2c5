//! The leader's side of the gang: holds the barriers and decides the outcome.
//!
//! `events` takes in what the nodes say, `barriers` moves from phase to phase, and `changes` is
//! what an elastic job does when a node comes or goes.

mod barriers;
mod changes;
mod events;
mod state;

pub use self::state::{Effect, Hub};
