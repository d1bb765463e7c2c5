//! What follows a run: one verdict from the hosts' reports, the record, the results row and the
//! clean-up. Whichever command first finds a run ended does this, and it can be done again.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use signal_hook::consts::SIGTERM;
use tracing::{error, info, warn};

use super::agent::{FILES_DIR, RECORD_DIR};
use super::files::Globs;
use super::job::FleetJob;
use super::party::{Party, Seat, unexpected};
use super::protocol::{End, EndedBy, Reply, Request, RunSpec, RunState, RunStatus};
use super::{files, print};
use crate::base::error::{Context, Error, Result};
use crate::base::outcome::{Cause, Failure, Outcome};
use crate::base::stored;
use crate::base::table::table;
use crate::record::{self, Node, Run, results};

/// How a run ended as a whole.
pub struct Verdict(Outcome);

impl Verdict {
    /// The root cause is the earliest in this order; the others are usually its consequences.
    pub fn of(party: &Party, id: &str, signal: Option<u8>) -> Self {
        let reports = || {
            let seats = party.seats.iter().filter(|seat| seat.failure.is_none());
            seats.filter_map(|seat| Some((seat.name(), status_of(seat, id)?)))
        };
        let ended_by = |reason| {
            reports()
                .find(|(_, s)| matches!(s.state, RunState::Ended(end) if end.ended_by == reason))
        };
        let own = || reports().filter_map(|(host, status)| own_failure(host, status));
        let lost = |host: &str, summary: String| Failure::new(Cause::Lost, summary).on(host);
        let stopped = |signal| Failure::new(Cause::Stopped { signal }, "the job was stopped");

        let failure = own()
            .find(|failure| !failure.is_stop() && failure.cause != Cause::Lost)
            .or_else(|| signal.map(stopped))
            .or_else(|| {
                let limit = ended_by(EndedBy::TimeLimit)?.1.run.time_limit?;
                let limit = humantime::format_duration(limit);
                Some(
                    Error::infrastructure(format!("the job reached its time limit of {limit}"))
                        .into(),
                )
            })
            .or_else(|| {
                let mut failure = party.first_failure()?.clone();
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
            .or_else(|| own().next());
        Self(failure.map_or(Ok(()), Err))
    }

    pub fn exit_code(&self) -> u8 {
        self.0.as_ref().map_or_else(Failure::exit_code, |()| 0)
    }

    pub fn announce(&self, party: &Party) {
        let is_told =
            |failure: &Failure| party.first_failure().is_some_and(|f| f.host == failure.host);
        match &self.0 {
            Err(failure) if failure.is_stop() => info!("{failure}"),
            Err(failure) if !is_told(failure) => error!("{failure}"),
            _ => {}
        }
    }
}

/// Why a host's share ended badly, when the fleet did not end it.
pub fn own_failure(host: &str, status: &RunStatus) -> Option<Failure> {
    let RunState::Ended(End { exit, ended_by, .. }) = status.state else { return None };
    let recorded = status.nodes.iter().find_map(|node| node.failure.clone());
    match ended_by {
        _ if exit.is_success() => None,
        EndedBy::Itself => recorded.or_else(|| {
            let summary = format!("trainit on {host} {exit}");
            Some(Failure::new(Cause::Launcher { exit }, summary).on(host))
        }),
        _ => None,
    }
}

fn status_of<'a>(seat: &'a Seat, id: &str) -> Option<&'a RunStatus> {
    seat.status.as_ref().filter(|status| status.run.id == id)
}

/// The record's folder and its nodes; `None` if the run had been collected before.
type Collected = Result<Option<(PathBuf, Vec<Node>)>>;

