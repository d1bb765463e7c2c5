//! Every node's side of the gang: turns what happens here and what the hub says into orders.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use humantime::format_duration;

use super::action::{Action, Event, LocalNode, Order, Report};
use super::ids::{Counters, Epoch, NodeId, Past};
use super::message::{Change, Down, Login, Members, Reason, Registration, Up, Uploaders};
use super::rules::{LASTING_ATTEMPT, Loss, Reminder, Rules, SIGTERM, Timeouts, explains};
use crate::base::cluster::Role;
use crate::base::error::Error;
use crate::base::outcome::{Cause, Failure, Outcome};

pub enum Effect {
    Send(Up),
    /// Ends the link.
    Close,
    Act(Action),
}

enum Link {
    Dialling { deadline: Instant, reminder: Reminder, why: String },
    Up,
    Gone,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Work {
    Preparing,
    Prepared,
    Running,
    Halting,
    Ended,
    WindingUp,
    WoundUp,
    Exited,
}

pub struct Follower {
    rules: Rc<Rules>,
    id: NodeId,
    is_server: bool,
    local: Rc<dyn LocalNode>,
    link: Link,
    work: Work,
    /// The hub's. A leader that came back may have begun again from below `past`.
    epoch: Epoch,
    past: Past,
    /// How often an elastic job has lost its leader without getting anywhere, and when it last did.
    setbacks: (u32, Instant),
    login: Login,
    /// While this node's server has yet to listen: the attempt's members, and until when they wait.
    server_wait: Option<(Members, Instant)>,
    listening: bool,
    /// A failure of this node's, which the hub has to be told.
    failure: Option<Failure>,
    stop: Option<Failure>,
    /// Why the hub halted this attempt, and when.
    halted: Option<(Reason, Instant)>,
    /// As in `Order::Reset`, for the coming restart.
    paid_for: Option<(u32, Failure)>,
    /// Set once no further attempt can follow.
    verdict: Option<Outcome>,
    uploaders: Uploaders,
    kill_at: Option<Instant>,
    next_beat: Instant,
    pub effects: VecDeque<Effect>,
}

impl Follower {
    /// It starts out dialling.
    pub fn new(
        now: Instant,
        rules: Rc<Rules>,
        me: &Registration,
        local: Rc<dyn LocalNode>,
    ) -> Self {
        Self {
            link: Link::dialling(&rules, now),
            rules,
            id: me.id,
            is_server: me.peer.member.role == Role::Ps,
            local,
            work: Work::Preparing,
            epoch: Epoch::default(),
            past: Past::default(),
            setbacks: (0, now),
            login: Login::default(),
            server_wait: None,
            listening: false,
            failure: None,
            stop: None,
            halted: None,
            paid_for: None,
            verdict: None,
            uploaders: Uploaders::default(),
            kill_at: None,
            next_beat: now,
            effects: VecDeque::new(),
        }
    }

    pub fn is_dialling(&self) -> bool {
        matches!(self.link, Link::Dialling { .. })
    }

    /// Whether the job may go on without this node, so that its ranks must not outlast the link.
    pub fn is_leased(&self) -> bool {
        self.rules.elastic.is_some() && self.verdict.is_none()
    }

    pub fn handle(&mut self, now: Instant, event: Event) {
        match (event, &mut self.link) {
            (Event::Report(report), _) => self.report(now, report),
            (Event::Tick, _) => self.tick(now),
            (Event::DialFailed(reason), Link::Dialling { why, .. }) => *why = reason,
            (Event::Refused(error), Link::Dialling { .. }) => self.leave(Err(error.into())),
            (Event::StatusWanted, Link::Up) => {
                self.send(Up::Status(self.local.status()));
                self.send(Up::StatusWanted);
            }
            (Event::StatusWanted, _) => self.act(Action::Statuses(None)),
            // It is for a hub, or from a link or a dial that has been given up.
            _ => {}
        }
        self.advance(now);
    }

    pub fn admitted(&mut self, login_key: Option<String>) {
        login_key.iter().for_each(|key| self.local.authorise(key));
        (self.link, self.past.size) = (Link::Up, None);
        if let Some(failure) = self.failure.clone() {
            self.send(Up::Failed(self.epoch, failure));
        } else if self.work == Work::Prepared {
            self.become_ready();
        }
    }

