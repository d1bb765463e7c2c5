//! `status`, `logs` and `stop`: the commands that find a run from a new connection.

use serde_json::json;
use tracing::info;

use super::harvest::{self, own_failure};
use super::job::FleetJob;
use super::party::{Party, Seat};
use super::protocol::{EndedBy, Request, RunState, RunStatus, Until};
use super::watch::Watch;
use super::{print, run};
use crate::error::Error;
use crate::outcome::Failure;
use crate::record::Node;
use crate::table::table;
use crate::words::shell_line;

pub fn status(party: &mut Party, job: &FleetJob, as_json: bool) -> u8 {
    party.ask_for_status(&job.name);
    party.explain_failures();
    if as_json {
        let hosts: Vec<_> = party.seats.iter().map(host_json).collect();
        print(&format!("{:#}\n", json!({"version": 1, "job": job.name, "hosts": hosts})));
        return party.exit_code();
    }
    let row = |seat: &Seat| {
        let (state, detail) = match &seat.failure {
            Some(failure) => ("unreachable".into(), failure.summary.clone()),
            None => describe(seat),
        };
        let id = seat.status.as_ref().map_or("-", |status| &status.run.id);
        [seat.name().into(), id.into(), state, detail]
    };
    print(&table(["HOST", "RUN", "STATE", "DETAIL"], party.seats.iter().map(row)));
    let running = || party.statuses().filter(|status| status.state == RunState::Running);
    if running().next().is_some() {
        print(&format!("\n{}", process_table(running().flat_map(|status| &status.nodes))));
    } else if party.statuses().any(|status| !status.collected) {
        info!("`trainit fleet{} logs` shows the output and collects the record", job.file_flag());
    }
    party.exit_code()
}

pub fn logs(
    party: &mut Party,
    job: &FleetJob,
    follow: bool,
    last_lines: Option<usize>,
) -> Result<u8, Failure> {
    party.ask_for_status(&job.name);
    let latest = party.statuses().max_by(|a, b| a.run.started.total_cmp(&b.run.started));
    let Some(id) = latest.map(|status| status.run.id.clone()) else {
        party.explain_failures();
        return match party.exit_code() {
            0 => Err(Error::settings(format!("no host has a run of `{}`", job.name)).into()),
            code => Ok(code),
        };
    };
    let (watch, until) =
        (Watch::looking(party, job, &id), if follow { Until::End } else { Until::Now });
    party.each(|seat| match &seat.status {
        Some(status) if status.run.id == id => watch.follow(seat, until, last_lines),
        _ => Ok(()),
    });
    // A host that we cannot see may still be running, so there is no verdict yet.
    if follow && party.first_failure().is_none() {
        return Ok(run::conclude(party, job, &id, None));
    }
    let record_code = harvest::collect_finished(party, job);
    party.explain_failures();
    Ok(party.exit_code().max(record_code))
}

pub fn stop(party: &mut Party, job: &FleetJob, kill: bool) -> u8 {
    party.each(|seat| seat.ask(&Request::Stop { job: job.name.clone(), kill }));
    let record_code = harvest::collect_finished(party, job);
    party.report_with(describe).max(record_code)
}

pub fn is_healthy(status: &RunStatus) -> bool {
    match status.state {
        RunState::Running => true,
        RunState::Ended(end) => end.exit.is_success(),
        RunState::Vanished => false,
    }
}

/// A host's state in a word, and in a sentence.
pub fn describe(seat: &Seat) -> (String, String) {
    let Some(status) = &seat.status else { return ("idle".into(), "no run of this job".into()) };
    let (state, detail) = match status.state {
        RunState::Running => {
            let phases = status.nodes.iter().flat_map(|node| &node.phases);
            let open =
                phases.filter(|phase| phase.ended.is_none()).map(|phase| phase.name.as_str());
            ("running", Vec::from_iter(indexmap::IndexSet::<_>::from_iter(open)).join(", "))
        }
        RunState::Vanished => ("lost", "it was killed, or the host restarted".into()),
        RunState::Ended(end) => match (end.ended_by, own_failure(seat.name(), status)) {
            (EndedBy::Itself, None) => ("succeeded", format!("ran for {:.1}s", end.seconds)),
            (EndedBy::Itself, Some(why)) if why.is_stop() => ("stopped", why.summary),
            (EndedBy::Itself, Some(why)) => ("failed", why.summary),
            (EndedBy::Operator, _) => ("stopped", "on request".into()),
            (EndedBy::TimeLimit, _) => ("stopped", "at the time limit".into()),
            (EndedBy::LostConnection, _) => ("stopped", "its connection was lost".into()),
        },
    };
    (state.into(), [&[detail], &seat.notes[..]].concat().join("; "))
}

fn host_json(seat: &Seat) -> serde_json::Value {
    if let Some(failure) = &seat.failure {
        return json!({"host": seat.name(), "state": "unreachable", "detail": failure.summary});
    }
    let ((state, detail), status) = (describe(seat), seat.status.as_ref());
    let exit_code = status.and_then(|status| match status.state {
        RunState::Ended(end) => Some(end.exit.code()),
        _ => None,
    });
    json!({
        "host": seat.name(), "state": state, "detail": detail, "exit_code": exit_code,
        "run": status.map(|status| &status.run.id),
        "nodes": status.map_or(&[][..], |status| &status.nodes),
    })
}

/// The processes of each node's latest attempt.
pub fn process_table<'a>(nodes: impl Iterator<Item = &'a Node>) -> String {
    let rows = nodes.flat_map(|node| {
        let latest = node.processes.last().map(|process| process.attempt);
        node.processes.iter().filter(move |p| Some(p.attempt) == latest).map(|process| {
            let pid = process.pid.to_string();
            let command = shell_line(&process.argv);
            [node.host.clone(), node.role.to_string(), node.index.to_string(), pid, command]
        })
    });
    table(["HOST", "ROLE", "INDEX", "PID", "COMMAND"], rows)
}
