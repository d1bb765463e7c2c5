//! The event loop of one node: carries out the gang's orders and reports back what happens.

use std::future::pending;
use std::rc::Rc;
use std::time::{Instant, SystemTime};

use futures::FutureExt;
use futures::future::{Fuse, LocalBoxFuture};
use nix::sys::signal::Signal;
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::hooks::Hooks;
use super::launcher::{self, Launch, Tools, Workload};
use super::prepare::Preparation;
use super::process::environment::Environment;
use super::process::evidence;
use super::process::spawn::Spawner;
use super::process::stop::{Halt, Tree};
use super::signals::{Meaning, Situation, meaning};
use super::status::{self, Board};
use super::timeline::{Phase, Timeline};
use super::wind_up::{FirstLaunch, Pressure, WindUp, WoundUp};
use super::{ending, joining};
use crate::base::error::{Error, Result};
use crate::base::outcome::{Cause, Failure, Outcome};
use crate::data::{Mail, Party};
use crate::gang::{self, Attendee, Gang, Login, News, Order, Report, Uploaders};
use crate::job::plan::{Attempt, Job};
use crate::job::settings::Launcher;
use crate::node::logs::{self, Patience};
use crate::node::telemetry::Monitor;
use crate::os::init::{Received, Relay};

/// The one slow thing that the node is doing, besides running ranks.
type Chore = Fuse<LocalBoxFuture<'static, Done>>;

enum Done {
    Prepared(Box<Result<(Job, Login), Failure>>),
    Drained,
    WoundUp(Box<WoundUp>),
}

struct Node {
    job: Rc<Job>,
    hooks: Rc<dyn Hooks>,
    spawner: Rc<Spawner>,
    tools: Rc<Tools>,
    timeline: Rc<Timeline>,
    gang: Gang,
    chore: Chore,
    workload: Option<Workload>,
    board: Rc<Board>,
    /// The first stop signal from outside.
    stop: Option<Received>,
    pressure: Rc<Pressure>,
    /// What ended the latest attempt.
    setback: Option<Failure>,
    /// A lone command's own result, which outranks the stop that it answered.
    lone_outcome: Option<Outcome>,
    first_launch: Option<FirstLaunch>,
    /// The upload's end of the two channels below, until it starts.
    party: Option<Party>,
    notes_in: mpsc::UnboundedSender<Mail>,
    notes_out: mpsc::UnboundedReceiver<(usize, String)>,
}

pub async fn run(mut job: Job, hooks: Rc<dyn Hooks>, relay: &Relay) -> u8 {
    let monitor = Monitor::start(&mut job);
    let (job, timeline) = (Rc::new(job), Rc::new(Timeline::new(monitor.clone())));
    let (reporter, mut reports) = mpsc::unbounded_channel();
    let mut node =
        Node::start(job.clone(), hooks.clone(), timeline.clone(), monitor.clone(), relay, reporter);
    let outcome = match &mut node {
        Ok(node) => node.serve(relay, &mut reports).await,
        Err(error) => Err(error.clone().into()),
    };
    timeline.close();
    let ending = ending::announce(&job, &*hooks, monitor.as_ref(), &outcome, &timeline);
    let was_stopped = super::heeding_stops(relay, ending).await;
    if let Ok(node) = &mut node {
        node.linger(&outcome, relay, was_stopped).await;
    }
    outcome.map_or_else(|failure| failure.exit_code(), |()| 0)
}

