//! The leader's side of the gang: holds the barriers and decides the outcome.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::time::{Duration, Instant};

use humantime::format_duration;

use super::action::{Action, LocalNode};
use super::ids::{Counters, LinkId, NodeId};
use super::membership::{Join, JoinedNode, Membership};
use super::message::{Down, Participant, Up, Uploaders};
use super::rules::{Loss, Reminder, Rules, explains};
use super::status::MemberStatus;
use crate::base::error::Error;
use crate::base::outcome::{Cause, Failure, Outcome};

/// When a scheduler signals every node within this time, the ranks get one warning.
const SAME_WARNING_WINDOW: Duration = Duration::from_secs(1);

/// When the names of missing nodes are looked up, to say why they are missing.
const FIRST_LOOK_UP: Duration = Duration::from_millis(500);
const LOOK_UP_INTERVAL: Duration = Duration::from_secs(2);

enum Phase {
    Gathering,
    /// The parameter servers run, and the other members wait for them to listen.
    StartingServers(Vec<Participant>),
    Running,
    /// With `None` once the job has finished.
    Halting(Option<Failure>),
    WindingUp(Outcome),
    /// The outcome has been sent. Closing a link before its node has read it could discard it.
    Announcing(Outcome),
    Done,
}

pub struct Hub {
    rules: Rc<Rules>,
    local: Rc<dyn LocalNode>,
    pub nodes: Membership,
    phase: Phase,
    /// When the phase began.
    since: Instant,
    counters: Counters,
    /// Nodes that were stopped from outside.
    stopped: Vec<NodeId>,
    lost_uploaders: Vec<NodeId>,
    /// Something besides the first failure has happened that a restart cannot cure.
    last_attempt: bool,
    gave_up_waiting: bool,
    /// For each signal, when it was last passed on and who has reported it since.
    warnings: HashMap<u8, (Instant, Vec<NodeId>)>,
    next_beat: Instant,
    next_look_up: Instant,
    /// Starts afresh with each phase.
    reminder: Reminder,
    pub actions: VecDeque<Action>,
}

impl Hub {
    pub fn new(now: Instant, rules: Rc<Rules>, local: Rc<dyn LocalNode>) -> Self {
        let mut hub = Self {
            nodes: Membership::new((*rules).clone()),
            rules,
            local,
            phase: Phase::Gathering,
            since: now,
            counters: Counters::default(),
            stopped: Vec::new(),
            lost_uploaders: Vec::new(),
            last_attempt: false,
            gave_up_waiting: false,
            warnings: HashMap::new(),
            next_beat: now,
            next_look_up: now + FIRST_LOOK_UP,
            reminder: Reminder::new(now),
            actions: VecDeque::new(),
        };
        hub.nodes.await_all();
        hub
    }

    pub fn is_done(&self) -> bool {
        matches!(self.phase, Phase::Done)
    }

    pub fn statuses(&self, now: Instant) -> Vec<MemberStatus> {
        self.nodes.statuses(now, self.local.status())
    }

    pub fn admit(&mut self, now: Instant, link: LinkId, join: Join) {
        self.nodes.add(now, link, join);
        match &self.phase {
            Phase::WindingUp(outcome) => {
                self.send_to(link.node, Down::WindUp(outcome.clone(), Uploaders::default()));
            }
            Phase::Announcing(outcome) => self.send_to(link.node, Down::Over(outcome.clone())),
            _ => {}
        }
    }

