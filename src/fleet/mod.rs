//! `trainit fleet`: drives plain machines over ssh. It copies this binary to each host and starts
//! it there as the entrypoint, so it knows nothing of how a node runs.

mod agent;
mod args;
mod binary;
mod console;
mod dry_run;
mod files;
mod harvest;
mod identity;
mod interrupt;
mod job;
pub mod local;
mod party;
mod ports;
mod prepare;
mod protocol;
mod run;
mod ssh;
mod status;
mod watch;

use std::ffi::OsString;
use std::path::Path;

use tracing::{error, info};

use self::args::Action;
pub use self::args::Args;
use self::binary::Binaries;
use self::job::FleetJob;
use self::party::{Party, unexpected};
use self::protocol::{Deletion, Occasion, Reply, Request, Stream};
use self::ssh::{Ssh, Visit, askpass};
use crate::base::outcome::{Cause, Failure};
use crate::os::host::Facts;

/// The operator's side. Returns the exit code.
pub fn main(args: &Args, facts: &Facts) -> u8 {
    conclude(act(args, facts))
}

/// Runs this process as a part of the fleet, if it was started as one, and returns the exit code.
pub fn internal(argv: &[OsString]) -> Option<u8> {
    let (link, rest) = argv.split_first()?;
    let is_askpass = Path::new(link).ends_with(askpass::PROGRAM_NAME);
    if !is_askpass && rest.first()? != "__fleet" {
        return None;
    }
    crate::os::init::release_signals();
    let done = match rest {
        _ if is_askpass => return Some(askpass::helper(link.as_ref(), rest.first().cloned())),
        [_, part, path] if part == "agent" => agent::serve(path.as_ref()),
        [_, part, path, args @ ..] if part == "keep" => agent::keep(path.as_ref(), args),
        _ => Err(crate::base::error::Error::settings("`__fleet` is for trainit's own use")),
    };
    Some(conclude(done.map(|()| 0).map_err(Failure::from)))
}

fn conclude(result: Result<u8, Failure>) -> u8 {
    result.unwrap_or_else(|failure| {
        error!("{failure}");
        failure.exit_code()
    })
}

fn act(args: &Args, facts: &Facts) -> Result<u8, Failure> {
    let job = FleetJob::load(args, facts)?;
    if args.common.dry_run {
        print(&dry_run::describe(&job, &args.action)?);
        return Ok(0);
    }
    interrupt::watch()?;
    let targets: Vec<_> = job.hosts.iter().map(|host| &host.target).collect();
    let ssh = Ssh::new(job.ssh.clone(), Binaries::load(&job.binaries)?, &targets)?;
    let connect = |visit| Party::connect(&ssh, &job.chosen_hosts(), visit);
    let provision = |occasion| {
        let built = prepare::build(&job)?;
        let mut party = connect(Visit::Create);
        let found = identity::find(&mut party, &job);
        prepare::provision(&mut party, &job, &found.identity, &built, occasion);
        Ok(party.report("nothing to do"))
    };
    match &args.action {
        Action::Init(_) => provision(Occasion::Init),
        Action::Update(_) => provision(Occasion::Update),
        Action::Delete { runs, all, .. } => {
            Ok(delete(&mut connect(Visit::IfPresent), &job, *runs, *all))
        }
        Action::Run { options, .. } => run::run(&job, options, &ssh),
        Action::Status { json, .. } => {
            Ok(status::status(&mut connect(Visit::IfPresent), &job, *json))
        }
        Action::Logs(logs) => {
            status::logs(&mut connect(Visit::IfPresent), &job, logs.follows(), logs.tail)
        }
        Action::Stop { kill, .. } => status::stop(&mut connect(Visit::IfPresent), &job, *kill),
        Action::Exec { command, .. } => Ok(exec(&mut connect(Visit::Create), &job, command)),
    }
}

fn delete(party: &mut Party, job: &FleetJob, only_runs: bool, all: bool) -> u8 {
    let found = identity::find(party, job);
    party.ask_for_status();
    if let code @ 1.. = harvest::collect_finished(party, job) {
        return code;
    }
    let (setup, runs) = (!only_runs, only_runs || all);
    let siblings = found.unclaimed_siblings(job);
    let request = Request::Delete(Deletion { job: found.identity, siblings, setup, runs });
    party.each(|seat| seat.ask(&request));
    let code = party.report("nothing to remove");
    let mut notes = party.seats.iter().flat_map(|seat| &seat.notes);
    if !runs && notes.any(|note| note.starts_with("kept ")) {
        info!("`trainit fleet{} delete --runs` removes what runs left", job.flags_to_repeat());
    }
    code
}

fn exec(party: &mut Party, job: &FleetJob, command: &[String]) -> u8 {
    party.each(|seat| {
        let argv = command.iter().map(|word| seat.host.expand(word));
        let argv = argv.collect::<Result<Vec<_>, _>>()?;
        let told = prepare::with_own_variables(seat, job, None)?;
        let env = told.map_or_else(|| seat.host.env.clone(), |host| host.env);
        let name = format!("`{}`", argv[0]);
        match seat.link()?.ask(&Request::Exec { argv, env })? {
            Reply::Exited(exit) if exit.is_success() => Ok(()),
            Reply::Exited(exit) => Err(Failure::new(
                Cause::Step { name: name.clone(), exit },
                format!("{name} {exit}"),
            )),
            other => Err(unexpected(&other)),
        }
    });
    party.explain_failures();
    party.exit_code()
}

fn print(text: &str) {
    console::write(Stream::Stdout, text.as_bytes());
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