impl Node {
    fn start(
        job: Rc<Job>,
        hooks: Rc<dyn Hooks>,
        timeline: Rc<Timeline>,
        monitor: Option<Monitor>,
        relay: &Relay,
        reports: mpsc::UnboundedSender<Report>,
    ) -> Result<Self> {
        let rules = joining::rules(&job);
        joining::introduce(&job, &rules);
        let label = match job.gang.is_some() && job.cluster.members[job.cluster.me].host.is_some() {
            true => rules.label(job.cluster.me),
            false => job.node_name.clone(),
        };
        let spares_relays = job.launcher != Launcher::Process;
        let spawner = Rc::new(Spawner::new(
            job.clone(),
            label,
            Rc::new(Tree::new(relay.family.clone(), spares_relays)),
            monitor,
        ));
        let tools = Rc::new(Tools::new(&job));
        let board = Board {
            timeline: timeline.clone(),
            spawner: spawner.clone(),
            attempt: None.into(),
            failure: None.into(),
        };
        let board = Rc::new(board);
        let gang = joining::join(&job, rules, &tools, &board)?;
        tokio::task::spawn_local(status::serve(job.clone(), board.clone(), gang.roll_call()));
        let preparation = Preparation {
            job: (*job).clone(),
            hooks: hooks.clone(),
            spawner: spawner.clone(),
            tools: tools.clone(),
            timeline: timeline.clone(),
            reports,
        };
        let ((post, notes_out), (notes_in, mail)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        Ok(Self {
            chore: chore(preparation.run().map(|result| Done::Prepared(Box::new(result)))),
            job,
            hooks,
            spawner,
            tools,
            timeline,
            gang,
            workload: None,
            board,
            stop: None,
            pressure: Rc::default(),
            setback: None,
            lone_outcome: None,
            first_launch: None,
            party: Some(Party::new(post, mail)),
            notes_in,
            notes_out,
        })
    }

    async fn serve(
        &mut self,
        relay: &Relay,
        reports: &mut mpsc::UnboundedReceiver<Report>,
    ) -> Outcome {
        loop {
            let workload = async {
                match &mut self.workload {
                    Some(workload) => workload.next().await,
                    None => pending().await,
                }
            };
            // Signals come first, so that a job that was stopped starts nothing and blames no rank.
            tokio::select! {
                biased;
                received = relay.next() => match received {
                    Some(received) => self.receive(received),
                    None => return Err(self.abandon()),
                },
                news = self.gang.next() => match news {
                    News::Order(Order::Exit(outcome)) => return self.conclude(outcome),
                    News::Order(order) => self.obey(order),
                    News::Shell(stream) => self.workload.iter().zip([*stream]).for_each(|(w, s)| w.serve_shell(s)),
                },
                Some(event) = workload => match event {
                    launcher::Event::Finished => self.report(Report::Finished),
                    launcher::Event::Failed(failure) => self.report(Report::Failed(failure)),
                    launcher::Event::WantsShell { seat, agent } => self.join_to_shell(seat, agent),
                },
                Some((to, text)) = self.notes_out.recv() => self.report(Report::Note { to, text }),
                done = &mut self.chore => self.finish_chore(done),
                Some(report) = reports.recv() => self.report(report),
            }
        }
    }

    /// An error reads the same on every node, so it has to name this one.
    fn report(&mut self, report: Report) {
        let place = |failure: Failure| match failure.host {
            None if self.job.gang.is_some() => {
                let summary = format!("on {}: {}", self.spawner.label, failure.summary);
                Failure { summary, ..failure }.on(&self.spawner.label)
            }
            _ => failure,
        };
        let report = match report {
            Report::Failed(failure) => Report::Failed(place(failure)),
            Report::WoundUp(result) => Report::WoundUp(result.map_err(place)),
            other => other,
        };
        self.gang.report(report);
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Launch { attempt, attendees } => {
                if let Err(error) = self.launch(attempt, attendees) {
                    self.report(Report::Failed(error.into()));
                }
            }
            Order::Halt { signal, because } => self.halt(signal, because),
            Order::Kill => {
                tracing::warn!("the grace period is over; killing what is left");
                self.spawner.tree.kill();
            }
            Order::Warn { signal } => {
                let signal = Signal::try_from(i32::from(signal)).unwrap_or(Signal::SIGUSR1);
                if !self.spawner.tree.warn(signal) && self.job.procs > 0 {
                    tracing::warn!("{signal} was not passed on, as no process here handles it");
                }
            }
            Order::Reset { attempt } => {
                let cause = self
                    .setback
                    .take()
                    .map(|failure| format!(" after: {failure}"))
                    .unwrap_or_default();
                tracing::warn!("restart {attempt} of {}{cause}", self.job.limits.max_restarts);
                self.spawner.tree.clear();
                self.workload = None;
                logs::set_patience(Patience::Running);
                self.timeline.enter(Phase::Waiting);
            }
            Order::WindUp { succeeded, uploaders } => self.wind_up(succeeded, uploaders),
            // Nobody listens once the upload is over.
            Order::Note { from, text } => drop(self.notes_in.send(Mail::Piece { from, text })),
            Order::Left { seat } => drop(self.notes_in.send(Mail::Left(seat))),
            Order::Say(news) => tracing::info!("{news}"),
            Order::Exit(_) => {}
        }
    }

