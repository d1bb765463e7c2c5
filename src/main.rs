//! The entrypoint of a distributed training container.
#![allow(dead_code)]

mod cli;
mod cluster;
mod data;
mod error;
mod framework;
mod host;
mod local;
mod outcome;
mod plan;
mod platform;
mod secret;
mod settings;
mod setup;
mod supervise;

fn main() -> std::process::ExitCode {
    host::use_builtin_lookups();
    cli::main(std::env::args_os().collect()).into()
}
