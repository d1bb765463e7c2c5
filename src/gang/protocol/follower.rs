//! Every node's side of the gang: turns what happens here and what the hub says into orders.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use humantime::format_duration;

use super::action::{Action, Event, LocalNode, Order, Report};
use super::ids::{Counters, LinkId, NodeId};
use super::message::{Down, Login, Participant, Up, Uploaders};
use super::rules::{Loss, Reminder, Rules, Timeouts, explains};
use crate::base::cluster::Role;
use crate::base::error::Error;
use crate::base::outcome::{Cause, Failure, Outcome};

const SIGTERM: u8 = libc::SIGTERM as u8;

enum Link {
    Dialling { deadline: Instant, reminder: Reminder, why: String },
    Up { id: LinkId, heard: Instant },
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
    local: Rc<dyn LocalNode>,
    link: Link,
    work: Work,
    counters: Counters,
    login: Login,
    /// While this node's server has yet to listen: the attempt's members, and until when they wait.
    server_wait: Option<(Vec<Participant>, Instant)>,
    listening: bool,
    /// A failure of this node's, which the hub has to be told.
    failure: Option<Failure>,
    stop: Option<Failure>,
    /// Why the hub halted this attempt, and when.
    halted: Option<(Option<Failure>, Instant)>,
    /// Set once no further attempt can follow.
    verdict: Option<Outcome>,
    uploaders: Uploaders,
    kill_at: Option<Instant>,
    next_beat: Instant,
    pub actions: VecDeque<Action>,
}

impl Follower {
    /// It starts out dialling.
    pub fn new(now: Instant, rules: Rc<Rules>, id: NodeId, local: Rc<dyn LocalNode>) -> Self {
        Self {
            link: Link::dialling(&rules, now),
            rules,
            id,
            local,
            work: Work::Preparing,
            counters: Counters::default(),
            login: Login::default(),
            server_wait: None,
            listening: false,
            failure: None,
            stop: None,
            halted: None,
            verdict: None,
            uploaders: Uploaders::default(),
            kill_at: None,
            next_beat: now,
            actions: VecDeque::new(),
        }
    }

    pub fn handle(&mut self, now: Instant, event: Event) {
        match (event, &mut self.link) {
            (Event::Report(report), _) => self.report(now, report),
            (Event::Tick, _) => self.tick(now),
            (Event::Admitted(id, key), Link::Dialling { .. }) => self.admitted(now, id, key),
            (Event::Admitted(id, _), _) => self.actions.push_back(Action::Close(id)),
            (Event::DialFailed(reason), Link::Dialling { why, .. }) => *why = reason,
            (Event::Refused(error), Link::Dialling { .. }) => self.leave(Err(error.into())),
            (Event::FromHub(link, Some(message)), Link::Up { id, heard }) if link == *id => {
                *heard = now;
                self.obey(now, message);
            }
            (Event::FromHub(link, None), Link::Up { id, .. }) if link == *id => {
                self.lose_hub(now, now, Loss::Closed);
            }
            (Event::StatusWanted, Link::Up { .. }) => {
                self.send(Up::Status(self.local.status()));
                self.send(Up::StatusWanted);
            }
            (Event::StatusWanted, _) => self.actions.push_back(Action::Statuses(None)),
            // It is for a hub, or from a link or a dial that has been given up.
            _ => {}
        }
        self.advance(now);
    }

    fn admitted(&mut self, now: Instant, id: LinkId, login_key: Option<String>) {
        login_key.iter().for_each(|key| self.local.authorise(key));
        self.link = Link::Up { id, heard: now };
        if let Some(failure) = self.failure.clone() {
            self.send(Up::Failed(self.counters.epoch, failure));
        } else if self.work == Work::Prepared {
            self.become_ready();
        }
    }