    fn report(&mut self, now: Instant, report: Report) {
        let epoch = self.epoch;
        match (report, self.work) {
            (Report::Prepared(login), Work::Preparing) => {
                self.login = login;
                self.become_ready();
            }
            (Report::Seated, Work::Running) => self.send(Up::Seated(epoch)),
            (Report::Secured, _) => self.send(Up::Secured(epoch)),
            (Report::Saved, _) => {
                self.setbacks.0 = 0;
                if self.id == self.rules.hub {
                    self.send(Up::Saved);
                }
            }
            (Report::Finished, Work::Running) => self.send(Up::Finished(epoch)),
            (Report::Failed(failure), Work::Preparing | Work::Prepared | Work::Running) => {
                self.send(Up::Failed(epoch, failure.clone()));
                self.halt(now, SIGTERM, Some(failure.clone()));
                self.failure = Some(failure);
                if let Link::Dialling { deadline, .. } = &mut self.link {
                    *deadline = (now + self.rules.latecomer_wait()).min(*deadline);
                }
            }
            (Report::Stopped(stop), _) if self.stop.is_none() => {
                self.send(Up::Stopped(stop.clone()));
                self.stop = Some(stop.clone());
                self.halt_for(now, Some(stop.clone()));
                if self.is_dialling() {
                    self.leave(Err(self.failure.clone().unwrap_or(stop)));
                }
            }
            (Report::Warned { signal }, Work::Running) => self.send(Up::Warned(signal)),
            (Report::Warned { signal }, Work::Halting) => self.order(Order::Warn { signal }),
            (Report::Drained, Work::Halting) => {
                (self.work, self.kill_at) = (Work::Ended, None);
                self.send(Up::Ended(epoch));
            }
            (Report::WoundUp(result), Work::WindingUp) => {
                self.work = Work::WoundUp;
                self.send(Up::Concluded(result));
            }
            (Report::Note { to, topic, text }, _) => self.send(Up::Note { to, topic, text }),
            // Processes that we stopped are not blamed, and a second stop changes nothing.
            _ => {}
        }
    }

    pub fn obey(&mut self, now: Instant, message: Down) {
        match message {
            Down::Changed(Change { counters, nodes, summary }) => {
                let size = Some(nodes).filter(|_| counters.epoch >= self.past.counters.epoch);
                self.past = Past { rank: None, size, ..self.past };
                self.learn(counters);
                if let Some(summary) = summary {
                    self.order(Order::Changed { epoch: counters.epoch, nodes, summary });
                }
            }
            Down::StandBy if self.work == Work::Prepared => self.order(Order::StandBy),
            Down::Start(counters, members) => {
                self.learn(counters);
                if self.work == Work::Prepared {
                    self.launch(now, members);
                } else {
                    // This node failed or stopped while the start was on its way.
                    let failure = self.failure.clone().map(|it| Up::Failed(counters.epoch, it));
                    let ended = (self.work == Work::Ended).then_some(Up::Ended(counters.epoch));
                    failure.into_iter().chain(ended).for_each(|message| self.send(message));
                }
            }
            Down::Proceed if self.work == Work::Running => self.order(Order::Proceed),
            Down::Halt(reason) => {
                self.halted = Some((reason.clone(), now));
                match reason {
                    Reason::Finished => self.halt_for(now, None),
                    Reason::Failure(it) | Reason::Change(it) => self.halt_for(now, Some(it)),
                }
            }
            Down::Hurry => self.hurry(now),
            Down::Secure(leaving) => self.order(Order::Secure { leaving }),
            Down::Restart(counters, paid_for) => {
                self.learn(counters);
                (self.halted, self.past.size) = (None, None);
                self.paid_for = paid_for.map(|failure| (counters.restarts, failure));
                self.failure.take_if(|failure| failure.cause.is_retryable());
            }
            Down::WindUp(outcome, uploaders) => {
                (self.verdict, self.uploaders) = (Some(outcome), uploaders);
            }
            Down::Note { from, topic, text } => self.order(Order::Note { from, topic, text }),
            Down::Lost(node) => self.order(Order::Lost(node)),
            Down::Left(node) => self.order(Order::Left(node)),
            Down::Over(outcome) => self.leave(outcome),
            Down::Warn(signal) if self.work == Work::Running => self.order(Order::Warn { signal }),
            Down::Say(news) => self.order(Order::Say(news)),
            Down::OpenShell(ticket) => self.act(Action::AttachShell(ticket)),
            Down::Statuses(statuses) => self.act(Action::Statuses(Some(statuses))),
            Down::StandBy | Down::Proceed | Down::Warn(_) => {}
        }
        self.advance(now);
    }

