//! How each type of setting is read, from a flag or variable and from the job file.

mod choice;
mod collections;
mod nodes;
mod preload;
mod read;
mod scalars;

pub use self::choice::{
    Ending, Frameworks, HyperparameterStyle, LogFormat, LogLevel, RemoteShell, Switch, choice_name,
};
pub use self::collections::Ranks;
pub use self::nodes::{MAX_NODES, Nodes};
pub use self::preload::Preload;
pub use self::read::{Fields, Form, Separator, Value, expected};
pub use self::scalars::*;
pub use super::spelling::is_off;
