//! Starts, watches and stops single processes, whatever they are for.

pub mod command;
pub mod diagnose;
pub mod environment;
pub mod hostname;
pub mod off_loop;
pub mod preload;
pub mod program;
pub mod rank_files;
pub mod run_dir;
pub mod script;
pub mod spawn;
pub mod stop;
