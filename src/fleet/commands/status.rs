//! `status`, `logs` and `stop`: the commands that find a run from a new connection.

use serde_json::json;
use tracing::info;

use crate::base::error::Error;
use crate::base::outcome::Failure;
use crate::base::table::table;
use crate::fleet::console::print;
use crate::fleet::operator::hosts::{Host, Hosts};
use crate::fleet::operator::verdict::{describe, root_cause};
use crate::fleet::operator::watch::{Watch, process_table};
use crate::fleet::operator::{collect, lookup};
use crate::fleet::protocol::Until;
use crate::node::status::CheckpointStatus;
use crate::record;

/// Gets the status of the job's latest run or, if it has none, of an unowned run of its name.
/// Returns whether the run is known to be the job's, and so may be collected.
fn find_run(hosts: &mut Hosts) -> bool {
    let found = lookup::find(hosts);
    found.mention_others(!found.has_run());
    let unowned = found.unowned.as_ref().filter(|_| !found.has_run());
    if let Some(unowned) = unowned {
        hosts.key = unowned.key.clone();
    }
    hosts.ask_for_status();
    unowned.is_none()
}

pub fn status(hosts: &mut Hosts, as_json: bool) -> u8 {
    let (job, is_ours) = (hosts.job, find_run(hosts));
    hosts.explain_failures();
    if as_json {
        let reports: Vec<_> = hosts.all.iter().map(host_json).collect();
        print(&format!("{:#}\n", json!({"version": 1, "job": job.name, "hosts": reports})));
        return hosts.exit_code();
    }
    let row = |host: &Host| {
        let (state, detail) = match &host.failure {
            Some(failure) => ("unreachable".into(), failure.summary.clone()),
            None => describe(host),
        };
        let id = host.status.as_ref().map_or("-", |status| &status.run.id);
        [host.name().into(), id.into(), state, detail]
    };
    print(&table(["HOST", "RUN", "STATE", "DETAIL"], hosts.all.iter().map(row)));
    let latest = hosts.statuses().max_by(|a, b| a.run.started.total_cmp(&b.run.started));
    let of_latest =
        hosts.statuses().filter(|it| latest.is_some_and(|last| last.run.id == it.run.id));
    if let Some(known) = record::latest_checkpoints(of_latest.flat_map(|status| &status.nodes)) {
        let status = CheckpointStatus::new(known.safe.clone(), known.trouble.clone());
        print(&format!("\n{}", status.text()));
    }
    let running = || hosts.statuses().filter(|status| status.is_running());
    if running().next().is_some() {
        print(&format!("\n{}", process_table(running().flat_map(|status| &status.nodes))));
    } else if is_ours && hosts.statuses().any(|status| !status.collected) {
        let flags = job.flags_to_repeat();
        info!("`trainit fleet{flags} logs` shows the output and collects the record");
    }
    hosts.exit_code()
}

pub fn logs(hosts: &mut Hosts, follow: bool, last_lines: Option<usize>) -> Result<u8, Failure> {
    let (job, is_ours) = (hosts.job, find_run(hosts));
    let latest = hosts.statuses().max_by(|a, b| a.run.started.total_cmp(&b.run.started));
    let Some(id) = latest.map(|status| status.run.id.clone()) else {
        hosts.explain_failures();
        return match hosts.exit_code() {
            0 => Err(Error::settings(format!("no host has a run of `{}`", job.name)).into()),
            code => Ok(code),
        };
    };
    let watch = Watch::observing(hosts, &id);
    let until = if follow { Until::End } else { Until::Now };
    hosts.each(|host| match host.status_of(&id) {
        Some(_) => watch.follow(host, until, last_lines),
        _ => Ok(()),
    });
    // A host that we cannot see may still be running, so there is no verdict yet.
    if follow && hosts.deciding(&id).all(|host| host.failure.is_none()) {
        return Ok(match is_ours {
            true => collect::conclude(hosts, &id, None),
            false => root_cause(hosts, &id, None).map_or(0, |failure| failure.exit_code()),
        });
    }
    let record_code = if is_ours { collect::unwatched_runs(hosts) } else { 0 };
    hosts.explain_failures();
    Ok(hosts.exit_code().max(record_code))
}

pub fn stop(hosts: &mut Hosts, kill: bool) -> Result<u8, Failure> {
    let (job, found) = (hosts.job, lookup::find(hosts));
    if found.unowned.as_ref().is_some_and(|run| run.ports.is_some()) && !found.has_run() {
        let message = format!(
            "the `{}` that is running may be another project's: an earlier trainit started it, \
             with another job file or other scripts",
            job.name
        );
        let hint = format!("to stop it all the same, add `--name {}`", job.name);
        return Err(Error::settings(message).hint(hint).into());
    }
    found.mention_others(!found.has_run());
    hosts.stop(kill);
    let record_code = collect::unwatched_runs(hosts);
    Ok(hosts.report_with(describe).max(record_code))
}

fn host_json(host: &Host) -> serde_json::Value {
    if let Some(failure) = &host.failure {
        return json!({"host": host.name(), "state": "unreachable", "detail": failure.summary});
    }
    let ((state, detail), status) = (describe(host), host.status.as_ref());
    let exit_code = status.and_then(|status| Some(status.end()?.exit.code()));
    json!({
        "host": host.name(), "state": state, "detail": detail, "exit_code": exit_code,
        "run": status.map(|status| &status.run.id),
        "kept": status.and_then(|status| status.kept.as_ref()),
        "nodes": status.map_or(&[][..], |status| &status.nodes),
    })
}
