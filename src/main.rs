//! The entrypoint of a distributed training container.

mod cli;
mod cluster;
mod crypto;
mod data;
mod digest;
mod duration;
mod error;
mod fleet;
mod frame;
mod framework;
mod gang;
mod hidden_args;
mod host;
mod init;
mod inspect;
mod launch;
mod launchers;
mod local;
mod logs;
mod monitor;
mod outcome;
mod plan;
mod platform;
mod python;
mod record;
mod secret;
mod settings;
mod setup;
mod sourced;
mod stored;
mod supervise;
mod table;
mod train;
mod words;

fn main() -> std::process::ExitCode {
    init::hold_signals();
    host::use_builtin_lookups();
    logs::messages::install();
    // SAFETY: nothing above starts a thread.
    unsafe { host::token::take() };
    let mut arguments: Vec<_> = std::env::args_os().collect();
    // SAFETY: nothing above starts a thread.
    arguments.extend(unsafe { hidden_args::take() });
    launch::run_helper(&arguments).unwrap_or_else(|| cli::main(arguments)).into()
}
