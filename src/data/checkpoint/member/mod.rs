//! Every node's part: it watches its folder, and does as the leader asks.

mod answers;
mod restoring;
mod sending;
mod state;
mod watching;

pub use self::state::Member;