    fn learn(&mut self, counters: Counters) {
        (self.epoch, self.past.counters) = (counters.epoch, self.past.counters.latest(counters));
    }

    fn launch(&mut self, now: Instant, members: Members) {
        let own = members.iter().find(|it| it.id == self.id).map(|it| &it.peer.member);
        self.past.rank = own.filter(|own| own.role.trains()).map(|own| own.node_rank);
        self.past.attempts += 1;
        self.server_wait =
            self.is_server.then(|| (members.clone(), now + self.rules.server_wait()));
        (self.work, self.listening) = (Work::Running, false);
        self.order(Order::Launch { epoch: self.epoch, members });
    }

    fn tick(&mut self, now: Instant) {
        self.server_wait.take_if(|(_, until)| now >= *until || self.work != Work::Running);
        if self.server_wait.take_if(|(members, _)| self.local.server_listens(members)).is_some() {
            (self.listening, self.next_beat) = (true, now);
        }
        if self.kill_at.take_if(|at| now >= *at).is_some() {
            self.order(Order::Kill("the grace period is over"));
        }
        let leader = || self.rules.label(self.rules.hub);
        match &mut self.link {
            Link::Up if now >= self.next_beat => self.beat(now),
            Link::Dialling { deadline, why, .. } if now >= *deadline => {
                let limit = format_duration(self.rules.timeouts.join);
                let error = Error::infrastructure(format!(
                    "could not join the leader `{}` within {limit} ({why})",
                    leader()
                ))
                .hint("read the leader's log first; if it was still pulling the image, raise --join-timeout");
                self.leave(Err(self.failure.clone().unwrap_or(error.into())));
            }
            Link::Dialling { reminder, why, .. } => {
                let news = || format!("waiting for the leader `{}` ({why})", leader());
                let say = || Effect::Act(Action::Order(Order::Say(news())));
                self.effects.extend(reminder.is_due(now).then(say));
            }
            _ => {}
        }
    }

    fn beat(&mut self, now: Instant) {
        self.next_beat = now + self.rules.beat_interval();
        let running = self.work == Work::Running;
        let idle = if running { self.local.idle() } else { Duration::ZERO };
        self.send(Up::Beat { idle, listening: running && self.listening });
        if self.id != self.rules.hub {
            self.send(Up::Status(self.local.status()));
        }
    }

    /// `since` is when the link last worked.
    pub fn lose_hub(&mut self, now: Instant, since: Instant, loss: Loss) {
        let lost = self.rules.lost(self.rules.hub, loss);
        let own_fatal = self.failure.clone().filter(|failure| !failure.cause.is_retryable());
        let cause = match (&self.verdict, &self.halted) {
            (Some(Err(failure)), _) => failure.clone(),
            (None, Some((Reason::Failure(it), at))) if !explains(since, it, *at) => it.clone(),
            // A rank's failure that the hub never confirmed is most likely the result of its loss.
            _ => self.stop.clone().or(own_fatal.clone()).unwrap_or(lost),
        };
        let job_finished = matches!(self.halted, Some((Reason::Finished, _)));
        let may_restart = self.can_afford_restart(now, &cause)
            && own_fatal.is_none()
            && self.stop.is_none()
            && self.verdict.is_none()
            && !job_finished;
        if matches!(self.work, Work::Running) || !may_restart {
            self.halt(now, SIGTERM, Some(cause.clone()));
        }
        self.hurry(now);
        // Once the leader is known to be stopping the job, no further attempt can overlap this one.
        let is_job_stopped = matches!(&self.halted, Some((Reason::Failure(it), _)) if it.is_stop());
        if self.is_leased() && self.work == Work::Halting && !is_job_stopped {
            self.kill_at = None;
            self.order(Order::Kill("the job may go on without this node"));
        }
        if may_restart {
            self.order(Order::Say(format!("{}; waiting for it to come back", cause.summary)));
            self.order(Order::Lost(self.rules.hub));
            if self.rules.elastic.is_some() {
                self.past.counters.epoch.0 += u32::from(self.past.size.is_some());
                self.paid_for = None;
            } else {
                self.past.counters.restart();
                self.paid_for = Some((self.past.counters.restarts, cause));
            }
            (self.failure, self.halted) = (None, None);
            self.replace_link(Link::dialling(&self.rules, now));
            self.act(Action::Dial(self.past));
        } else {
            self.leave(Err(cause));
        }
        self.advance(now);
    }

