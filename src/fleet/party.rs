//! The hosts of one command: each step runs on all of them at once, and a host that fails sits
//! out the later steps.

use std::time::{Duration, Instant};

use indexmap::IndexMap;
use tracing::error;

use super::job::Host;
use super::print;
use super::protocol::{Reply, Request, RunStatus};
use super::ssh::{Link, Ssh, Visit};
use crate::base::error::Error;
use crate::base::outcome::{Failure, Outcome};
use crate::base::table::table;
use crate::record::Phase;

pub struct Party<'a> {
    pub seats: Vec<Seat<'a>>,
    /// The key of the job that the command is about, once `identity::find` has found it.
    pub job: String,
}

pub struct Seat<'a> {
    pub host: &'a Host,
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

impl<'a> Party<'a> {
    pub fn connect(ssh: &Ssh, hosts: &[&'a Host], visit: Visit) -> Self {
        let seat = |&host| Seat {
            host,
            link: None,
            failure: None,
            notes: Vec::new(),
            status: None,
            workdir: None,
            preparation: Vec::new(),
            busy: Duration::ZERO,
        };
        let mut party = Self { seats: hosts.iter().map(seat).collect(), job: String::new() };
        party.on(
            |_| true,
            |seat| {
                seat.link = ssh.connect(&seat.host.target, visit)?;
                Ok(())
            },
        );
        party
    }

    /// Runs the step on every host that is connected and has not failed.
    pub fn each(&mut self, step: impl Fn(&mut Seat) -> Outcome + Sync) {
        self.on(Seat::is_well, step);
    }

    fn on(
        &mut self,
        chosen: impl Fn(&Seat<'a>) -> bool,
        step: impl Fn(&mut Seat) -> Outcome + Sync,
    ) {
        std::thread::scope(|scope| {
            for seat in self.seats.iter_mut().filter(|seat| chosen(seat)) {
                scope.spawn(|| {
                    let start = Instant::now();
                    seat.failure = step(seat).err().map(|failure| failure.on(seat.name()));
                    seat.busy += start.elapsed();
                });
            }
        });
    }

    pub fn ask_for_status(&mut self) {
        let request = Request::Status { job: self.job.clone() };
        self.each(|seat| seat.ask(&request));
    }

    pub fn stop(&mut self, kill: bool) {
        let request = Request::Stop { job: self.job.clone(), kill };
        self.each(|seat| seat.ask(&request));
    }

    pub fn statuses(&self) -> impl Iterator<Item = &RunStatus> {
        self.seats.iter().filter_map(|seat| seat.status.as_ref())
    }

    pub fn first_failure(&self) -> Option<&Failure> {
        self.seats.iter().find_map(|seat| seat.failure.as_ref())
    }

    /// Prints what happened on each host, and returns the exit code. `idle` describes a host on
    /// which nothing had to be done.
    pub fn report(&self, idle: &str) -> u8 {
        self.report_with(|seat| match &seat.notes[..] {
            [] => ("unchanged".into(), idle.into()),
            notes => ("changed".into(), notes.join(", ")),
        })
    }

    /// `describe` gives the result and the details of a host that has not failed.
    pub fn report_with(&self, describe: impl Fn(&Seat) -> (String, String)) -> u8 {
        self.explain_failures();
        let row = |seat: &Seat| {
            let (result, detail) = match &seat.failure {
                Some(failure) => ("failed".into(), failure.summary.clone()),
                None => describe(seat),
            };
            [seat.name().into(), result, format!("{:.1}s", seat.busy.as_secs_f64()), detail]
        };
        print(&table(["HOST", "RESULT", "TIME", "DETAIL"], self.seats.iter().map(row)));
        self.exit_code()
    }

    /// Hosts that failed in the same way share one message.
    pub fn explain_failures(&self) {
        let mut groups: IndexMap<&str, (Vec<&str>, &Failure)> = IndexMap::new();
        for seat in &self.seats {
            if let Some(failure) = &seat.failure {
                let group = groups.entry(&failure.summary).or_insert((Vec::new(), failure));
                group.0.push(seat.name());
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

impl Seat<'_> {
    pub fn name(&self) -> &str {
        &self.host.target.name
    }

    pub fn is_well(&self) -> bool {
        self.link.is_some() && self.failure.is_none()
    }

    pub fn link(&mut self) -> Result<&mut Link, Failure> {
        self.link.as_mut().ok_or_else(|| Error::infrastructure("the host is not connected").into())
    }

    pub fn ask(&mut self, request: &Request) -> Outcome {
        let reply = self.link()?.ask(request)?;
        self.accept(reply)
    }

    /// Takes in the last reply to a request.
    pub fn accept(&mut self, reply: Reply) -> Outcome {
        match reply {
            Reply::Done => {}
            Reply::Changes(changes) => self.notes.extend(changes),
            Reply::Provisioned { changes, phases } => {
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
