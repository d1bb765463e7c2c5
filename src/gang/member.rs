//! One node's side of the gang: turns what happens here and what the hub says into orders.
//! No sockets, no clock.

use std::time::{Duration, Instant};

use humantime::format_duration;

use super::message::{Attendee, Down, Login, Up, Uploaders};
use super::rules::{Loss, Reminder, Rules, explains};
use crate::base::error::Error;
use crate::base::outcome::{Cause, Failure, Outcome};

const SIGTERM: u8 = libc::SIGTERM as u8;

/// What the supervisor tells the gang.
#[derive(Debug)]
pub enum Report {
    Prepared(Login),
    /// This node's parameter server has opened its port.
    Listening,
    /// This node's commands all exited 0.
    Finished,
    Failed(Failure),
    /// A stop signal came from outside.
    Stopped(Failure),
    Warned {
        signal: u8,
    },
    /// Answers `Order::Halt`: no process is left.
    Drained,
    /// Answers `Order::WindUp`.
    WoundUp(Outcome),
    /// For the upload on another node.
    Note {
        to: usize,
        text: String,
    },
}

/// What the gang tells the supervisor.
#[derive(Debug, PartialEq)]
pub enum Order {
    Launch {
        attempt: u32,
        attendees: Vec<Attendee>,
    },
    /// Give up preparing, and signal every process once.
    Halt {
        signal: u8,
        because: Option<Failure>,
    },
    /// The grace period is over.
    Kill,
    Warn {
        signal: u8,
    },
    /// Clear away the last attempt; the next follows.
    Reset {
        attempt: u32,
    },
    /// `uploaders` is empty if the hub was lost before it named them.
    WindUp {
        succeeded: bool,
        uploaders: Uploaders,
    },
    Note {
        from: usize,
        text: String,
    },
    /// No more notes will come from that seat.
    Left {
        seat: usize,
    },
    Say(String),
    Exit(Outcome),
}

#[derive(Debug)]
pub enum Event {
    Local(Report),
    Linked,
    DialFailed {
        why: String,
    },
    /// The hub will never admit this node.
    Refused(Error),
    Heard(Down),
    Closed,
    Tick {
        idle: Duration,
    },
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Order(Order),
    Send(Up),
    /// Keep dialling until linked or told to hang up.
    Dial {
        attempt: u32,
    },
    HangUp,
}

#[derive(Debug)]
enum Link {
    Dialling { deadline: Instant, reminder: Reminder, why: String },
    Up { heard: Instant },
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

#[derive(Debug)]
pub struct Member {
    rules: Rules,
    seat: usize,
    link: Link,
    work: Work,
    attempt: u32,
    login: Login,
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
    actions: Vec<Action>,
}

impl Member {
    /// It starts out dialling.
    pub fn new(rules: Rules, seat: usize, now: Instant) -> Self {
        Self {
            link: Link::dialling(&rules, now),
            rules,
            seat,
            work: Work::Preparing,
            attempt: 0,
            login: Login::default(),
            listening: false,
            failure: None,
            stop: None,
            halted: None,
            verdict: None,
            uploaders: Uploaders::default(),
            kill_at: None,
            next_beat: now,
            actions: Vec::new(),
        }
    }

    pub fn handle(&mut self, now: Instant, event: Event) -> Vec<Action> {
        match (event, &mut self.link) {
            (Event::Local(report), _) => self.note(now, report),
            (Event::Tick { idle }, _) => self.tick(now, idle),
            (Event::Linked, Link::Dialling { .. }) => self.greet(now),
            (Event::DialFailed { why }, Link::Dialling { why: known, .. }) => *known = why,
            (Event::Refused(error), Link::Dialling { .. }) => self.leave(Err(error.into())),
            (Event::Heard(message), Link::Up { heard }) => {
                *heard = now;
                self.hear(now, message);
            }
            (Event::Closed, Link::Up { .. }) => self.lose_hub(now, now, Loss::Closed),
            // News from a link that has been given up.
            _ => {}
        }
        self.advance(now);
        std::mem::take(&mut self.actions)
    }

