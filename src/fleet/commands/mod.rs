//! The subcommands of `trainit fleet`. Each returns its exit code.

mod dry_run;
mod run;
mod status;

use tracing::info;

use super::args::{Action, Args};
use super::operator::hosts::{Hosts, unexpected};
use super::operator::job::FleetJob;
use super::operator::provision::{provision, with_own_variables};
use super::operator::{build, collect, lookup};
use super::protocol::{Deletion, Occasion, Reply, Request};
use super::ssh::Visit;
use super::{console, interrupt};
use crate::base::outcome::{Cause, Failure};
use crate::os::host::Facts;

pub fn perform(args: &Args, facts: &Facts) -> Result<u8, Failure> {
    let job = FleetJob::load(args, facts)?;
    if args.common.dry_run {
        console::print(&dry_run::describe(&job, &args.action)?);
        return Ok(0);
    }
    interrupt::watch()?;
    let ssh = job.ssh()?;
    let connect = |visit| Hosts::connect(&ssh, &job, visit);
    let visit = || connect(Visit::IfPresent);
    let init = |occasion| {
        let built = build::build(&job)?;
        let mut hosts = connect(Visit::Create);
        let found = lookup::find(&mut hosts);
        provision(&mut hosts, &found.identity, &built, occasion);
        Ok(hosts.report("nothing to do"))
    };
    match &args.action {
        Action::Init(_) => init(Occasion::Init),
        Action::Update(_) => init(Occasion::Update),
        Action::Delete { runs, all, .. } => Ok(delete(&mut visit(), !runs, *runs || *all)),
        Action::Run { options, .. } => run::run(&job, options, &ssh),
        Action::Status { json, .. } => Ok(status::status(&mut visit(), *json)),
        Action::Logs(logs) => status::logs(&mut visit(), logs.follows(), logs.tail),
        Action::Stop { kill, .. } => status::stop(&mut visit(), *kill),
        Action::Exec { command, .. } => Ok(exec(&mut connect(Visit::Create), command)),
    }
}

fn delete(hosts: &mut Hosts, setup: bool, runs: bool) -> u8 {
    let (job, found) = (hosts.job, lookup::find(hosts));
    hosts.ask_for_status();
    if let code @ 1.. = collect::unwatched_runs(hosts) {
        return code;
    }
    let siblings = found.unclaimed_siblings(job);
    let request = Request::Delete(Deletion { job: found.identity, siblings, setup, runs });
    hosts.each(|host| host.ask(&request));
    let code = hosts.report("nothing to remove");
    let mut notes = hosts.all.iter().flat_map(|host| &host.notes);
    if !runs && notes.any(|note| note.starts_with("kept ")) {
        info!("`trainit fleet{} delete --runs` removes what runs left", job.flags_to_repeat());
    }
    code
}

fn exec(hosts: &mut Hosts, command: &[String]) -> u8 {
    let job = hosts.job;
    hosts.each(|host| {
        let argv = command.iter().map(|word| host.plan.expand(word));
        let argv = argv.collect::<Result<Vec<_>, _>>()?;
        let env = with_own_variables(host, job, None)?.as_ref().unwrap_or(host.plan).env.clone();
        let name = format!("`{}`", argv[0]);
        match host.link()?.ask(&Request::Exec { argv, env })? {
            Reply::Exited(exit) if exit.is_success() => Ok(()),
            Reply::Exited(exit) => {
                let summary = format!("{name} {exit}");
                Err(Failure::new(Cause::Step { name, exit }, summary))
            }
            other => Err(unexpected(&other)),
        }
    });
    hosts.explain_failures();
    hosts.exit_code()
}