    /// `None` means that the link has closed.
    pub fn receive(&mut self, now: Instant, link: LinkId, message: Option<Up>) {
        let Some(node) = self.nodes.on_link(link) else { return };
        let (id, current) = (link.node, self.counters.epoch);
        node.heard = now;
        match message {
            None => self.lose(now, id, Loss::Closed),
            Some(Up::Ready(login)) => node.ready = Some(login),
            Some(Up::Finished(epoch)) => node.finished |= epoch == current,
            Some(Up::Ended(epoch)) => node.running &= epoch != current,
            Some(Up::Beat { idle, listening }) => (node.idle, node.listening) = (idle, listening),
            // A failure while preparing belongs to no attempt, so its epoch does not matter.
            Some(Up::Failed(epoch, _)) if epoch != current && node.running => {}
            Some(Up::Failed(_, failure)) => self.fail(now, failure),
            Some(Up::Stopped(stop)) => {
                self.stopped.push(id);
                self.blame(now, now, stop);
            }
            Some(Up::Concluded(result)) => {
                node.wound_up = true;
                if let Phase::WindingUp(outcome @ Ok(())) = &mut self.phase {
                    *outcome = result;
                }
                self.announce_leaving(id);
            }
            Some(Up::Note { to, topic, text }) => {
                // It may have been lost just before the sender learnt of this attempt.
                for &node in &to {
                    if id == self.rules.hub && self.nodes.get(node).is_none() {
                        self.send_to(id, Down::Lost(node));
                    }
                }
                let links =
                    to.iter().filter_map(|&node| Some(self.nodes.get(node)?.link)).collect();
                self.actions
                    .push_back(Action::SendDown(links, Down::Note { from: id, topic, text }));
            }
            Some(Up::Warned(signal)) => self.warn(now, id, signal),
            Some(Up::Status(status)) => node.status = Some((now, status)),
            Some(Up::StatusWanted) => self.send_to(id, Down::Statuses(self.statuses(now))),
        }
        while self.pass_barrier(now) {}
    }

    pub fn tick(&mut self, now: Instant) {
        let (hub, timeout) = (self.rules.hub, self.rules.timeouts.peer);
        let silent = self.nodes.iter().filter(|node| now >= node.heard + timeout);
        for id in silent.map(|node| node.link.node).filter(|&id| id != hub).collect::<Vec<_>>() {
            self.lose(now, id, Loss::Silent);
        }
        if now >= self.next_beat {
            self.next_beat = now + self.rules.beat_interval();
            self.send(|_| true, Down::Beat);
        }
        if now >= self.next_look_up && self.nodes.any_missing() {
            self.next_look_up = now + LOOK_UP_INTERVAL;
            self.actions.push_back(Action::LookUp(self.nodes.missing_hosts()));
        }
        let is_late = self.nodes.any_missing() && now >= self.since + self.rules.timeouts.join;
        match self.phase {
            Phase::Gathering if is_late => self.give_up_waiting(now),
            Phase::Running => self.check_for_stall(now),
            _ => {}
        }
        if self.rules.listed.len() > 1
            && self.reminder.is_due(now)
            && let Some(news) = self.describe_wait()
        {
            self.send(|_| true, Down::Waiting(news));
        }
        while self.pass_barrier(now) {}
    }

    /// The leader directs the uploads, so it waits for every node, and every node for it.
    fn announce_leaving(&mut self, id: NodeId) {
        if matches!(self.phase, Phase::WindingUp(_)) {
            let hub = self.rules.hub;
            self.send(|to| !to.wound_up && (id == hub || to.link.node == hub), Down::Left(id));
        }
    }

    fn warn(&mut self, now: Instant, id: NodeId, signal: u8) {
        match self.warnings.get_mut(&signal) {
            Some((at, ids)) if now < *at + SAME_WARNING_WINDOW && !ids.contains(&id) => {
                ids.push(id)
            }
            _ => {
                self.warnings.insert(signal, (now, vec![id]));
                self.send(|node| node.running, Down::Warn(signal));
            }
        }
    }

    /// The first failure wins.
    fn fail(&mut self, now: Instant, failure: Failure) {
        match self.phase {
            Phase::Gathering | Phase::StartingServers(_) | Phase::Running => {
                self.halt(now, Some(failure));
            }
            Phase::Halting(_) => self.last_attempt |= !failure.cause.is_retryable(),
            _ => {}
        }
    }

    /// Like `fail`, but an `event` that explains the first failure takes its place.
    fn blame(&mut self, now: Instant, event: Instant, cause: Failure) {
        match &mut self.phase {
            Phase::Halting(Some(first)) if explains(event, first, self.since) => *first = cause,
            _ => self.fail(now, cause),
        }
    }

