//! `status`, `logs` and `stop`: the commands that find a run from a new connection.

use serde_json::json;
use tracing::info;

use super::harvest::{self, Verdict, own_failure};
use super::job::FleetJob;
use super::party::{Party, Seat};
use super::protocol::{EndedBy, RunState, RunStatus, Until};
use super::watch::Watch;
use super::{identity, print, run};
use crate::base::error::Error;
use crate::base::outcome::Failure;
use crate::base::table::table;
use crate::base::words::shell_line;
use crate::record::Node;

/// Gets the status of the job's latest run. A job with none is shown a run of its name that may
/// be anybody's. Returns whether the run is known to be the job's, and so may be collected.
fn look(party: &mut Party, job: &FleetJob) -> bool {
    let found = identity::find(party, job);
    found.mention_namesakes();
    let doubtful = found.doubtful.as_ref().filter(|_| !found.has_run());
    if let Some(doubtful) = doubtful {
        party.job = doubtful.key.clone();
    }
    party.ask_for_status();
    doubtful.is_none()
}

pub fn status(party: &mut Party, job: &FleetJob, as_json: bool) -> u8 {
    let is_ours = look(party, job);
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
    } else if is_ours && party.statuses().any(|status| !status.collected) {
        info!(
            "`trainit fleet{} logs` shows the output and collects the record",
            job.flags_to_repeat()
        );
    }
    party.exit_code()
}

pub fn logs(
    party: &mut Party,
    job: &FleetJob,
    follow: bool,
    last_lines: Option<usize>,
) -> Result<u8, Failure> {
    let is_ours = look(party, job);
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
        return Ok(match is_ours {
            true => run::conclude(party, job, &id, None),
            false => Verdict::of(party, &id, None).exit_code(),
        });
    }
    let record_code = if is_ours { harvest::collect_finished(party, job) } else { 0 };
    party.explain_failures();
    Ok(party.exit_code().max(record_code))
}

pub fn stop(party: &mut Party, job: &FleetJob, kill: bool) -> Result<u8, Failure> {
    let found = identity::find(party, job);
    if found.doubtful.as_ref().is_some_and(|run| run.ports.is_some()) && !found.has_run() {
        let message = format!(
            "the `{}` that is running may be another project's: an earlier trainit started it, \
             with another job file or other scripts",
            job.name
        );
        let hint = format!("to stop it all the same, add `--name {}`", job.name);
        return Err(Error::settings(message).hint(hint).into());
    }
    found.mention_namesakes();
    party.stop(kill);
    let record_code = harvest::collect_finished(party, job);
    Ok(party.report_with(describe).max(record_code))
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
    let kept = status.kept.iter().map(|folder| format!("kept {folder}"));
    (state.into(), Vec::from_iter([detail].into_iter().chain(kept)).join("; "))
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
        "kept": status.and_then(|status| status.kept.as_ref()),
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
