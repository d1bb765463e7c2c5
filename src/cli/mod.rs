//! The command line. A first word that names no subcommand is a command to run.

mod args;
mod generate;
mod run;
mod spelling;

use std::ffi::OsString;
use std::io::{Write, stderr};

use clap::Parser;

use self::args::{Action, Generate, Plan};
use crate::base::error::{Context, Error, Result};
use crate::data;
use crate::dropin;
use crate::inspect::{doctor, report, status};
use crate::job::settings::{Flags, Settings};
use crate::os::host::Facts;

/// The first two run a job.
const SUBCOMMANDS: &[&str] =
    &["run", "train", "plan", "fetch", "local", "doctor", "status", "report", "install", "fleet"];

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
    let code = match parse(args) {
        Ok(action) => perform(action),
        Err(help) if !help.use_stderr() => {
            // With nowhere to print, there is nobody to tell.
            let _ = help.print();
            Ok(0)
        }
        Err(mistake) => {
            let plain = mistake.to_string();
            let text = crate::base::secret::redact_credentials(&plain);
            // Only clap's own printing has colours.
            let _ = if text == plain { mistake.print() } else { write!(stderr(), "{text}") };
            report(&Error::settings(text.lines().next().unwrap_or_default()));
            Ok(2)
        }
    };
    code.unwrap_or_else(|error| {
        tracing::error!("{error}");
        report(&error);
        error.exit_code()
    })
}

fn perform(action: Action) -> Result<u8> {
    // A job's init takes over the signals that have been held since start-up.
    if !matches!(
        action,
        Action::Run(_) | Action::Train(_) | Action::Fetch(_) | Action::Local { .. }
    ) {
        crate::os::init::release_signals();
    }
    let facts = Facts::probe();
    match action {
        Action::Run(flags) => run::run(flags, &facts),
        Action::Train(flags) => run::train(flags, &facts),
        Action::Plan(Plan { json, flags }) => {
            let jobs = run::jobs(flags, &Facts { online: false, ..facts })?;
            let mut summaries = jobs.iter().map(|job| job.summary()).collect::<Result<Vec<_>>>()?;
            let mut summary = summaries.remove(0);
            summary.other_roles = summaries;
            print_as(json, &summary)
        }
        Action::Fetch(args) => {
            let idle = Settings::default().idle_variables(&facts);
            idle.iter().for_each(|warning| tracing::warn!("{warning}"));
            data::fetch::run(args, &facts)
        }
        Action::Local { nodes, flags } => run::local(nodes, &flags, &facts),
        Action::Doctor(Plan { json, flags }) => {
            let findings = doctor::examine(run::jobs(flags, &facts), &facts)?;
            print_as(json, &findings).map(|_| findings.has_problem().into())
        }
        Action::Status { json, job_id } => print(status::run(job_id.as_deref(), json)?),
        Action::Report { run_dir, output } => print(report::run(&run_dir, output)?),
        Action::Install { dir } => print(format!("{}\n", crate::os::install::to(&dir)?.display())),
        Action::Fleet(args) => Ok(crate::fleet::main(&args, &facts)),
        Action::Generate(Generate { dir }) => generate::run(&dir),
    }
}

fn parse(mut args: Vec<OsString>) -> Result<Action, clap::Error> {
    let first = args.get(1).map(|word| word.to_string_lossy());
    let command_at = match first.as_deref() {
        Some("--") => 2,
        // This is how SageMaker starts it. With no flags, the parser need not be built.
        Some("train") if args.len() == 2 => return Ok(Action::Train(Flags::default())),
        // It has its own parser, because completions would offer even a hidden subcommand.
        Some(generate::NAME) => {
            return Generate::try_parse_from(&args[1..]).map(Action::Generate);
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