    fn lose(&mut self, now: Instant, id: NodeId, loss: Loss) {
        let Some((node, failure)) = self.nodes.remove(id, loss) else { return };
        self.actions.push_back(Action::Close(node.link));
        self.send_to(self.rules.hub, Down::Lost(id));
        let owed_upload = node.registration.uploads && !node.wound_up;
        self.lost_uploaders.extend(owed_upload.then_some(id));
        self.announce_leaving(id);
        match &mut self.phase {
            Phase::Gathering if self.rules.may_restart(self.counters, &failure) => {
                let news = format!("{}; waiting for it to come back", failure.summary);
                self.send(|_| true, Down::Waiting(news));
                self.counters.restart();
                self.gather(now);
            }
            Phase::Halting(finished @ None) if owed_upload => *finished = Some(failure),
            Phase::WindingUp(outcome @ Ok(())) if owed_upload => *outcome = Err(failure),
            Phase::Halting(_) if !node.running => {}
            _ => self.blame(now, if loss == Loss::Silent { node.heard } else { now }, failure),
        }
        if self.stopped.contains(&id) {
            self.send(|node| node.running, Down::Hurry);
        }
    }

    fn give_up_waiting(&mut self, now: Instant) {
        let (count, missing) = (self.nodes.count(), self.nodes.name_missing());
        let limit = format_duration(self.rules.timeouts.join);
        let error =
            Error::infrastructure(format!("{count} joined within {limit}; missing {missing}"));
        let hint =
            "read that node's log first; if it was still pulling the image, raise --join-timeout";
        self.gave_up_waiting = true;
        self.fail(now, error.hint(hint).into());
    }

    fn check_for_stall(&mut self, now: Instant) {
        let Some(limit) = self.rules.timeouts.stall else { return };
        if self.nodes.iter().all(|node| node.idle >= limit) {
            let summary = format!(
                "the job stalled: no rank printed or touched its heartbeat file for {}",
                format_duration(limit)
            );
            let hint = "each node's log shows where its processes were; \
                        if such a pause is normal, raise --stall-timeout";
            self.fail(now, Failure::new(Cause::Stalled, summary).hint(hint));
        }
    }

    /// Who keeps the others at the current barrier, if anyone does.
    fn describe_wait(&self) -> Option<String> {
        let (what, is_late): (_, fn(&JoinedNode) -> bool) = match self.phase {
            Phase::Gathering if self.nodes.any_missing() => {
                let (count, missing) = (self.nodes.count(), self.nodes.name_missing());
                return Some(format!("{count} have joined; waiting for {missing}"));
            }
            Phase::Gathering => {
                ("all nodes have joined; still preparing:", |node| node.ready.is_none())
            }
            Phase::StartingServers(_) => {
                ("waiting for a server to listen on", JoinedNode::is_starting_server)
            }
            Phase::Halting(_) => ("waiting for processes to end on", |node| node.running),
            // A set-up step that was interrupted ends in this phase.
            Phase::WindingUp(_) => ("waiting for processes or uploads to end on", |n| !n.wound_up),
            Phase::Running | Phase::Announcing(_) | Phase::Done => return None,
        };
        Some(format!("{what} {}", self.nodes.name(is_late)?))
    }

    /// Moves on to the next phase if everyone is through this one.
    fn pass_barrier(&mut self, now: Instant) -> bool {
        let all = |through: fn(&JoinedNode) -> bool| self.nodes.iter().all(through);
        let all_here = !self.nodes.any_missing();
        let waited = now - self.since;
        match &self.phase {
            Phase::Gathering if all_here && all(|n| n.ready.is_some()) => self.start_servers(now),
            Phase::StartingServers(members)
                if waited >= self.rules.server_wait() || all(|n| !n.is_starting_server()) =>
            {
                self.start_others(now, members.clone());
            }
            Phase::Running if self.has_finished() => self.halt(now, None),
            Phase::Halting(failure) if all(|node| !node.running) => {
                self.restart_or_wind_up(now, failure.clone());
            }
            Phase::WindingUp(outcome) if all(|node| node.wound_up) => {
                let outcome = outcome.clone();
                self.send(|_| true, Down::Over(outcome.clone()));
                self.enter(now, Phase::Announcing(outcome));
            }
            Phase::Announcing(_) if self.has_announced(waited) => self.enter(now, Phase::Done),
            _ => return false,
        }
        true
    }

