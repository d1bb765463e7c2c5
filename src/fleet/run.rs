//! `run`: nothing starts until every host is ready, and no host is left running alone.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tracing::{info, warn};

use super::args::RunOptions;
use super::files::{self, Globs};
use super::harvest::{self, Verdict};
use super::identity::{self, Identity};
use super::job::FleetJob;
use super::party::{Party, Seat};
use super::protocol::{Occasion, Request, RunSpec, RunState, Until};
use super::ssh::{Ssh, Visit};
use super::watch::Watch;
use super::{agent, count, prepare, status};
use crate::base::crypto::random_hex;
use crate::base::error::{Context, ErrorKind, Result};
use crate::base::outcome::{Failure, Outcome};
use crate::base::secret::{Secret, TOKEN_VARIABLE};
use crate::node::steps::setup;
use crate::record;

pub fn run(job: &FleetJob, options: &RunOptions, ssh: &Ssh) -> Result<u8, Failure> {
    let scripts = job.scripts.clone().map(|folder| Scripts::list(job, folder)).transpose()?;
    let built = prepare::build(job)?;
    let mut party = Party::connect(ssh, &job.chosen_hosts(), Visit::Create);
    let not_started = |party: &Party| party.report_with(|_| ("ready".into(), "not started".into()));

    let found = identity::find(&mut party, job);
    found.mention_running_namesakes();
    party.ask_for_status();
    if party.first_failure().is_none() {
        stop_earlier_run(&mut party, job);
        if let code @ 1.. = harvest::collect_finished(&mut party, job) {
            return Ok(code);
        }
    }
    if party.first_failure().is_none() {
        prepare::provision(&mut party, job, &found.identity, &built, Occasion::Run);
    }
    if party.first_failure().is_some() {
        return Ok(not_started(&party));
    }

    let ports = job.ports(&found.taken_ports());
    if ports != job.ports(&[]) {
        let (gang, base) = (ports.gang, ports.base);
        info!(
            "another job is running there, so this one has gang port {gang} and base port {base}"
        );
    }
    let (id, started, token) = (new_id()?, record::now(), Secret::new(random_hex()?));
    party.each(|seat| {
        let run = RunSpec {
            job: job.name.clone(),
            id: id.clone(),
            started,
            tasks: seat.host.tasks.len(),
            fresh_folder: scripts.is_some(),
            keep: options.keep || job.fleet.keep,
            collect: job.fleet.collect.clone(),
            labels: crate::base::secret::redact_labels(&job.labels),
            time_limit: options.time_limit.or(job.fleet.time_limit).and_then(|timer| timer.0),
            grace: job.grace,
            preparation: seat.preparation.clone(),
            ports,
        };
        seat.workdir = Some(agent::workdir(&seat.host.target, &found.identity.key, &run));
        stage(seat, run, job, &found.identity, scripts.as_ref())
    });
    if party.first_failure().is_some() {
        return Ok(not_started(&party));
    }

    let watch = Watch::controlling(&party, job, &id);
    party.each(|seat| {
        seat.notes.clear();
        let mut env = job.forwarded.clone();
        env.push((TOKEN_VARIABLE.into(), token.expose().into()));
        let attached = !options.detach;
        let (key, args) = (found.identity.key.clone(), job.node_args(seat.host, &id, ports));
        let start = Request::Start { job: key, id: id.clone(), args, env, attached };
        let until = if attached { Until::End } else { Until::Launch };
        let followed = seat.ask(&start).and_then(|()| watch.follow(seat, until, None));
        watch.stop_others_unless_they_know(seat, &followed);
        followed
    });
    if options.detach && !watch.is_stopping() && party.statuses().all(status::is_healthy) {
        let file = job.flags_to_repeat();
        info!("run {id} is started; follow it with `trainit fleet{file} logs -f`");
        return Ok(0);
    }
    if options.detach {
        party.stop(false);
    }
    Ok(conclude(&mut party, job, &id, watch.into_signal()))
}

/// Collects a run that has ended, reports it and returns its exit code.
pub fn conclude(party: &mut Party, job: &FleetJob, id: &str, signal: Option<u8>) -> u8 {
    let verdict = Verdict::of(party, id, signal);
    let collected = harvest::collect(party, job, id, &verdict);
    let hosts_code = party.report_with(status::describe);
    let record_code = harvest::announce(collected);
    harvest::say_what_stays(party, job, id);
    verdict.announce(party);
    [verdict.exit_code(), hosts_code, record_code].into_iter().find(|code| *code != 0).unwrap_or(0)
}

fn stop_earlier_run(party: &mut Party, job: &FleetJob) {
    if let Some(earlier) = party.statuses().find(|status| status.state == RunState::Running) {
        warn!("stopping the earlier run {} of `{}`", earlier.run.id, job.name);
    }
    let stop = Request::Stop { job: party.job.clone(), kill: false };
    party.each(|seat| match seat.status.as_ref().map(|status| status.state) {
        None | Some(RunState::Ended(_)) => Ok(()),
        Some(_) => seat.ask(&stop),
    });
}

fn stage(
    seat: &mut Seat,
    run: RunSpec,
    job: &FleetJob,
    identity: &Identity,
    scripts: Option<&Scripts>,
) -> Outcome {
    seat.status = None;
    let link = seat.link()?;
    link.send(&Request::Stage { job: identity.clone(), run, job_file: job.text.clone() })?;
    if let Some(Scripts { folder, paths }) = scripts {
        link.send_archive(|tar| {
            paths.iter().try_for_each(|name| {
                let path = folder.join(name);
                // A linked file is code that the job needs; a linked folder is more often data.
                tar.follow_symlinks(path.is_file());
                files::add(tar, &path, name)
            })
        })?;
    }
    let reply = link.reply()?;
    seat.accept(reply)
}

pub struct Scripts {
    pub folder: PathBuf,
    pub paths: Vec<PathBuf>,
}

impl Scripts {
    /// Leaves out what earlier runs have put in the folder, so that it does not grow with each.
    pub fn list(job: &FleetJob, folder: PathBuf) -> Result<Self> {
        let doing = format!("cannot read the script folder {}", folder.display());
        let folder = folder.canonicalize().or_error(ErrorKind::Settings, &doing)?;
        let excluded = Globs::new(&job.fleet.exclude)?;
        let private =
            job.own_files().filter_map(|path| path.canonicalize().ok()).collect::<Vec<_>>();
        let skip = |path: &Path| {
            let name = Path::new(path.file_name().unwrap_or_default());
            setup::is_incidental(name.as_os_str().as_encoded_bytes())
                || excluded.matches(path)
                || excluded.matches(name)
                || private.contains(&folder.join(path))
        };
        let mut paths = files::walk(&folder, skip).or_error(ErrorKind::Settings, doing)?;
        // Sockets and pipes cannot be copied.
        paths.retain(|name| {
            let path = folder.join(name);
            path.is_file() || path.is_dir() || path.is_symlink()
        });
        Ok(Self { folder, paths })
    }

    pub fn summary(&self) -> String {
        let files = self.paths.iter().filter(|name| self.folder.join(name).is_file()).count();
        format!("{} of {}", count(files, "file"), self.folder.display())
    }
}

/// Such as `20250131-094500-3fa2`, so that ids sort by time.
fn new_id() -> Result<String> {
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    Ok(format!("{}-{}", time.replace(['-', ':', 'Z'], "").replace('T', "-"), &random_hex()?[..4]))
}