    fn note(&mut self, now: Instant, report: Report) {
        let attempt = self.attempt;
        match (report, self.work) {
            (Report::Prepared(login), Work::Preparing) => {
                self.login = login;
                self.become_ready();
            }
            (Report::Listening, Work::Running) => (self.listening, self.next_beat) = (true, now),
            (Report::Finished, Work::Running) => self.send(Up::Finished { attempt }),
            (Report::Failed(failure), Work::Preparing | Work::Prepared | Work::Running) => {
                self.send(Up::Failed { attempt, failure: failure.clone() });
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
            (Report::Warned { signal }, Work::Running) => self.send(Up::Warned { signal }),
            (Report::Warned { signal }, Work::Halting) => self.order(Order::Warn { signal }),
            (Report::Drained, Work::Halting) => {
                (self.work, self.kill_at) = (Work::Ended, None);
                self.send(Up::Ended { attempt });
            }
            (Report::WoundUp(result), Work::WindingUp) => {
                self.work = Work::WoundUp;
                self.send(Up::Concluded(result));
            }
            (Report::Note { to, text }, _) => self.send(Up::Note { to, text }),
            // Processes that we stopped are not blamed, and a second stop changes nothing.
            _ => {}
        }
    }

    fn greet(&mut self, now: Instant) {
        self.link = Link::Up { heard: now };
        if let Some(failure) = self.failure.clone() {
            self.send(Up::Failed { attempt: self.attempt, failure });
        } else if self.work == Work::Prepared {
            self.become_ready();
        }
    }

    fn hear(&mut self, now: Instant, message: Down) {
        match message {
            Down::Start { attempt, attendees } => {
                self.attempt = attempt;
                match self.work {
                    Work::Prepared => {
                        (self.work, self.listening) = (Work::Running, false);
                        self.order(Order::Launch { attempt, attendees });
                    }
                    // Our stop crossed the start, so the hub now waits for this.
                    Work::Ended => self.send(Up::Ended { attempt }),
                    _ => {}
                }
            }
            Down::Halt(because) => {
                self.halted = Some((because.clone(), now));
                self.halt_for(now, because);
            }
            Down::Hurry => self.hurry(now),
            Down::Restart { attempt } => {
                self.attempt = attempt;
                self.halted = None;
                self.failure.take_if(|failure| failure.cause.may_pass());
            }
            Down::WindUp(outcome, uploaders) => {
                (self.verdict, self.uploaders) = (Some(outcome), uploaders);
            }
            Down::Note { from, text } => self.order(Order::Note { from, text }),
            Down::Left { seat } => self.order(Order::Left { seat }),
            Down::Over(outcome) => self.leave(outcome),
            Down::Warn { signal } if self.work == Work::Running => {
                self.order(Order::Warn { signal })
            }
            Down::Waiting(news) => self.order(Order::Say(news)),
            Down::Warn { .. } | Down::OpenShell { .. } | Down::Roll(_) | Down::Beat => {}
        }
    }

    fn tick(&mut self, now: Instant, idle: Duration) {
        if self.kill_at.take_if(|at| now >= *at).is_some() {
            self.order(Order::Kill);
        }
        let leader = || self.rules.label(self.rules.hub);
        match &mut self.link {
            Link::Up { heard }
                if self.seat != self.rules.hub
                    && now >= *heard + self.rules.limits.peer_timeout =>
            {
                let heard = *heard;
                self.lose_hub(now, heard, Loss::Silent);
            }
            Link::Up { .. } if now >= self.next_beat => {
                self.next_beat = now + self.rules.beat_interval();
                let running = self.work == Work::Running;
                let idle = if running { idle } else { Duration::ZERO };
                self.send(Up::Beat { idle, listening: running && self.listening });
            }
            Link::Dialling { deadline, why, .. } if now >= *deadline => {
                let limit = format_duration(self.rules.limits.join_timeout);
                let error = Error::infrastructure(format!(
                    "could not join the leader `{}` within {limit} ({why})",
                    leader()
                ))
                .hint("read the leader's log first; if it was still pulling the image, raise --join-timeout");
                self.leave(Err(self.failure.clone().unwrap_or(error.into())));
            }
            Link::Dialling { reminder, why, .. } => {
                let is_due = reminder.is_due(now);
                if is_due {
                    let news = format!("waiting for the leader `{}` ({why})", leader());
                    self.order(Order::Say(news));
                }
            }
            _ => {}
        }
    }

    fn lose_hub(&mut self, now: Instant, since: Instant, loss: Loss) {
        let lost = self.rules.lost(self.rules.hub, loss);
        let own_setback = self.failure.clone().filter(|failure| !failure.cause.may_pass());
        let cause = match (&self.verdict, &self.halted) {
            (Some(Err(failure)), _) => failure.clone(),
            (None, Some((Some(failure), at))) if !explains(since, failure, *at) => failure.clone(),
            // A rank's failure that the hub never confirmed is most likely the result of its loss.
            _ => self.stop.clone().or(own_setback.clone()).unwrap_or(lost),
        };
        let job_finished = matches!(self.halted, Some((None, _)));
        let may_restart = self.rules.may_restart(self.attempt, &cause)
            && own_setback.is_none()
            && self.stop.is_none()
            && self.verdict.is_none()
            && !job_finished;
        if matches!(self.work, Work::Running) || !may_restart {
            self.halt(now, SIGTERM, Some(cause.clone()));
        }
        if self.stop.is_none() {
            self.hurry(now);
        }
        if may_restart {
            self.order(Order::Say(format!("{}; waiting for it to come back", cause.summary)));
            self.attempt += 1;
            (self.failure, self.halted) = (None, None);
            self.link = Link::dialling(&self.rules, now);
            self.actions.extend([Action::HangUp, Action::Dial { attempt: self.attempt }]);
        } else {
            self.leave(Err(cause));
        }
    }

    /// Takes the steps that follow from the state alone.
    fn advance(&mut self, now: Instant) {
        let undisturbed = self.failure.is_none() && self.stop.is_none() && self.halted.is_none();
        match (self.verdict.clone(), self.work) {
            (Some(verdict), Work::Preparing | Work::Prepared | Work::Running) => {
                self.halt(now, SIGTERM, verdict.err());
            }
            (Some(verdict), Work::Ended) => {
                self.work = Work::WindingUp;
                let uploaders = std::mem::take(&mut self.uploaders);
                self.order(Order::WindUp { succeeded: verdict.is_ok(), uploaders });
            }
            (Some(verdict), Work::WoundUp) if matches!(self.link, Link::Gone) => {
                self.work = Work::Exited;
                self.order(Order::Exit(verdict));
            }
            (None, Work::Ended) if undisturbed => {
                self.order(Order::Reset { attempt: self.attempt });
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
            let limits = &self.rules.limits;
            // Only ranks have a checkpoint to save, and only the platform knows how long they have.
            let patient =
                self.work == Work::Running && because.as_ref().is_some_and(Failure::is_stop);
            let grace = if patient { limits.stop_grace } else { Some(limits.failure_grace) };
            (self.work, self.kill_at) = (Work::Halting, grace.map(|grace| now + grace));
            self.order(Order::Halt { signal, because });
        }
    }

    fn hurry(&mut self, now: Instant) {
        if self.work == Work::Halting && self.stop.is_none() {
            self.kill_at.get_or_insert(now + self.rules.limits.failure_grace);
        }
    }

    fn become_ready(&mut self) {
        self.work = Work::Prepared;
        self.send(Up::Ready(self.login.clone()));
    }

    fn leave(&mut self, outcome: Outcome) {
        (self.link, self.verdict) = (Link::Gone, Some(outcome));
        self.actions.push(Action::HangUp);
        self.order(Order::Left { seat: self.rules.hub });
    }

    fn send(&mut self, message: Up) {
        if matches!(self.link, Link::Up { .. }) {
            self.actions.push(Action::Send(message));
        }
    }

    fn order(&mut self, order: Order) {
        self.actions.push(Action::Order(order));
    }
}

impl Link {
    fn dialling(rules: &Rules, now: Instant) -> Self {
        Self::Dialling {
            deadline: now + rules.limits.join_timeout,
            reminder: Reminder::new(now),
            why: "no answer yet".to_owned(),
        }
    }
}
