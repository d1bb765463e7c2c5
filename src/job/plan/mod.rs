//! Decides the `Job` once, and from it and an `Assignment` each attempt's `Plan`.

mod assignment;
mod command;
mod decide;
mod expansion;
mod job;
mod machine;
mod patterns;
mod placeholders;
mod planner;
mod preparing;
mod preset;
mod summary;
mod telemetry;

pub use self::assignment::{Assignment, RuntimeFiles};
pub use self::command::{Arg, Command, Sidecar};
pub use self::decide::{Work, saves_as_output};
pub use self::job::{Job, LogPrefix, Mpi};
pub use self::planner::{Plan, Process};
pub use self::preset::Preset;
pub use self::telemetry::Telemetry;
