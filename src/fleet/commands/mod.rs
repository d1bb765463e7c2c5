//! The subcommands of `trainit fleet`. Each returns its exit code.

mod dry_run;
mod run;
mod status;

use tracing::info;

use super::operator::hosts::{Hosts, unexpected};
use super::operator::invocation::{Action, Invocation};
use super::operator::job::FleetJob;
use super::operator::provision::{provision, with_own_variables};
use super::operator::{build, collect, lookup};
use super::protocol::{Deletion, Occasion, Reply, Request};
use super::ssh::Visit;
use super::{console, interrupt};
use crate::base::outcome::{Cause, Failure};
use crate::os::host::Facts;

pub fn perform(invocation: &Invocation, facts: &Facts) -> Result<u8, Failure> {
    let job = FleetJob::load(invocation, facts)?;
    if invocation.dry_run {
        console::print(&dry_run::describe(&job, &invocation.action)?);
        return Ok(0);
    }
    interrupt::watch()?;
    let ssh = job.ssh()?;
    let visit = || Hosts::connect(&ssh, &job, Visit::IfPresent);
    let init = |occasion| {
        let built = build::build(&job)?;
        let mut hosts = Hosts::connect(&ssh, &job, Visit::Create);
        let found = lookup::find(&mut hosts);
        provision(&mut hosts, &found.identity, &built, occasion);
        Ok(hosts.report("nothing to do"))
    };
    match &invocation.action {
        Action::Init => init(Occasion::Init),
        Action::Update => init(Occasion::Update),
        Action::Delete { setup, runs } => Ok(delete(&mut visit(), *setup, *runs)),
        Action::Run(options) => run::run(&job, options, &ssh),
        Action::Status { json } => Ok(status::status(&mut visit(), *json)),
        Action::Logs { follow, tail } => status::logs(&mut visit(), *follow, *tail),
        Action::Stop { kill } => status::stop(&mut visit(), *kill),
        Action::Exec(command) => Ok(exec(&mut Hosts::connect(&ssh, &job, Visit::Create), command)),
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
        let expanded = with_own_variables(host, job, None)?;
        let env = expanded.map_or_else(|| host.plan.env.clone(), |plan| plan.env);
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
