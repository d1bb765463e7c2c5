//! The hosts of one command. Each step runs on all of them at once, and a host that fails is left
//! out of the later steps.

use std::time::{Duration, Instant};

use indexmap::IndexMap;
use tracing::error;

use super::host_plan::HostPlan;
use super::job::FleetJob;
use crate::base::error::Error;
use crate::base::outcome::{Failure, Outcome};
use crate::base::table::table;
use crate::fleet::console::print;
use crate::fleet::protocol::{Reply, Request, RunStatus};
use crate::fleet::ssh::{Link, Ssh, Visit};
use crate::record::Phase;

pub struct Hosts<'a> {
    pub job: &'a FleetJob,
    /// The job's key on the hosts, once `lookup::find` has found it.
    pub key: String,
    pub all: Vec<Host<'a>>,
}

pub struct Host<'a> {
    pub plan: &'a HostPlan,
    /// `None` after a failed login, and where the fleet has no folder.
    pub link: Option<Link>,
    pub failure: Option<Failure>,
    /// What has changed on the host.
    pub notes: Vec<String>,
    /// The job's latest run there, as last reported.
    pub status: Option<RunStatus>,
    /// Where this command has put a run, for a host that is lost before it reports.
    pub workdir: Option<String>,
    /// When it staged data and ran set-up steps, by its own clock.
    pub preparation: Vec<Phase>,
    busy: Duration,
}

impl<'a> Hosts<'a> {
    pub fn connect(ssh: &Ssh, job: &'a FleetJob, visit: Visit) -> Self {
        let host = |plan| {
            let (link, failure, notes, status, workdir, preparation, busy) = Default::default();
            Host { plan, link, failure, notes, status, workdir, preparation, busy }
        };
        let mut all: Vec<_> = job.chosen_hosts().map(host).collect();
        in_parallel(all.iter_mut(), |host| {
            host.link = ssh.connect(&host.plan.target, visit)?;
            Ok(())
        });
        Self { job, key: String::new(), all }
    }

    /// Runs the step on every connected host that has not failed, and returns what succeeded.
    pub fn each<T: Send>(
        &mut self,
        step: impl Fn(&mut Host) -> Result<T, Failure> + Sync,
    ) -> Vec<T> {
        let is_usable = |host: &&mut Host| host.link.is_some() && host.failure.is_none();
        in_parallel(self.all.iter_mut().filter(is_usable), step)
    }

    pub fn ask_for_status(&mut self) {
        let request = Request::Status { job: self.key.clone() };
        self.each(|host| host.ask(&request));
    }

    pub fn stop(&mut self, kill: bool) {
        let request = Request::Stop { job: self.key.clone(), kill };
        self.each(|host| host.ask(&request));
    }

    pub fn statuses(&self) -> impl Iterator<Item = &RunStatus> {
        self.all.iter().filter_map(|host| host.status.as_ref())
    }

    pub fn first_failure(&self) -> Option<&Failure> {
        self.all.iter().find_map(|host| host.failure.as_ref())
    }

    /// Whether a run cannot start with the hosts that have not failed.
    pub fn are_too_few(&self) -> bool {
        let (failed, well): (Vec<_>, Vec<_>) = self.all.iter().partition(|it| it.failure.is_some());
        let tasks = || well.iter().flat_map(|host| &host.plan.tasks);
        let least = tasks().find_map(|task| task.cluster.elastic).map_or(0, |size| size.min);
        failed.iter().any(|host| !host.plan.is_expendable())
            || tasks().filter(|task| task.me().role.trains()).count() < least as usize
    }

    /// Those whose failure is the failure of the run `id`. An elastic job outlives the others.
    pub fn deciding(&self, id: &str) -> impl Iterator<Item = &Host<'a>> {
        let run = self.all.iter().find_map(|host| host.status_of(id)).map(|status| &status.run);
        let is_expendable = move |host: &Host| {
            run.is_some_and(|run| run.expendable.iter().any(|it| it == host.name()))
        };
        self.all.iter().filter(move |host| !is_expendable(host))
    }

    /// Prints what happened on each host, and returns the exit code. `idle` describes a host on
    /// which nothing had to be done.
    pub fn report(&self, idle: &str) -> u8 {
        self.report_with(|host| match &host.notes[..] {
            [] => ("unchanged".into(), idle.into()),
            notes => ("changed".into(), notes.join(", ")),
        })
    }

    /// `describe` gives the result and the details of a host that has not failed.
    pub fn report_with(&self, describe: impl Fn(&Host) -> (String, String)) -> u8 {
        self.explain_failures();
        let row = |host: &Host| {
            let (result, detail) = match &host.failure {
                Some(failure) => ("failed".into(), failure.summary.clone()),
                None => describe(host),
            };
            [host.name().into(), result, format!("{:.1}s", host.busy.as_secs_f64()), detail]
        };
        print(&table(["HOST", "RESULT", "TIME", "DETAIL"], self.all.iter().map(row)));
        self.exit_code()
    }

    /// Hosts that failed in the same way share one message.
    pub fn explain_failures(&self) {
        let mut groups: IndexMap<&str, (Vec<&str>, &Failure)> = IndexMap::new();
        for host in &self.all {
            if let Some(failure) = &host.failure {
                let group = groups.entry(&failure.summary).or_insert((Vec::new(), failure));
                group.0.push(host.name());
            }
        }
        for (hosts, failure) in groups.values() {
            error!("{}: {failure}", hosts.join(", "));
        }
    }

    pub fn exit_code(&self) -> u8 {
        self.first_failure().map_or(0, Failure::exit_code)
    }
}

fn in_parallel<'a, 'plan: 'a, T: Send>(
    hosts: impl Iterator<Item = &'a mut Host<'plan>>,
    step: impl Fn(&mut Host) -> Result<T, Failure> + Sync,
) -> Vec<T> {
    let timed = |host: &mut Host| {
        let start = Instant::now();
        let result = step(host);
        host.busy += start.elapsed();
        result.map_err(|failure| host.failure = Some(failure.on(host.name()))).ok()
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = hosts.map(|host| scope.spawn(|| timed(host))).collect();
        threads.into_iter().filter_map(|thread| thread.join().expect("a step panicked")).collect()
    })
}

impl Host<'_> {
    pub fn name(&self) -> &str {
        &self.plan.target.name
    }

    /// Its status, if that is of the run `id`.
    pub fn status_of(&self, id: &str) -> Option<&RunStatus> {
        self.status.as_ref().filter(|status| status.run.id == id)
    }

    pub fn link(&mut self) -> Result<&mut Link, Failure> {
        self.link.as_mut().ok_or_else(|| Error::infrastructure("the host is not connected").into())
    }

    pub fn ask(&mut self, request: &Request) -> Outcome {
        let reply = self.link()?.ask(request)?;
        self.accept(reply)
    }

    /// Notes what the final reply to a request says.
    pub fn accept(&mut self, reply: Reply) -> Outcome {
        match reply {
            Reply::Done => {}
            Reply::Changes(changes, phases) => {
                self.notes.extend(changes);
                self.preparation = phases;
            }
            Reply::Status(status) => self.status = status.map(|status| *status),
            other => return Err(unexpected(&other)),
        }
        Ok(())
    }
}

pub fn unexpected(reply: &Reply) -> Failure {
    Error::infrastructure(format!("the host gave an unexpected reply: {reply:?}")).into()
}
