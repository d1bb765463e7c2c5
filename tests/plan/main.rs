//! Settings, platforms and frameworks, through `trainit plan` and through whole jobs.

#[path = "../support/mod.rs"]
mod support;

mod checkpoint;
mod command_line;
mod cross;
mod documentation;
mod elastic;
mod expansion;
mod fixtures;
mod fuzzing;
mod hardware;
mod job_file;
mod launchers;
mod machine;
mod platforms;
mod released;
mod roles;
mod spelling;
mod variables;
