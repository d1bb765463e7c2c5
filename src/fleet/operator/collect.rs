//! What follows a run: its record, the results row and the clean-up on the hosts. Whichever command
//! first finds a run ended does this, and it is safe to do again.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tracing::{error, info, warn};

use super::hosts::{Host, Hosts};
use super::verdict::{self, root_cause};
use crate::base::error::{Context, Result};
use crate::base::outcome::{Failure, Outcome};
use crate::base::stored;
use crate::base::table::table;
use crate::fleet::console::print;
use crate::fleet::files::{self, Globs};
use crate::fleet::protocol::{FILES_DIR, RECORD_DIR, Request, RunSpec, RunStatus};
use crate::record::{self, Node, Run, results};

/// The record's folder and its nodes; `None` if the run had been collected before.
type Collected = Result<Option<(PathBuf, Vec<Node>)>>;

/// Collects a run that has just ended, reports it and returns its exit code.
pub fn conclude(hosts: &mut Hosts, id: &str, signal: Option<u8>) -> u8 {
    let failure = root_cause(hosts, id, signal);
    let collected = collect(hosts, id, failure.as_ref());
    hosts.report_with(verdict::describe);
    let failed_host = hosts.deciding(id).find_map(|host| host.failure.as_ref());
    let hosts_code = failed_host.map_or(0, Failure::exit_code);
    let record_code = announce(collected);
    say_what_stays(hosts, id);
    let is_reported =
        |it: &Failure| hosts.first_failure().is_some_and(|first| first.host == it.host);
    match &failure {
        Some(failure) if failure.is_stop() => info!("{failure}"),
        Some(failure) if !is_reported(failure) => error!("{failure}"),
        _ => {}
    }
    let run_code = failure.map_or(0, |failure| failure.exit_code());
    [run_code, hosts_code, record_code].into_iter().find(|code| *code != 0).unwrap_or(0)
}

/// Collects the runs that ended while nobody was watching. Returns an exit code.
pub fn unwatched_runs(hosts: &mut Hosts) -> u8 {
    let is_due = |status: &&RunStatus| !status.collected;
    let ids: BTreeSet<_> = hosts.statuses().filter(is_due).map(|s| s.run.id.clone()).collect();
    if hosts.statuses().any(RunStatus::is_running) || hosts.first_failure().is_some() {
        return 0;
    }
    let mut code = 0;
    for id in ids {
        let failure = root_cause(hosts, &id, None);
        code = code.max(announce(collect(hosts, &id, failure.as_ref())));
        say_what_stays(hosts, &id);
    }
    code
}

fn collect(hosts: &mut Hosts, id: &str, failure: Option<&Failure>) -> Collected {
    let job = hosts.job;
    let statuses: Vec<_> = hosts.all.iter().filter_map(|s| s.status_of(id)).cloned().collect();
    let Some(RunStatus { run: spec, .. }) = statuses.iter().find(|status| !status.collected) else {
        return Ok(None);
    };
    // With `--only`, the other hosts' shares would be missing from the row.
    if hosts.all.len() < job.hosts.len() {
        return Ok(None);
    }
    let dir = job.record_of(&spec.job, id);
    let open = fs::create_dir_all(&dir).and_then(|()| File::open(&dir));
    let lock = open.or_infrastructure(format_args!("cannot create {}", dir.display()))?;
    // A `stop` and a `run` may both get here. Where there are no locks, both go ahead.
    let _ = lock.lock();
    let run_file = dir.join(record::RUN_FILE);
    let is_first = !run_file.exists() && statuses.iter().all(|status| !status.collected);

    let key = hosts.key.clone();
    hosts.each(|host| match host.status_of(id) {
        Some(status) if !status.collected => fetch(host, &key, &status.run.clone(), &dir),
        _ => Ok(()),
    });
    let nodes = record::nodes(&dir)?;
    if is_first {
        let lengths = statuses.iter().filter_map(RunStatus::end).map(|end| end.seconds);
        let run = Run {
            id: id.into(),
            job: spec.job.clone(),
            started: spec.started,
            // Each host measures a length, because its clock need not agree with ours.
            ended: spec.started + lengths.fold(0.0, f64::max),
            exit_code: failure.map_or(0, Failure::exit_code),
            failure: failure.cloned(),
            hosts: job.hosts.iter().map(|host| host.target.name.clone()).collect(),
            labels: spec.labels.clone(),
        };
        if let Some(file) = &job.results {
            results::append(file, &run, &nodes, Some(&dir))?;
        }
        stored::write(&run_file, record::VERSION, &run)?;
    }
    if failure.is_none() && hosts.first_failure().is_none() {
        warn_of_unmatched_patterns(spec, &dir);
    }
    // The hosts may remove their copies only now that ours are in place.
    hosts.each(|host| match host.status_of(id) {
        Some(_) => host.ask(&Request::Clean { job: key.clone(), id: id.into() }),
        None => Ok(()),
    });
    Ok(Some((dir, nodes)))
}

