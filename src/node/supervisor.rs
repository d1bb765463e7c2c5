//! The event loop of one node: carries out the gang's orders and reports back what happens.

use std::future::pending;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use futures::FutureExt;
use futures::future::{Fuse, LocalBoxFuture};
use nix::sys::signal::Signal;
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::launcher::{self, Launch, Workload};
use super::logs::{self, Mode};
use super::process::spawn::Spawner;
use super::process::stop::{Halt, Tree};
use super::signals::{Meaning, Situation, meaning};
use super::state::{NodeState, Phase};
use super::steps::{LifeCycle, Node, sharing};
use super::telemetry::Monitor;
use super::under_init::heeding_stops;
use super::wind_up::{self, Stops, WoundUp};
use super::{ending, joining, status};
use crate::base::error::{Error, Result};
use crate::base::outcome::{Cause, Failure, Outcome};
use crate::base::plural::counted;
use crate::data::{PeerEvent, Peers, Route};
use crate::gang::{self, Epoch, Gang, Members, News, NodeId, Order, Report, Topic, Uploaders};
use crate::job::launcher::StartedBy;
use crate::job::plan::Job;
use crate::os::init::{Received, Relay};
use crate::record::{self, Change};

/// The end of the one slow thing that the node is doing, besides running ranks.
enum Done {
    Prepared(Outcome),
    ReadyToLaunch(Box<Result<Launch, Failure>>),
    Drained,
    Secured,
    WoundUp(Box<WoundUp>),
}

struct Supervisor {
    node: Rc<Node>,
    steps: LifeCycle,
    gang: Gang,
    /// Beginning another task cancels it.
    task: Fuse<LocalBoxFuture<'static, Done>>,
    workload: Option<Workload>,
    /// While the workload is being readied: the shells that a quicker leader has asked for.
    early_shells: Option<Vec<gang::Stream>>,
    /// The first stop signal from outside.
    stop: Option<Received>,
    stops: Rc<Stops>,
    /// What ended the latest attempt.
    last_failure: Option<Failure>,
    /// A lone command's own result. After a stop it is the job's result too.
    lone_outcome: Option<Outcome>,
    reports: mpsc::UnboundedReceiver<Report>,
    /// Between this node's upload and the gang.
    notes_in: mpsc::UnboundedSender<PeerEvent>,
    notes_out: mpsc::UnboundedReceiver<(usize, String)>,
    checkpoint_notes: mpsc::UnboundedReceiver<(Vec<usize>, String)>,
    download_notes: mpsc::UnboundedReceiver<(usize, String)>,
}

pub async fn run(job: Arc<Job>, steps: LifeCycle, relay: &Relay) -> u8 {
    let state = NodeState::default();
    let monitor = Monitor::start(&job, &state);
    let mut supervisor =
        Supervisor::start(job.clone(), steps.clone(), &state, monitor.clone(), relay);
    let outcome = match &mut supervisor {
        Ok(supervisor) => supervisor.serve(relay).await,
        Err(error) => Err(error.clone().into()),
    };
    let ending = ending::announce(&job, &steps, &state, monitor.as_deref(), &outcome);
    let was_stopped = heeding_stops(relay, ending).await;
    if let Ok(supervisor) = &mut supervisor {
        supervisor.linger(&outcome, relay, was_stopped).await;
    }
    outcome.map_or_else(|failure| failure.exit_code(), |()| 0)
}

