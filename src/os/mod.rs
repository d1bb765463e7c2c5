//! Being init, and everything that reads or calls the host.

pub mod hidden_args;
pub mod host;
pub mod init;
pub mod install;
pub mod listen;
pub mod pipes;
pub mod runner;