    /// In an elastic job the leader's return is a change of members, and so is this node's.
    fn can_afford_restart(&mut self, now: Instant, cause: &Failure) -> bool {
        let Some(size) = self.rules.elastic else {
            return self.rules.may_restart(self.past.counters, cause);
        };
        let (count, last) = self.setbacks;
        self.setbacks = (if now >= last + LASTING_ATTEMPT { 1 } else { count + 1 }, now);
        cause.cause.is_retryable() && self.setbacks.0 <= size.most_setbacks()
    }

    /// Takes the steps that follow from the state alone.
    fn advance(&mut self, now: Instant) {
        let undisturbed = self.failure.is_none() && self.stop.is_none() && self.halted.is_none();
        match (&self.verdict, self.work) {
            (Some(verdict), Work::Preparing | Work::Prepared | Work::Running) => {
                self.halt(now, SIGTERM, verdict.clone().err());
            }
            (Some(verdict), Work::Ended) => {
                self.work = Work::WindingUp;
                let uploaders = std::mem::take(&mut self.uploaders);
                self.order(Order::WindUp { succeeded: verdict.is_ok(), uploaders });
            }
            (Some(verdict), Work::WoundUp) if matches!(self.link, Link::Gone) => {
                self.work = Work::Exited;
                self.order(Order::Exit(verdict.clone()));
            }
            (None, Work::Ended) if undisturbed => {
                self.work = Work::Preparing;
                let paid_for = self.paid_for.take();
                self.order(Order::Reset { paid_for });
            }
            _ => {}
        }
    }

    fn halt_for(&mut self, now: Instant, because: Option<Failure>) {
        let signal = match because.as_ref().map(|failure| &failure.cause) {
            Some(Cause::Stopped { signal }) => *signal,
            _ => SIGTERM,
        };
        self.halt(now, signal, because);
    }

    fn halt(&mut self, now: Instant, signal: u8, because: Option<Failure>) {
        if matches!(self.work, Work::Preparing | Work::Prepared | Work::Running) {
            let Timeouts { stop_grace, failure_grace, .. } = self.rules.timeouts;
            // Only ranks have a checkpoint to save, and only the platform knows how long they have.
            let patient =
                self.work == Work::Running && because.as_ref().is_some_and(Failure::is_stop);
            let grace = if patient { stop_grace } else { Some(failure_grace) };
            (self.work, self.kill_at) = (Work::Halting, grace.map(|grace| now + grace));
            self.order(Order::Halt { signal, because });
        }
    }

    fn hurry(&mut self, now: Instant) {
        if self.work == Work::Halting && self.stop.is_none() {
            self.kill_at.get_or_insert(now + self.rules.timeouts.failure_grace);
        }
    }

    fn become_ready(&mut self) {
        self.work = Work::Prepared;
        self.send(Up::Ready(self.login.clone()));
    }

    fn leave(&mut self, outcome: Outcome) {
        self.verdict = Some(outcome);
        self.replace_link(Link::Gone);
        self.order(Order::Left(self.rules.hub));
    }

    fn replace_link(&mut self, next: Link) {
        match std::mem::replace(&mut self.link, next) {
            Link::Dialling { .. } => self.act(Action::StopDialling),
            Link::Up => self.effects.push_back(Effect::Close),
            Link::Gone => {}
        }
    }

    fn send(&mut self, message: Up) {
        if matches!(self.link, Link::Up) {
            self.effects.push_back(Effect::Send(message));
        }
    }

    fn order(&mut self, order: Order) {
        self.act(Action::Order(order));
    }

    fn act(&mut self, action: Action) {
        self.effects.push_back(Effect::Act(action));
    }
}

impl Link {
    fn dialling(rules: &Rules, now: Instant) -> Self {
        Self::Dialling {
            deadline: now + rules.timeouts.join,
            reminder: Reminder::new(now),
            why: "no answer yet".to_owned(),
        }
    }
}