/// Collects the runs that ended while nobody was watching. Returns an exit code.
pub fn collect_finished(party: &mut Party, job: &FleetJob) -> u8 {
    let is_due = |status: &&RunStatus| !status.collected;
    let ids: BTreeSet<_> = party.statuses().filter(is_due).map(|s| s.run.id.clone()).collect();
    let is_running = party.statuses().any(|status| status.state == RunState::Running);
    if is_running || party.first_failure().is_some() {
        return 0;
    }
    let mut code = 0;
    for id in ids {
        let verdict = Verdict::of(party, &id, None);
        code = code.max(announce(collect(party, job, &id, &verdict)));
        say_what_stays(party, job, &id);
    }
    code
}

pub fn collect(party: &mut Party, job: &FleetJob, id: &str, verdict: &Verdict) -> Collected {
    let statuses: Vec<_> = party.seats.iter().filter_map(|s| status_of(s, id)).cloned().collect();
    let Some(RunStatus { run: spec, .. }) = statuses.iter().find(|status| !status.collected) else {
        return Ok(None);
    };
    // The other hosts' shares would be missing from the row.
    if party.seats.len() < job.hosts.len() {
        return Ok(None);
    }
    let dir = job.record_of(&spec.job, id);
    let open = fs::create_dir_all(&dir).and_then(|()| File::open(&dir));
    let lock = open.or_infrastructure(format_args!("cannot create {}", dir.display()))?;
    // `stop` in one terminal and `run` in another both get here. Without locks, go ahead.
    let _ = lock.lock();
    let run_file = dir.join(record::RUN_FILE);
    let is_first = !run_file.exists() && statuses.iter().all(|status| !status.collected);

    let key = party.job.clone();
    party.each(|seat| match status_of(seat, id) {
        Some(status) if !status.collected => fetch(seat, &key, &status.run.clone(), &dir),
        _ => Ok(()),
    });
    let nodes = record::nodes(&dir)?;
    if is_first {
        let end = |status: &RunStatus| match status.state {
            RunState::Ended(end) => Some(end.seconds),
            _ => None,
        };
        let run = Run {
            id: id.into(),
            job: spec.job.clone(),
            started: spec.started,
            // By each host's own clock, which need not agree with ours.
            ended: spec.started + statuses.iter().filter_map(end).fold(0.0, f64::max),
            exit_code: verdict.exit_code(),
            failure: verdict.0.clone().err(),
            hosts: job.hosts.iter().map(|host| host.target.name.clone()).collect(),
            labels: spec.labels.clone(),
        };
        if let Some(file) = &job.results {
            results::append(file, &run, &nodes, Some(&dir))?;
        }
        stored::write(&run_file, record::VERSION, &run)?;
    }
    if verdict.0.is_ok() && party.first_failure().is_none() {
        warn_of_unmatched_patterns(spec, &dir);
    }
    // Only now do the collected files have a copy here.
    party.each(|seat| match status_of(seat, id) {
        Some(_) => seat.ask(&Request::Clean { job: key.clone(), id: id.into() }),
        None => Ok(()),
    });
    Ok(Some((dir, nodes)))
}

fn warn_of_unmatched_patterns(spec: &RunSpec, dir: &Path) {
    let hosts = fs::read_dir(dir.join(FILES_DIR)).into_iter().flatten().flatten();
    let hosts: Vec<_> = hosts.map(|host| host.path()).collect();
    let has_matched = |pattern: &String| {
        let Ok(glob) = Globs::new(std::slice::from_ref(pattern)) else { return false };
        hosts.iter().any(|host| glob.files_in(host).is_ok_and(|files| !files.is_empty()))
    };
    for pattern in spec.collect.iter().filter(|pattern| !has_matched(pattern)) {
        warn!("no host has `{pattern}` to collect");
    }
}

/// Says where on the hosts the run still has files.
pub fn say_what_stays(party: &Party, job: &FleetJob, id: &str) {
    let place = |seat: &Seat| {
        let folder = match status_of(seat, id) {
            Some(RunStatus { kept: Some(kept), .. }) => kept,
            Some(status) if status.collected && status.run.fresh_folder => return None,
            Some(status) => &status.workdir,
            None => seat.workdir.as_ref()?,
        };
        Some(format!("{}:{folder}", seat.name()))
    };
    let places: Vec<_> = party.seats.iter().filter_map(place).collect();
    if places.is_empty() {
        return;
    }
    let mut message = format!("files that were not collected stay in {}", places.join(", "));
    if party.statuses().any(|status| status.run.id == id && status.kept.is_some()) {
        let flags = job.flags_to_repeat();
        message += &format!("; `trainit fleet{flags} delete --runs` removes them");
    }
    info!("{message}");
}