    fn launch(&mut self, number: u32, attendees: Vec<Attendee>) -> Result<()> {
        let job = self.job.clone();
        let roster = joining::roster(&job, &attendees);
        let attempt = Attempt {
            number,
            interface: joining::interface(&job, &roster, self.gang.own_address()),
            run_dir: self.tools.run_dir().ok().map(|run_dir| run_dir.path().to_owned()),
            heartbeat_file: self.tools.rank_files().ok().map(|files| files.heartbeat.clone()),
            error_dir: self.tools.rank_files().ok().map(|files| files.errors.clone()),
        };
        if job.gang.is_some() {
            let ranks: u32 = roster.peers.iter().map(|peer| peer.procs).sum();
            tracing::info!("all {} nodes are ready; starting {ranks} ranks", attendees.len());
        }
        self.timeline.enter(Phase::Training);
        self.first_launch.get_or_insert(FirstLaunch { attempt: number, at: SystemTime::now() });
        self.board.attempt.set(Some((number, Instant::now())));
        self.spawner.monitor.iter().for_each(|monitor| monitor.launching(number));
        let (spawner, tools) = (self.spawner.clone(), self.tools.clone());
        self.workload =
            Some(Workload::start(Launch { job, spawner, tools, roster, attempt, attendees })?);
        self.spawner.monitor.iter().for_each(Monitor::launched);
        Ok(())
    }

    fn halt(&mut self, signal: u8, because: Option<Failure>) {
        let is_stop = because.as_ref().is_some_and(Failure::is_stop);
        let stalled = because.as_ref().is_some_and(|failure| failure.cause == Cause::Stalled);
        let has_commands =
            self.workload.as_ref().is_none_or(|workload| workload.begin_halt(because.is_none()));
        if let Some(failure) = &because {
            logs::set_patience(if is_stop { Patience::Stopped } else { Patience::Failed });
            self.timeline.enter(Phase::Stopping);
            if !self.job.is_lone() {
                tracing::info!("stopping: {}", failure.summary);
            }
        }
        self.setback = because;
        let limits = &self.job.limits;
        let halt = Halt {
            grace: match is_stop && self.workload.is_some() {
                true => limits.stop_grace,
                false => Some(limits.failure_grace),
            },
            signal: Signal::try_from(i32::from(signal)).unwrap_or(Signal::SIGTERM),
            only_leftovers: !has_commands && !is_stop,
            typed: is_stop
                && self.job.is_lone()
                && self.stop.is_some_and(|received| received.typed),
        };
        let (tree, job) = (self.spawner.tree.clone(), self.job.clone());
        // This drops a preparation that is still under way.
        self.chore = chore(async move {
            if stalled {
                evidence::log(&tree, &Environment::inherited(&job.facts)).await;
            }
            tree.halt(halt).await;
            Done::Drained
        });
    }

    fn wind_up(&mut self, succeeded: bool, Uploaders { seats, all_here }: Uploaders) {
        let cluster = &self.job.cluster;
        let party = self.party.take().map(|party| match self.job.gang {
            Some(_) => party.meets(cluster.me, cluster.hub, seats, all_here),
            None => party,
        });
        let wind_up = WindUp {
            job: self.job.clone(),
            hooks: self.hooks.clone(),
            tree: self.spawner.tree.clone(),
            timeline: self.timeline.clone(),
            pressure: self.pressure.clone(),
            workload: self.workload.take(),
            first_launch: self.first_launch,
            succeeded,
            party,
        };
        self.chore = chore(wind_up.run().map(|wound_up| Done::WoundUp(Box::new(wound_up))));
    }

