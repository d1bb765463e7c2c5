//! The command line. The subcommands are a closed set, as any other first word is a command to run.

mod doctor;
mod generate;
mod install;
mod local;
mod plan;
mod run;
mod spelling;

use std::ffi::OsString;
use std::io::Write;

use clap::{Parser, Subcommand};

use crate::base::error::{Context, Error, Result};
use crate::data;
use crate::dropin;
use crate::inspect::{report, status};
use crate::job::settings::{Flags, Settings};
use crate::os::host::Facts;

/// The first two run a job.
const SUBCOMMANDS: &[&str] =
    &["run", "train", "plan", "fetch", "local", "doctor", "status", "report", "install", "fleet"];

const ABOUT: &str = "\
The entrypoint of a distributed training container.

Examples:
  trainit -- python train.py
      Run this node's share of the job, on whichever platform started the container.
  trainit --launcher mpi --data hdfs://namenode:8020/corpus.tar.gz -- python train.py
      Unpack the data on every node, then run mpirun on the leader.
  trainit --hosts 10.0.0.1,10.0.0.2 --nproc-per-node gpu -- python train.py
      Describe the cluster by hand, and start a rank for each GPU.
  trainit local -n 2 -- python train.py
      Rehearse a two-node job on this machine.
  trainit plan -f job.yaml
      Show what would happen, and why.";

const SETTINGS: &str = "\
Each setting is also a variable and a key of the job file: --join-timeout, TRAINIT_JOIN_TIMEOUT and
join-timeout. A flag outranks a variable, then come the file, the platform and the default.";

#[derive(Debug, Parser)]
#[command(
    name = "trainit",
    version,
    about = ABOUT,
    after_help = SETTINGS,
    override_usage = "trainit [OPTIONS] -- COMMAND...\n       trainit SUBCOMMAND [OPTIONS]",
    subcommand_value_name = "SUBCOMMAND",
    subcommand_help_heading = "Subcommands",
    args_conflicts_with_subcommands = true,
    disable_help_subcommand = true,
    max_term_width = 100
)]
pub struct Cli {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// Run this node's share of the job (the default)
    #[command(after_help = SETTINGS)]
    Run(Flags),
    /// Do what the launcher of SageMaker or PaddleCloud would do
    #[command(after_help = SETTINGS)]
    Train(Flags),
    /// Show what would happen, and why; no network, no writes
    Plan(plan::Args),
    /// Stage a file, folder or archive, and exit
    Fetch(data::fetch::Args),
    /// Rehearse a job of several nodes on this machine
    Local(local::Args),
    /// Check what a job would need in this image or pod, with a remedy for each finding
    Doctor(plan::Args),
    /// Show what the job in this container is doing, on every node
    Status(status::Args),
    /// Draw a finished run as one HTML page
    Report(report::Args),
    /// Copy this binary into a shared volume, as a Kubernetes init container does
    Install(install::Args),
    /// Prepare plain machines and run jobs on them, over ssh
    Fleet(Box<crate::fleet::Args>),
    #[command(skip)]
    Generate(generate::Args),
}

/// Runs a command line, whose first word is the program's own name, and returns the exit code.
pub fn main(args: Vec<OsString>) -> u8 {
    let other_subcommand = |word: &OsString| SUBCOMMANDS[2..].iter().any(|name| word == name);
    let is_job = !args.get(1).is_some_and(other_subcommand);
    let report = |error: &Error| {
        if is_job {
            dropin::report(&Facts::probe(), error);
        }
    };
    if let Some(code) = crate::fleet::internal(&args) {
        return code;
    }
    let action = match parse(args) {
        Ok(action) => action,
        Err(help_or_error) => {
            let plain = help_or_error.to_string();
            let text = crate::base::secret::redact_credentials(&plain);
            // With nowhere to print, there is nobody to tell.
            let _ = match text == plain || !help_or_error.use_stderr() {
                true => help_or_error.print(),
                false => std::io::Write::write_all(&mut std::io::stderr(), text.as_bytes()),
            };
            if !help_or_error.use_stderr() {
                return 0;
            }
            report(&Error::settings(text.lines().next().unwrap_or_default()));
            return 2;
        }
    };
    // A job's init takes over the signals that have been held since start-up.
    if !matches!(action, Action::Run(_) | Action::Train(_) | Action::Fetch(_) | Action::Local(_)) {
        crate::os::init::release_signals();
    }
    let facts = Facts::probe();
    let code = match action {
        Action::Run(flags) => run::run(flags, &facts),
        Action::Train(flags) => run::train(flags, &facts),
        Action::Plan(args) => plan::run(args, facts),
        Action::Fetch(args) => {
            let idle = Settings::default().idle_variables(&facts);
            idle.iter().for_each(|warning| tracing::warn!("{warning}"));
            data::fetch::run(args, &facts)
        }
        Action::Local(args) => local::run(args, &facts),
        Action::Doctor(args) => doctor::run(args, &facts),
        Action::Status(args) => status::run(&args).and_then(print),
        Action::Report(args) => report::run(&args).and_then(print),
        Action::Install(args) => install::run(&args),
        Action::Fleet(args) => Ok(crate::fleet::main(&args, &facts)),
        Action::Generate(args) => generate::run(&args),
    };
    code.unwrap_or_else(|error| {
        tracing::error!("{error}");
        report(&error);
        error.exit_code()
    })
}

fn parse(mut args: Vec<OsString>) -> Result<Action, clap::Error> {
    let first = args.get(1).map(|word| word.to_string_lossy());
    let command_at = match first.as_deref() {
        Some("--") => 2,
        // As SageMaker starts it, with no flags to build the parser for.
        Some("train") if args.len() == 2 => return Ok(Action::Train(Flags::default())),
        // Parsed apart, as completions would offer even a hidden subcommand.
        Some(generate::NAME) => {
            return generate::Args::try_parse_from(&args[1..]).map(Action::Generate);
        }
        Some(word) if !word.starts_with('-') && !SUBCOMMANDS.contains(&word) => 1,
        _ => {
            return spelling::parse(args).map(|cli| cli.action.unwrap_or(Action::Run(cli.flags)));
        }
    };
    // There are no flags to read, so a plain init does not pay for building the parser.
    Ok(Action::Run(Flags { command: args.split_off(command_at), ..Flags::default() }))
}

fn print_as(json: bool, result: &(impl std::fmt::Display + serde::Serialize)) -> Result<u8> {
    if !json {
        return print(result);
    }
    print(serde_json::to_string_pretty(result).or_infrastructure("cannot write JSON")? + "\n")
}

/// Writes a result. A reader that has seen enough, such as `head`, is no error.
fn print(text: impl std::fmt::Display) -> Result<u8> {
    match std::io::stdout().write_all(text.to_string().as_bytes()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(0),
        written => written.map(|()| 0).or_infrastructure("cannot write to stdout"),
    }
}