fn warn_of_unmatched_patterns(spec: &RunSpec, dir: &Path) {
    let hosts = fs::read_dir(dir.join(FILES_DIR)).into_iter().flatten().flatten();
    let hosts: Vec<_> = hosts.map(|host| host.path()).collect();
    let has_matched = |pattern: &String| {
        let Ok(glob) = Globs::new(&[pattern]) else { return false };
        hosts.iter().any(|host| glob.files_in(host).is_ok_and(|files| !files.is_empty()))
    };
    for pattern in spec.collect.iter().filter(|pattern| !has_matched(pattern)) {
        warn!("no host has `{pattern}` to collect");
    }
}

/// Says where on the hosts the run still has files.
fn say_what_stays(hosts: &Hosts, id: &str) {
    let place = |host: &Host| {
        let folder = match host.status_of(id) {
            Some(RunStatus { kept: Some(kept), .. }) => kept,
            Some(status) if status.collected && status.run.fresh_folder => return None,
            Some(status) => &status.workdir,
            None => host.workdir.as_ref()?,
        };
        Some(format!("{}:{folder}", host.name()))
    };
    let places: Vec<_> = hosts.all.iter().filter_map(place).collect();
    if places.is_empty() {
        return;
    }
    let mut message = format!("files that were not collected stay in {}", places.join(", "));
    if hosts.statuses().any(|status| status.run.id == id && status.kept.is_some()) {
        let flags = hosts.job.flags_to_repeat();
        message += &format!("; `trainit fleet{flags} delete --runs` removes them");
    }
    info!("{message}");
}

/// Prints the figures and where the record is, or why there is none. Returns an exit code.
fn announce(collected: Collected) -> u8 {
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
            let error = error.hint("the hosts keep the run; `trainit fleet stop` collects it");
            error!("{error}");
            return error.exit_code();
        }
    }
    0
}

fn fetch(host: &mut Host, key: &str, run: &RunSpec, dir: &Path) -> Outcome {
    let doing = format!("cannot write to {}", dir.display());
    let received = tempfile::Builder::new().prefix(".trainit").tempdir_in(dir);
    let received = received.or_infrastructure(&doing)?;
    let link = host.link()?;
    link.send(&Request::Collect { job: key.into(), id: run.id.clone() })?;
    link.receive_archive(received.path())?;
    let reply = link.reply()?;
    add_preparation(&received.path().join(RECORD_DIR), run)?;
    let files = dir.join(FILES_DIR).join(host.name());
    merge(&received.path().join(RECORD_DIR), dir)
        .and_then(|()| merge(&received.path().join(FILES_DIR), &files))
        .and_then(|()| if run.fresh_folder { flush(&files) } else { Ok(()) })
        .or_infrastructure(doing)?;
    host.accept(reply)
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