    fn report(&mut self, now: Instant, report: Report) {
        let epoch = self.counters.epoch;
        match (report, self.work) {
            (Report::Prepared(login), Work::Preparing) => {
                self.login = login;
                self.become_ready();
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
                if matches!(self.link, Link::Dialling { .. }) {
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

    fn obey(&mut self, now: Instant, message: Down) {
        match message {
            Down::Start(counters, members) => {
                self.counters = counters;
                match self.work {
                    Work::Prepared => self.launch(now, members),
                    // This node ended while the start was on its way, and the hub has to be told.
                    Work::Ended => self.send(Up::Ended(counters.epoch)),
                    _ => {}
                }
            }
            Down::Halt(because) => {
                self.halted = Some((because.clone(), now));
                self.halt_for(now, because);
            }
            Down::Hurry => self.hurry(now),
            Down::Restart(counters) => {
                self.counters = counters;
                self.halted = None;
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
            Down::Waiting(news) => self.order(Order::Say(news)),
            Down::OpenShell(ticket) => self.actions.push_back(Action::AttachShell(ticket)),
            Down::Statuses(statuses) => self.actions.push_back(Action::Statuses(Some(statuses))),
            Down::Warn(_) | Down::Beat => {}
        }
    }

    fn launch(&mut self, now: Instant, members: Vec<Participant>) {
        let is_server = self.rules.listed[&self.id].role == Role::Ps;
        self.server_wait = is_server.then(|| (members.clone(), now + self.rules.server_wait()));
        (self.work, self.listening) = (Work::Running, false);
        self.order(Order::Launch { epoch: self.counters.epoch, members });
    }

    fn tick(&mut self, now: Instant) {
        self.server_wait.take_if(|(_, until)| now >= *until || self.work != Work::Running);
        if self.server_wait.take_if(|(members, _)| self.local.server_listens(members)).is_some() {
            (self.listening, self.next_beat) = (true, now);
        }
        if self.kill_at.take_if(|at| now >= *at).is_some() {
            self.order(Order::Kill);
        }
        let leader = || self.rules.label(self.rules.hub);
        match &mut self.link {
            &mut Link::Up { heard, .. }
                if self.id != self.rules.hub && now >= heard + self.rules.timeouts.peer =>
            {
                self.lose_hub(now, heard, Loss::Silent);
            }
            Link::Up { .. } if now >= self.next_beat => self.beat(now),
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
                self.actions
                    .extend(reminder.is_due(now).then(|| Action::Order(Order::Say(news()))));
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

    fn lose_hub(&mut self, now: Instant, since: Instant, loss: Loss) {
        let lost = self.rules.lost(self.rules.hub, loss);
        let own_fatal = self.failure.clone().filter(|failure| !failure.cause.is_retryable());
        let cause = match (&self.verdict, &self.halted) {
            (Some(Err(failure)), _) => failure.clone(),
            (None, Some((Some(failure), at))) if !explains(since, failure, *at) => failure.clone(),
            // A rank's failure that the hub never confirmed is most likely the result of its loss.
            _ => self.stop.clone().or(own_fatal.clone()).unwrap_or(lost),
        };
        let job_finished = matches!(self.halted, Some((None, _)));
        let may_restart = self.rules.may_restart(self.counters, &cause)
            && own_fatal.is_none()
            && self.stop.is_none()
            && self.verdict.is_none()
            && !job_finished;
        if matches!(self.work, Work::Running) || !may_restart {
            self.halt(now, SIGTERM, Some(cause.clone()));
        }
        self.hurry(now);
        if may_restart {
            self.order(Order::Say(format!("{}; waiting for it to come back", cause.summary)));
            self.order(Order::Lost(self.rules.hub));
            self.counters.restart();
            (self.failure, self.halted) = (None, None);
            self.replace_link(Link::dialling(&self.rules, now));
            self.actions.push_back(Action::Dial(self.counters));
        } else {
            self.leave(Err(cause));
        }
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
                self.order(Order::Reset { restarts: self.counters.restarts });
                self.become_ready();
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
            Link::Dialling { .. } => self.actions.push_back(Action::StopDialling),
            Link::Up { id, .. } => self.actions.push_back(Action::Close(id)),
            Link::Gone => {}
        }
    }

    fn send(&mut self, message: Up) {
        if let Link::Up { id, .. } = self.link {
            self.actions.push_back(Action::SendUp(id, message));
        }
    }

    fn order(&mut self, order: Order) {
        self.actions.push_back(Action::Order(order));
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
