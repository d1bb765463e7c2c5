//! Starts, watches and stops single processes, whatever they are for.

pub mod diagnose;
pub mod environment;
pub mod evidence;
pub mod hostname;
pub mod program;
pub mod rank_files;
pub mod run_dir;
pub mod spawn;
pub mod steps;
pub mod stop;
pub mod watched;