    fn finish_chore(&mut self, done: Done) {
        match done {
            Done::Prepared(result) => match *result {
                Ok((job, login)) => {
                    self.job = Rc::new(job);
                    self.timeline.enter(Phase::Waiting);
                    self.report(Report::Prepared(login));
                }
                Err(failure) => self.report(Report::Failed(failure)),
            },
            Done::Drained => self.report(Report::Drained),
            Done::WoundUp(wound_up) => {
                let WoundUp { result, lone } = *wound_up;
                // The upload's last words go before the news that it has ended.
                while let Ok((to, text)) = self.notes_out.try_recv() {
                    self.report(Report::Note { to, text });
                }
                if let (Err(failure), Some(_)) = (&result, &self.setback) {
                    // The job's outcome is already the earlier failure.
                    tracing::error!("{failure}");
                }
                self.lone_outcome = lone.map(|own| own.and(result.clone()));
                self.report(Report::WoundUp(result));
            }
        }
    }

    fn receive(&mut self, received: Received) {
        let Received { signal, typed } = received;
        let tree = self.spawner.tree.clone();
        let situation = Situation {
            lone: self.job.is_bare_command() && self.workload.is_some(),
            may_restart: self.job.limits.max_restarts > 0,
            since_stop: self.pressure.stopped_at.borrow().map(|at| at.elapsed()),
        };
        match meaning(signal, &situation) {
            Meaning::Stop => {
                self.stop = Some(received);
                self.pressure.stopped_at.send_replace(Some(Instant::now()));
                logs::set_patience(Patience::Stopped);
                let host = &self.spawner.label;
                let cause = Cause::Stopped { signal: signal as u8 };
                let stop =
                    Failure::new(cause, format!("the job was stopped by {signal} on {host}"))
                        .on(host);
                self.report(Report::Stopped(stop));
            }
            Meaning::Insist => {
                tree.kill();
                self.pressure.insisted.notify_waiters();
            }
            Meaning::Warn => self.report(Report::Warned { signal: signal as u8 }),
            Meaning::Forward => tree.forward(signal, typed),
            Meaning::Notify if !typed && !tree.warn(signal) => {
                self.workload.iter().for_each(|workload| workload.signal_lone_command(signal));
            }
            Meaning::Notify | Meaning::Nothing => {}
        }
    }

    fn join_to_shell(&mut self, seat: usize, mut agent: UnixStream) {
        let Some(shell) = self.gang.open_shell(seat) else { return };
        tokio::task::spawn_local(async move {
            if let Ok(Ok(mut shell)) = tokio::time::timeout(gang::SHELL_DEADLINE, shell).await {
                // However it ends, the agent sees its socket close and says so.
                let _ = tokio::io::copy_bidirectional(&mut agent, &mut shell).await;
            }
        });
    }

    fn conclude(&mut self, outcome: Outcome) -> Outcome {
        match (outcome, self.lone_outcome.take()) {
            (Err(failure), Some(own)) if failure.is_stop() => own,
            (outcome, _) => outcome,
        }
    }

    fn abandon(&mut self) -> Failure {
        self.spawner.tree.abandon();
        logs::set_patience(Patience::Stopped);
        Error::infrastructure("trainit's init process was killed").into()
    }

    /// Stays for peers that still have to hear the outcome, and for whoever wants to debug.
    async fn linger(&mut self, outcome: &Outcome, relay: &Relay, was_stopped: bool) {
        self.board.failure.replace(outcome.as_ref().err().map(|failure| failure.summary.clone()));
        let failed = outcome.as_ref().is_err_and(|failure| !failure.is_stop());
        let was_stopped = was_stopped || self.stop.is_some();
        let keep_alive = self.job.limits.keep_alive.filter(|_| failed && !was_stopped);
        let stay = async {
            self.gang.leave().await;
            if let Some(time) = keep_alive {
                tracing::info!("staying up for {} for debugging", humantime::format_duration(time));
                tokio::time::sleep(time).await;
            }
        };
        tokio::select! {
            () = stay => {}
            () = relay.next_stop() => {}
        }
    }
}

fn chore(work: impl Future<Output = Done> + 'static) -> Chore {
    work.boxed_local().fuse()
}