/// Prints the figures and where the record is, or why there is none. Returns an exit code.
pub fn announce(collected: Collected) -> u8 {
    match collected {
        Ok(None) => {}
        Ok(Some((dir, nodes))) => {
            let totals = results::totals(&nodes);
            let row = |(name, total): (&&str, &results::Total)| {
                let [mean, sum] = [total.mean, total.sum].map(results::figure_text);
                [name.to_string(), total.processes.to_string(), mean, sum]
            };
            if !totals.is_empty() {
                print(&table(["METRIC", "PROCESSES", "MEAN", "SUM"], totals.iter().map(row)));
            }
            info!("the run's record is in {}", dir.display());
        }
        Err(error) => {
            error!(
                "{}",
                error.clone().hint("the hosts keep the run; `trainit fleet stop` collects it")
            );
            return error.exit_code();
        }
    }
    0
}

fn fetch(seat: &mut Seat, key: &str, run: &RunSpec, dir: &Path) -> Outcome {
    let doing = format!("cannot write to {}", dir.display());
    let arrivals = tempfile::Builder::new().prefix(".trainit").tempdir_in(dir);
    let arrivals = arrivals.or_infrastructure(&doing)?;
    let link = seat.link()?;
    match link.ask(&Request::Collect { job: key.into(), id: run.id.clone() })? {
        Reply::Archive => link.receive_archive(arrivals.path())?,
        other => return Err(unexpected(&other)),
    }
    let reply = link.reply()?;
    add_preparation(&arrivals.path().join(RECORD_DIR), run)?;
    let files = dir.join(FILES_DIR).join(seat.name());
    merge(&arrivals.path().join(RECORD_DIR), dir)
        .and_then(|()| merge(&arrivals.path().join(FILES_DIR), &files))
        .and_then(|()| if run.fresh_folder { flush(&files) } else { Ok(()) })
        .or_infrastructure(doing)?;
    seat.accept(reply)
}

/// The host had its data and set-up before its nodes started, so their records lack those phases.
fn add_preparation(dir: &Path, run: &RunSpec) -> Result<()> {
    if run.preparation.is_empty() || dir.is_symlink() || !dir.is_dir() {
        return Ok(());
    }
    for mut node in record::nodes(dir)? {
        let folder = record::node_dir(dir, node.role, node.index);
        node.phases.splice(..0, run.preparation.clone());
        if !folder.is_symlink() {
            stored::write(&folder.join(record::NODE_FILE), node.version(), &node)?;
        }
    }
    Ok(())
}

/// The host is about to remove its copies, so these must outlast a power cut.
fn flush(dir: &Path) -> io::Result<()> {
    if !dir.exists() {
        return Ok(());
    }
    let paths = files::walk(dir, |_| false)?.into_iter().map(|name| dir.join(name));
    for path in paths.chain([dir.to_owned()]) {
        // Not every file system can flush a folder.
        File::open(&path)?
            .sync_all()
            .or_else(|why| if path.is_dir() { Ok(()) } else { Err(why) })?;
    }
    Ok(())
}

/// Moves plain files only, so that a host cannot plant a link here.
fn merge(from: &Path, to: &Path) -> io::Result<()> {
    if from.is_symlink() || !from.is_dir() {
        return Ok(());
    }
    for name in files::walk(from, |_| false)? {
        let (source, dest) = (from.join(&name), to.join(&name));
        if source.symlink_metadata()?.is_file() {
            dest.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::rename(source, dest)?;
        }
    }
    Ok(())
}