impl Supervisor {
    fn start(
        job: Arc<Job>,
        steps: LifeCycle,
        state: &NodeState,
        monitor: Option<Arc<Monitor>>,
        relay: &Relay,
    ) -> Result<Self> {
        let label = joining::introduce(&job);
        let tree = Tree::new(relay.family.clone(), !job.command.launcher.is(StartedBy::Trainit));
        let (report, reports) = mpsc::unbounded_channel();
        let ((post, notes_out), (notes_in, mail)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let spawner = Spawner::new(job, label, tree, state.clone(), monitor);
        let (checkpoint_post, checkpoint_notes) = mpsc::unbounded_channel();
        let node = Rc::new(Node::new(spawner, report, checkpoint_post));
        node.uploaders.set(Some(Peers::new(post, mail)));
        let (download_post, download_notes) = mpsc::unbounded_channel();
        sharing::begin(&node, joining::only_address(&node.job), download_post);
        let gang = joining::join(&node)?;
        tokio::task::spawn_local(status::serve(node.clone(), gang.status_query()));
        let mut supervisor = Self {
            node,
            steps,
            gang,
            task: Fuse::terminated(),
            workload: None,
            early_shells: None,
            stop: None,
            stops: Rc::default(),
            last_failure: None,
            lone_outcome: None,
            reports,
            notes_in,
            notes_out,
            checkpoint_notes,
            download_notes,
        };
        state.enter(Phase::Setup);
        supervisor.begin(async |node, steps| Done::Prepared(steps.prepare(node).await));
        Ok(supervisor)
    }

    fn begin(&mut self, task: impl AsyncFnOnce(&Node, &LifeCycle) -> Done + 'static) {
        let (node, steps) = (self.node.clone(), self.steps.clone());
        self.task = async move { task(&node, &steps).await }.boxed_local().fuse();
    }

    async fn serve(&mut self, relay: &Relay) -> Outcome {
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
                    None => return Err(self.abandon().await),
                },
                news = self.gang.next() => match news {
                    News::Order(Order::Exit(outcome)) => return self.conclude(outcome),
                    News::Order(order) => self.obey(order),
                    News::Shell(stream) => self.serve_shell(stream),
                    News::Admitted { own, hub } => {
                        self.node.data.sharing().inspect(|it| it.admitted(Route { own, leader: hub }));
                    }
                },
                Some(event) = workload => match event {
                    launcher::Event::Finished => self.report(Report::Finished),
                    launcher::Event::Failed(failure) => self.report(Report::Failed(failure)),
                    launcher::Event::WantsShell { id, agent } => self.join_to_shell(id, agent),
                },
                Some((to, text)) = self.notes_out.recv() => self.pass_on(&[to], Topic::Upload, text),
                Some((to, text)) = self.checkpoint_notes.recv() => self.pass_on(&to, Topic::Checkpoint, text),
                Some((to, text)) = self.download_notes.recv() => self.pass_on(&[to], Topic::Download, text),
                done = &mut self.task => self.finish_task(done),
                Some(report) = self.reports.recv() => self.report(report),
            }
        }
    }

    /// Every node prints the same failure, so its text has to name this node.
    fn report(&mut self, report: Report) {
        let place = |failure: Failure| match failure.host {
            None if self.node.job.has_gang() => {
                let summary = format!("on {}: {}", self.node.spawner.label, failure.summary);
                Failure { summary, ..failure }.on(&self.node.spawner.label)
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

    fn pass_on(&mut self, to: &[usize], topic: Topic, text: String) {
        self.report(Report::Note { to: to.iter().copied().map(NodeId).collect(), topic, text });
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Launch { epoch: Epoch(attempt), members } => self.launch(attempt, members),
            Order::Halt { signal, because } => self.halt(signal, because),
            Order::Changed { epoch: Epoch(attempt), nodes, summary } => {
                tracing::info!("{summary}");
                let change = Change { time: record::now(), attempt, nodes: nodes as u32, summary };
                self.node.state.update(|state| state.changes.push(change));
            }
            Order::StandBy if self.node.state.lock().phase() != Some(Phase::Spare) => {
                tracing::info!("this node is a spare, and waits for a place");
                self.node.state.enter(Phase::Spare);
                self.steps.stand_by(&self.node);
            }
            Order::Proceed => self.node.may_proceed.notify_waiters(),
            Order::Secure { leaving } => self.begin(async move |_, steps| {
                steps.before_change(&Vec::from_iter(leaving.iter().map(|id| id.0))).await;
                Done::Secured
            }),
            Order::Kill(why) => {
                tracing::warn!("{why}; killing what is left");
                self.node.spawner.tree.kill();
            }
            Order::Warn { signal } => {
                let signal = Signal::try_from(i32::from(signal)).unwrap_or(Signal::SIGUSR1);
                if !self.node.spawner.tree.warn(signal) && self.node.job.ranks.count > 0 {
                    tracing::warn!("{signal} was not passed on, as no process here handles it");
                }
            }
            Order::Reset { paid_for } => self.reset(paid_for),
            Order::WindUp { succeeded, uploaders } => self.wind_up(succeeded, uploaders),
            // Nobody listens once the upload is over.
            Order::Note { from: NodeId(from), topic: Topic::Upload, text } => {
                drop(self.notes_in.send(PeerEvent::Piece { from, text }))
            }
            Order::Note { from: NodeId(from), topic: Topic::Checkpoint, text } => {
                self.steps.hear(&PeerEvent::Piece { from, text });
            }
            Order::Note { from: NodeId(from), topic: Topic::Download, text } => {
                self.node.data.sharing().inspect(|it| it.hear(&PeerEvent::Piece { from, text }));
            }
            Order::Left(NodeId(id)) => {
                self.steps.hear(&PeerEvent::Left(id));
                drop(self.notes_in.send(PeerEvent::Left(id)));
            }
            Order::Lost(NodeId(id)) => {
                self.node.data.sharing().inspect(|it| it.hear(&PeerEvent::Left(id)));
                self.steps.hear(&PeerEvent::Left(id));
            }
            Order::Say(news) => tracing::info!("{news}"),
            Order::StandBy | Order::Exit(_) => {}
        }
    }

    fn launch(&mut self, number: u32, members: Members) {
        let assignment = joining::assignment(&self.node, number, &members, self.gang.own_address());
        if self.node.job.has_gang() {
            let (nodes, ranks) = (members.len(), assignment.world_size());
            match self.node.job.cluster.elastic {
                None => tracing::info!("all {nodes} nodes are ready; starting {ranks} ranks"),
                Some(_) => {
                    let (ranks, own) =
                        (counted(ranks as usize, "rank"), assignment.me().member.node_rank);
                    tracing::info!("attempt {number} starts {ranks}; this is node {own}");
                }
            }
        }
        self.node.state.begin_attempt(number);
        self.early_shells = Some(Vec::new());
        self.begin(async |node, steps| {
            let prepare = async {
                let mut launch = Launch::new(&node.job, &node.tools, assignment, members)?;
                steps.before_attempt(node, &mut launch).await.map(|()| launch)
            };
            Done::ReadyToLaunch(Box::new(prepare.await))
        });
    }

    fn halt(&mut self, signal: u8, because: Option<Failure>) {
        let is_stop = because.as_ref().is_some_and(Failure::is_stop);
        let has_commands =
            self.workload.as_ref().is_none_or(|workload| workload.begin_halt(because.is_none()));
        if let Some(failure) = &because {
            logs::set_mode(if is_stop { Mode::Stopped } else { Mode::Failed });
            self.node.state.enter(Phase::Stopping);
            if !self.node.job.is_lone() {
                tracing::info!("stopping: {}", failure.summary);
            }
        }
        self.last_failure = because.clone();
        self.early_shells = None;
        let limits = &self.node.job.limits;
        let halt = Halt {
            grace: match is_stop && self.workload.is_some() {
                true => limits.stop_grace,
                false => Some(limits.failure_grace),
            },
            signal: Signal::try_from(i32::from(signal)).unwrap_or(Signal::SIGTERM),
            only_leftovers: !has_commands && !is_stop,
            typed: is_stop
                && self.node.job.is_lone()
                && self.stop.is_some_and(|received| received.typed),
        };
        let had_begun = self.workload.is_some();
        self.begin(async move |node, steps| {
            if let Some(failure) = &because {
                steps.before_halt(node, failure).await;
            }
            node.spawner.tree.halt(halt).await;
            if had_begun {
                steps.after_attempt(node).await;
            }
            Done::Drained
        });
    }

    fn reset(&mut self, paid_for: Option<(u32, Failure)>) {
        if let Some((restarts, failure)) = paid_for {
            let most = self.node.job.limits.max_restarts;
            tracing::warn!("restart {restarts} of {most} after: {failure}");
        }
        self.node.spawner.tree.clear();
        (self.workload, self.last_failure) = (None, None);
        logs::set_mode(Mode::Running);
        self.node.state.enter(Phase::Waiting);
        self.begin(async |node, steps| {
            steps.between_attempts(node).await;
            Done::Prepared(Ok(()))
        });
    }

    fn wind_up(&mut self, succeeded: bool, Uploaders { nodes, all_here }: Uploaders) {
        let nodes = nodes.iter().map(|id| id.0).collect();
        let Node { job, uploaders, .. } = &*self.node;
        if job.has_gang() {
            let (me, hub) = (job.cluster.own_id(), job.cluster.hub);
            uploaders.set(uploaders.take().map(|peers| peers.connected(me, hub, nodes, all_here)));
        }
        let (stops, workload) = (self.stops.clone(), self.workload.take());
        self.begin(async move |node, steps| {
            Done::WoundUp(Box::new(wind_up::run(node, steps, &stops, workload, succeeded).await))
        });
    }

    fn finish_task(&mut self, done: Done) {
        match done {
            Done::Prepared(Ok(())) => {
                if self.node.state.lock().phase() != Some(Phase::Waiting) {
                    self.node.state.enter(Phase::Waiting);
                }
                let login = self.node.tools.login.get().cloned();
                self.report(Report::Prepared(login.unwrap_or_default()));
            }
            Done::Prepared(Err(failure)) => self.report(Report::Failed(failure)),
            Done::ReadyToLaunch(launch) => {
                let Node { spawner, tools, .. } = &*self.node;
                let start = |launch| Ok(Workload::start(spawner.clone(), tools.clone(), launch)?);
                match launch.and_then(start) {
                    Ok(workload) => self.workload = Some(workload),
                    Err(failure) => self.report(Report::Failed(failure)),
                }
                for stream in self.early_shells.take().unwrap_or_default() {
                    self.serve_shell(stream);
                }
            }
            Done::Drained => self.report(Report::Drained),
            Done::Secured => self.report(Report::Secured),
            Done::WoundUp(wound_up) => {
                let WoundUp { result, lone } = *wound_up;
                // The last notes go before the report that their writers have ended.
                while let Ok((to, text)) = self.notes_out.try_recv() {
                    self.pass_on(&[to], Topic::Upload, text);
                }
                while let Ok((to, text)) = self.checkpoint_notes.try_recv() {
                    self.pass_on(&to, Topic::Checkpoint, text);
                }
                if let (Err(failure), Some(_)) = (&result, &self.last_failure) {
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
        let (job, tree) = (&self.node.job, self.node.spawner.tree.clone());
        let situation = Situation {
            lone: self.node.job.is_bare(&self.node.command.borrow()) && self.workload.is_some(),
            needs_every_stop: job.limits.max_restarts > 0 || job.checkpoint.is_some(),
            since_stop: self.stops.first_at.borrow().map(|at| at.elapsed()),
        };
        match meaning(signal, &situation) {
            Meaning::Stop => {
                self.stop = Some(received);
                self.stops.first_at.send_replace(Some(Instant::now()));
                logs::set_mode(Mode::Stopped);
                let host = &self.node.spawner.label;
                let cause = Cause::Stopped { signal: signal as u8 };
                let summary = match signal == Signal::SIGTERM && job.is_expendable() {
                    true => format!("node {host} got {signal}, and leaves the job"),
                    false => format!("the job was stopped by {signal} on {host}"),
                };
                self.report(Report::Stopped(Failure::new(cause, summary).on(host)));
            }
            Meaning::Insist => {
                tree.kill();
                self.stops.insisted.notify_waiters();
            }
            Meaning::Warn => self.report(Report::Warned { signal: signal as u8 }),
            Meaning::Forward => tree.forward(signal, typed),
            Meaning::Notify if !typed && !tree.warn(signal) => {
                self.workload.iter().for_each(|workload| workload.signal_lone_command(signal));
            }
            Meaning::Notify | Meaning::Nothing => {}
        }
    }

    /// Between attempts the stream is closed, which fails the caller's command.
    fn serve_shell(&mut self, stream: gang::Stream) {
        if let Some(workload) = &self.workload {
            workload.serve_shell(stream);
        } else if let Some(early) = &mut self.early_shells {
            early.push(stream);
        }
    }

    fn join_to_shell(&mut self, id: NodeId, mut agent: UnixStream) {
        let Some(shell) = self.gang.open_shell(id) else { return };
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

    async fn abandon(&mut self) -> Failure {
        self.node.spawner.tree.abandon();
        // The others need not wait for a redial, and this node's successor needs the port.
        self.gang.hang_up().await;
        logs::set_mode(Mode::Stopped);
        Error::infrastructure("trainit's init process was killed").into()
    }

    /// Stays for peers that still have to hear the outcome, and for whoever wants to debug.
    async fn linger(&mut self, outcome: &Outcome, relay: &Relay, was_stopped: bool) {
        let failed = outcome.as_ref().is_err_and(|failure| !failure.is_stop());
        let was_stopped = was_stopped || self.stop.is_some();
        let keep_alive = self.node.job.limits.keep_alive.filter(|_| failed && !was_stopped);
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
        self.gang.hang_up().await;
    }
}
