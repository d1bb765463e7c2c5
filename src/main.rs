//! The entrypoint of a distributed training container.

mod base;
mod cli;
mod data;
mod dropin;
mod fleet;
mod gang;
mod inspect;
mod job;
mod node;
mod os;
mod record;

use self::node::logs;
use self::os::{hidden_args, host, init};

fn main() -> std::process::ExitCode {
    init::hold_signals();
    host::use_builtin_lookups();
    logs::messages::install();
    // SAFETY: nothing above starts a thread.
    unsafe { host::token::take() };
    let mut arguments: Vec<_> = std::env::args_os().collect();
    // SAFETY: nothing above starts a thread.
    arguments.extend(unsafe { hidden_args::take() });
    host::inherited::remember();
    node::run_helper(&arguments).unwrap_or_else(|| cli::main(arguments)).into()
}
