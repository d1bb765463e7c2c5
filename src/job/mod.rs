//! Decides what the job is. It writes no file and starts none of the job's processes.

pub mod framework;
pub mod launcher;
pub mod plan;
pub mod platform;
pub mod programs;
pub mod settings;
