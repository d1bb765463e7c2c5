//! Keeps a training script's saves whole and safe, with no call in the script.
//!
//! Each node's `member` watches its `folder`. The `leader` looks at all of them: `evidence` and
//! `judge` say what is whole, and `advance` makes the next snapshot, which goes to the vault.
//! Before each attempt it has every folder restored. `service` runs both on a thread of their own.

mod adopt;
mod advance;
mod case;
mod evidence;
#[cfg(test)]
mod fixtures;
mod folder;
mod host;
mod judge;
mod leader;
mod markers;
mod member;
mod messages;
mod naming;
mod newest;
mod post;
mod salvage;
mod saves;
mod service;
mod settings;
mod sight;
mod standing;
mod study;

pub use self::folder::MOST_HELD;
pub use self::host::{Host, Setup};
pub use self::messages::Attempt;
pub use self::service::Checkpoints;
pub use self::settings::{Checkpoint, Keep, Resume, Scope};
pub use self::sight::{Ranks, Stopped};
pub use self::standing::{SafeSave, Standing};
