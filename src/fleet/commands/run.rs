//! `run`: nothing starts until every host that the job needs is ready, and no host is left running alone.

use std::time::SystemTime;

use tracing::{info, warn};

use crate::base::crypto::random_hex;
use crate::base::error::Result;
use crate::base::outcome::Failure;
use crate::base::secret::{Secret, TOKEN_VARIABLE, redact_labels};
use crate::fleet::agent;
use crate::fleet::args::RunOptions;
use crate::fleet::operator::hosts::Hosts;
use crate::fleet::operator::job::FleetJob;
use crate::fleet::operator::provision::provision;
use crate::fleet::operator::scripts::Scripts;
use crate::fleet::operator::watch::Watch;
use crate::fleet::operator::{build, collect, lookup};
use crate::fleet::protocol::{Occasion, Ports, Request, RunSpec, RunStatus, Until};
use crate::fleet::ssh::{Ssh, Visit};
use crate::record;

pub fn run(job: &FleetJob, options: &RunOptions, ssh: &Ssh) -> Result<u8, Failure> {
    let scripts = Scripts::of(job)?;
    let built = build::build(job)?;
    let mut hosts = Hosts::connect(ssh, job, Visit::Create);
    let not_started = |hosts: &Hosts| hosts.report_with(|_| ("ready".into(), "not started".into()));

    let found = lookup::find(&mut hosts);
    found.mention_others(false);
    hosts.ask_for_status();
    if !hosts.are_too_few() {
        stop_earlier_run(&mut hosts);
        if let code @ 1.. = collect::unwatched_runs(&mut hosts) {
            return Ok(code);
        }
    }
    if !hosts.are_too_few() {
        provision(&mut hosts, &found.identity, &built, Occasion::Run);
    }
    if hosts.are_too_few() {
        return Ok(not_started(&hosts));
    }

    let ports @ Ports { gang, base } = job.ports(&found.taken_ports());
    if ports != job.ports(&[]) {
        info!(
            "another job is running there, so this one has gang port {gang} and base port {base}"
        );
    }
    let (id, started, token) = (new_id()?, record::now(), Secret::new(random_hex()?));
    let labels = job.settings.labels.as_ref().map(|labels| redact_labels(&labels.value));
    let expendable = job.hosts.iter().filter(|host| host.is_expendable());
    let expendable = Vec::from_iter(expendable.map(|host| host.target.name.clone()));
    hosts.each(|host| {
        let run = RunSpec {
            job: job.name.clone(),
            id: id.clone(),
            started,
            tasks: host.plan.tasks.len(),
            fresh_folder: scripts.is_some(),
            keep: options.keep || job.fleet.keep,
            collect: job.fleet.collect.clone(),
            labels: labels.clone().unwrap_or_default(),
            time_limit: options.time_limit.or(job.fleet.time_limit).and_then(|timer| timer.0),
            grace: job.grace(),
            preparation: host.preparation.clone(),
            ports,
            expendable: expendable.clone(),
        };
        let (target, identity) = (&host.plan.target, found.identity.clone());
        host.workdir = Some(agent::workdir(target.dir.as_ref(), &target.name, &identity.key, &run));
        host.status = None;
        let link = host.link()?;
        link.send(&Request::Stage { job: identity, run, job_file: job.text.clone() })?;
        scripts.iter().try_for_each(|scripts| link.send_archive(|tar| scripts.add_to(tar)))?;
        link.reply().and_then(|reply| host.accept(reply))
    });
    if hosts.are_too_few() {
        return Ok(not_started(&hosts));
    }

    for host in &hosts.all {
        if let Some(failure) = &host.failure {
            warn!("starting without {}: {}", host.name(), failure.summary);
        }
    }

    let watch = Watch::controlling(&hosts, &id);
    hosts.each(|host| {
        host.notes.clear();
        let mut env = job.forwarded.clone();
        env.push((TOKEN_VARIABLE.into(), token.expose().into()));
        let attached = !options.detach;
        let (key, args) = (found.identity.key.clone(), job.node_args(host.plan, &id, ports));
        let start = Request::Start { job: key, id: id.clone(), args, env, attached };
        let until = if attached { Until::End } else { Until::Launch };
        let followed = host.ask(&start).and_then(|()| watch.follow(host, until, None));
        watch.stop_others_if_uninformed(host, &followed);
        followed
    });
    let is_healthy = hosts.deciding(&id).flat_map(|host| &host.status).all(RunStatus::is_healthy);
    if options.detach && !watch.is_stopping() && is_healthy {
        let file = job.flags_to_repeat();
        info!("run {id} is started; follow it with `trainit fleet{file} logs -f`");
        return Ok(0);
    }
    if options.detach {
        hosts.stop(false);
    }
    Ok(collect::conclude(&mut hosts, &id, watch.into_signal()))
}

fn stop_earlier_run(hosts: &mut Hosts) {
    if let Some(earlier) = hosts.statuses().find(|status| status.is_running()) {
        warn!("stopping the earlier run {} of `{}`", earlier.run.id, hosts.job.name);
    }
    let stop = Request::Stop { job: hosts.key.clone(), kill: false };
    hosts.each(|host| match &host.status {
        Some(status) if status.end().is_none() => host.ask(&stop),
        _ => Ok(()),
    });
}

/// Such as `20250131-094500-3fa2`, so that ids sort by time.
fn new_id() -> Result<String> {
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    Ok(format!("{}-{}", time.replace(['-', ':', 'Z'], "").replace('T', "-"), &random_hex()?[..4]))
}
