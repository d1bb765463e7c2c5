//! Keeps a training script's saves whole and safe, with no call in the script.

mod settings;
mod standing;

pub use self::settings::{Checkpoint, Keep, Resume, Scope};
pub use self::standing::{SafeSave, Standing};