    /// In a job where no node is awaited, all are.
    fn has_finished(&self) -> bool {
        let any_awaited = self.nodes.iter().any(|node| node.registration.awaited);
        self.nodes.iter().all(|node| node.finished || (any_awaited && !node.registration.awaited))
    }

    fn has_announced(&self, waited: Duration) -> bool {
        // A node that joins a moment too late should fail with the cause, not wait for nobody.
        let expects_latecomers =
            self.nodes.any_missing() && self.stopped.is_empty() && !self.gave_up_waiting;
        (!expects_latecomers || waited >= self.rules.latecomer_wait())
            && (self.nodes.iter().next().is_none() || waited >= self.rules.timeouts.peer)
    }

    fn gather(&mut self, now: Instant) {
        self.nodes.await_all();
        self.enter(now, Phase::Gathering);
    }

    fn start_servers(&mut self, now: Instant) {
        // A leader that has come back counts from zero, and the other nodes know better.
        let known = self.nodes.iter().map(|node| node.counters);
        self.counters = known.fold(self.counters, Counters::latest);
        let members = self.nodes.participants();
        // A server that runs without a gang has nobody to hold back.
        if members.len() == 1 {
            self.start(|_| true, members);
            return self.enter(now, Phase::Running);
        }
        self.start(JoinedNode::is_server, members.clone());
        self.enter(now, Phase::StartingServers(members));
    }

    /// A server may use another port than the one that it was given, so a late one is no failure.
    fn start_others(&mut self, now: Instant, members: Vec<Participant>) {
        if let Some(late) = self.describe_wait() {
            let limit = format_duration(self.rules.server_wait());
            let news = format!(
                "gave up {late} after {limit}, and starting the other nodes; \
                 if a server is only slow, raise --peer-timeout"
            );
            self.send(|_| true, Down::Waiting(news));
        }
        self.start(|node| !node.is_server(), members);
        self.enter(now, Phase::Running);
    }

    fn start(&mut self, chosen: fn(&JoinedNode) -> bool, members: Vec<Participant>) {
        self.nodes.mark_started(chosen);
        self.send(chosen, Down::Start(self.counters, members));
    }

    fn halt(&mut self, now: Instant, failure: Option<Failure>) {
        self.send(|node| node.running, Down::Halt(failure.clone()));
        self.enter(now, Phase::Halting(failure));
    }

    fn restart_or_wind_up(&mut self, now: Instant, failure: Option<Failure>) {
        let may_restart =
            |failure| !self.last_attempt && self.rules.may_restart(self.counters, failure);
        if failure.as_ref().is_some_and(may_restart) {
            self.counters.restart();
            self.send(|_| true, Down::Restart(self.counters));
            return self.gather(now);
        }
        let outcome = failure.map_or(Ok(()), Err);
        let uploading = self.nodes.iter().filter(|node| node.registration.uploads);
        let nodes = uploading.map(|node| node.link.node).collect();
        let all_here = self.lost_uploaders.iter().all(|&id| self.nodes.get(id).is_some());
        self.send(|_| true, Down::WindUp(outcome.clone(), Uploaders { nodes, all_here }));
        self.enter(now, Phase::WindingUp(outcome));
    }

    fn enter(&mut self, now: Instant, phase: Phase) {
        (self.phase, self.since, self.reminder) = (phase, now, Reminder::new(now));
    }

    fn send(&mut self, to: impl Fn(&JoinedNode) -> bool, message: Down) {
        let links = self.nodes.iter().filter(|node| to(node)).map(|node| node.link).collect();
        self.actions.push_back(Action::SendDown(links, message));
    }

    fn send_to(&mut self, id: NodeId, message: Down) {
        self.send(|node| node.link.node == id, message);
    }
}
