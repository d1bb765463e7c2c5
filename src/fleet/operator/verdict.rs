//! How a run stands on each host, and how it ended as a whole.

use signal_hook::consts::SIGTERM;

use super::hosts::{Host, Hosts};
use crate::base::error::Error;
use crate::base::outcome::{Cause, Failure};
use crate::fleet::protocol::{End, EndedBy, RunState, RunStatus};

/// Why the run failed, if it did. `signal` is the one with which the operator stopped it.
/// Of several failures the first in this order wins, because the others usually follow from it.
pub fn root_cause(hosts: &Hosts, id: &str, signal: Option<u8>) -> Option<Failure> {
    let reports = || {
        let reachable = hosts.deciding(id).filter(|host| host.failure.is_none());
        reachable.filter_map(|host| Some((host.name(), host.status_of(id)?)))
    };
    let ended_by = |why| reports().find(|(_, it)| it.end().is_some_and(|end| end.ended_by == why));
    let own = || reports().filter_map(|(host, status)| own_failure(host, status));
    let lost = |host: &str, summary: String| Failure::new(Cause::Lost, summary).on(host);
    let stopped = |signal| Failure::new(Cause::Stopped { signal }, "the job was stopped");

    own()
        .find(|failure| !failure.is_stop() && failure.cause != Cause::Lost)
        .or_else(|| signal.map(stopped))
        .or_else(|| {
            let limit = ended_by(EndedBy::TimeLimit)?.1.run.time_limit?;
            let limit = humantime::format_duration(limit);
            let message = format!("the job reached its time limit of {limit}");
            Some(Error::infrastructure(message).into())
        })
        .or_else(|| {
            let mut failure = hosts.deciding(id).find_map(|host| host.failure.clone())?;
            failure.summary = format!("{}: {}", failure.host.as_ref()?, failure.summary);
            Some(failure)
        })
        .or_else(|| {
            let (host, _) = reports().find(|(_, status)| status.state == RunState::Vanished)?;
            Some(lost(host, format!("the job on {host} was killed, or the host restarted")))
        })
        .or_else(|| {
            let (host, _) = ended_by(EndedBy::LostConnection)?;
            Some(lost(host, format!("{host} lost its connection to the operator")))
        })
        .or_else(|| ended_by(EndedBy::Operator).map(|_| stopped(SIGTERM as u8)))
        .or_else(|| own().next())
}

/// Why a host's share ended badly, unless the fleet ended it.
fn own_failure(host: &str, status: &RunStatus) -> Option<Failure> {
    let is_own = |end: &End| end.ended_by == EndedBy::Itself && !end.exit.is_success();
    let End { exit, .. } = status.end().filter(is_own)?;
    status.nodes.iter().find_map(|node| node.failure.clone()).or_else(|| {
        Some(Failure::new(Cause::Launcher { exit }, format!("trainit on {host} {exit}")).on(host))
    })
}

/// A host's state in a word, and in a sentence.
pub fn describe(host: &Host) -> (String, String) {
    let Some(status) = &host.status else { return ("idle".into(), "no run of this job".into()) };
    let (state, detail) = match status.state {
        RunState::Running => {
            let phases = status.nodes.iter().flat_map(|node| &node.phases);
            let open =
                phases.filter(|phase| phase.ended.is_none()).map(|phase| phase.name.as_str());
            ("running", Vec::from_iter(indexmap::IndexSet::<_>::from_iter(open)).join(", "))
        }
        RunState::Vanished => ("lost", "it was killed, or the host restarted".into()),
        RunState::Ended(end) => match (end.ended_by, own_failure(host.name(), status)) {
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
