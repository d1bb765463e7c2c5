//! The centre of the star: holds the barriers and decides the outcome. No sockets, no clock.

mod attendance;
mod start;

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use humantime::format_duration;

use super::message::{Attendee, Down, Entrant, Login, Up, Uploaders};
use super::rules::{Loss, Reminder, Rules, explains};
use crate::base::cluster::Member;
use crate::base::outcome::{Cause, Failure, Outcome};

/// A scheduler that signals every node means one warning, not one for each.
const SAME_WARNING_WINDOW: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub enum Event {
    /// Only for a seat that `is_vacant`. `reached_at` is the hub's own address on that link.
    Joined {
        entrant: Entrant,
        reached_at: Option<IpAddr>,
    },
    Heard {
        seat: usize,
        message: Up,
    },
    Closed {
        seat: usize,
    },
    /// Why a seat is still vacant.
    Diagnosed {
        seat: usize,
        why: String,
    },
    Tick,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Send { seats: Vec<usize>, message: Down },
    HangUp { seat: usize },
}

#[derive(Debug)]
struct Occupant {
    entrant: Entrant,
    heard: Instant,
    ready: Option<Login>,
    /// It was started in this attempt, and has not yet ended.
    running: bool,
    listening: bool,
    finished: bool,
    wound_up: bool,
    idle: Duration,
}

#[derive(Debug)]
enum Phase {
    Gathering {
        deadline: Instant,
    },
    /// The parameter servers run, and the others wait for them to listen.
    Opening {
        deadline: Instant,
        attendees: Vec<Attendee>,
    },
    Running,
    /// `failure` is `None` once the job has finished.
    Halting {
        failure: Option<Failure>,
        since: Instant,
    },
    WindingUp(Outcome),
    Telling {
        outcome: Outcome,
        farewell_until: Instant,
        latecomers_until: Instant,
    },
    Done,
}

#[derive(Debug)]
pub struct Hub {
    rules: Rules,
    seats: Vec<Option<Occupant>>,
    /// Seats that have not joined since they were last needed, and why not.
    absent: HashMap<usize, String>,
    phase: Phase,
    attempt: u32,
    /// Seats that were stopped from outside.
    stopped: Vec<usize>,
    lost_uploaders: Vec<usize>,
    /// Something besides the first failure has happened that a restart cannot cure.
    last_attempt: bool,
    gave_up_waiting: bool,
    warnings: HashMap<u8, (Instant, Vec<usize>)>,
    own_address: Option<IpAddr>,
    next_beat: Instant,
    /// Starts afresh with each barrier.
    reminder: Reminder,
    actions: Vec<Action>,
}

impl Hub {
    pub fn new(rules: Rules, now: Instant) -> Self {
        let mut hub = Self {
            seats: rules.members.iter().map(|_| None).collect(),
            absent: HashMap::new(),
            phase: Phase::Done,
            attempt: 0,
            stopped: Vec::new(),
            lost_uploaders: Vec::new(),
            last_attempt: false,
            gave_up_waiting: false,
            warnings: HashMap::new(),
            own_address: None,
            next_beat: now,
            reminder: Reminder::new(now),
            actions: Vec::new(),
            rules,
        };
        hub.gather(now);
        hub
    }

    pub fn is_vacant(&self, seat: usize) -> bool {
        self.rules.members.get(seat).is_some_and(|member| member.joins)
            && self.seats[seat].is_none()
    }

    pub fn awaited_seats(&self) -> impl Iterator<Item = usize> {
        self.absent.keys().copied()
    }

    /// Why a seat is vacant, if it is.
    pub fn absence(&self, seat: usize) -> Option<&str> {
        self.is_vacant(seat).then(|| self.absent.get(&seat).map_or("has left", String::as_str))
    }

    /// As far as the join has told.
    pub fn member(&self, seat: usize) -> &Member {
        self.seats[seat]
            .as_ref()
            .map_or(&self.rules.members[seat], |occupant| &occupant.entrant.peer.member)
    }

    pub fn is_done(&self) -> bool {
        matches!(self.phase, Phase::Done)
    }

    pub fn handle(&mut self, now: Instant, event: Event) -> Vec<Action> {
        match event {
            Event::Joined { entrant, reached_at } => self.admit(now, entrant, reached_at),
            Event::Heard { seat, message } => self.hear(now, seat, message),
            Event::Closed { seat } => self.lose(now, seat, Loss::Closed),
            Event::Diagnosed { seat, why } => {
                self.absent.entry(seat).and_modify(|known| *known = why);
            }
            Event::Tick => self.tick(now),
        }
        while self.pass_barrier(now) {}
        std::mem::take(&mut self.actions)
    }

    fn admit(&mut self, now: Instant, entrant: Entrant, reached_at: Option<IpAddr>) {
        let seat = entrant.seat;
        if self.own_address.is_none_or(|address| address.is_loopback()) {
            self.own_address = reached_at.or(self.own_address);
        }
        self.absent.remove(&seat);
        if self.rules.members[seat].host.is_none() {
            self.rules.members[seat].host.clone_from(&entrant.peer.member.host);
        }
        self.seats[seat] = Some(Occupant {
            entrant,
            heard: now,
            ready: None,
            running: false,
            listening: false,
            finished: false,
            wound_up: false,
            idle: Duration::ZERO,
        });
        let news = match &self.phase {
            Phase::WindingUp(outcome) => Down::WindUp(outcome.clone(), Uploaders::default()),
            Phase::Telling { outcome, .. } => Down::Over(outcome.clone()),
            _ => return,
        };
        self.actions.push(Action::Send { seats: vec![seat], message: news });
    }

    fn hear(&mut self, now: Instant, seat: usize, message: Up) {
        let Some(occupant) = &mut self.seats[seat] else { return };
        occupant.heard = now;
        match message {
            Up::Ready(login) => occupant.ready = Some(login),
            Up::Finished { attempt } => occupant.finished |= attempt == self.attempt,
            Up::Ended { attempt } => occupant.running &= attempt != self.attempt,
            Up::Beat { idle, listening } => (occupant.idle, occupant.listening) = (idle, listening),
            // Preparing belongs to no attempt.
            Up::Failed { attempt, failure } if attempt == self.attempt || !occupant.running => {
                self.fail(now, failure);
            }
            Up::Failed { .. } => {}
            Up::Stopped(stop) => {
                self.stopped.push(seat);
                self.blame(now, now, stop);
            }
            Up::Concluded(result) => {
                occupant.wound_up = true;
                if let (Phase::WindingUp(outcome @ Ok(())), Err(failure)) =
                    (&mut self.phase, result)
                {
                    *outcome = Err(failure);
                }
                self.announce_leaving(seat);
            }
            Up::Note { to, text } if self.seats.get(to).is_some_and(Option::is_some) => {
                let message = Down::Note { from: seat, text };
                self.actions.push(Action::Send { seats: vec![to], message });
            }
            Up::Warned { signal } => self.warn(now, seat, signal),
            Up::Status(_) | Up::RollCall | Up::Note { .. } => {}
        }
    }

    /// The hub's node directs the uploads, so it waits for all, and all for it.
    fn announce_leaving(&mut self, seat: usize) {
        if matches!(self.phase, Phase::WindingUp(_)) {
            let hub = self.rules.hub;
            let waiting = self.occupants().filter(|occupant| !occupant.wound_up);
            let seats = waiting.map(|o| o.entrant.seat).filter(|&to| seat == hub || to == hub);
            self.actions
                .push(Action::Send { seats: seats.collect(), message: Down::Left { seat } });
        }
    }

    fn warn(&mut self, now: Instant, seat: usize, signal: u8) {
        match self.warnings.get_mut(&signal) {
            Some((at, seats)) if now < *at + SAME_WARNING_WINDOW && !seats.contains(&seat) => {
                seats.push(seat);
            }
            _ => {
                self.warnings.insert(signal, (now, vec![seat]));
                self.send(|occupant| occupant.running, Down::Warn { signal });
            }
        }
    }

    /// The first failure wins.
    fn fail(&mut self, now: Instant, failure: Failure) {
        match self.phase {
            Phase::Gathering { .. } | Phase::Opening { .. } | Phase::Running => {
                self.halt(now, Some(failure));
            }
            Phase::Halting { .. } => self.last_attempt |= !failure.cause.may_pass(),
            _ => {}
        }
    }

    /// Like `fail`, but an `event` that explains the first failure takes its place.
    fn blame(&mut self, now: Instant, event: Instant, cause: Failure) {
        match &mut self.phase {
            Phase::Halting { failure: Some(first), since } if explains(event, first, *since) => {
                *first = cause;
            }
            _ => self.fail(now, cause),
        }
    }

    fn lose(&mut self, now: Instant, seat: usize, loss: Loss) {
        let Some(occupant) = self.seats[seat].take() else { return };
        let failure = self.rules.lost(seat, loss);
        let owed_upload = occupant.entrant.uploads && !occupant.wound_up;
        self.lost_uploaders.extend(owed_upload.then_some(seat));
        self.announce_leaving(seat);
        match &mut self.phase {
            Phase::Gathering { .. } if self.rules.may_restart(self.attempt, &failure) => {
                let news = format!("{}; waiting for it to come back", failure.summary);
                self.send(|_| true, Down::Waiting(news));
                self.attempt += 1;
                self.gather(now);
            }
            Phase::Halting { failure: finished @ None, .. } if owed_upload => {
                *finished = Some(failure)
            }
            Phase::WindingUp(outcome @ Ok(())) if owed_upload => *outcome = Err(failure),
            Phase::Halting { .. } if !occupant.running => {}
            _ => self.blame(now, if loss == Loss::Silent { occupant.heard } else { now }, failure),
        }
        if self.stopped.contains(&seat) {
            self.send(|occupant| occupant.running, Down::Hurry);
        }
    }

    fn tick(&mut self, now: Instant) {
        let timeout = self.rules.limits.peer_timeout;
        for seat in (0..self.seats.len()).filter(|&seat| seat != self.rules.hub).collect::<Vec<_>>()
        {
            if self.seats[seat].as_ref().is_some_and(|occupant| now >= occupant.heard + timeout) {
                self.actions.push(Action::HangUp { seat });
                self.lose(now, seat, Loss::Silent);
            }
        }
        if now >= self.next_beat {
            self.next_beat = now + self.rules.beat_interval();
            self.send(|_| true, Down::Beat);
        }
        match self.phase {
            Phase::Gathering { deadline } if now >= deadline && !self.absent.is_empty() => {
                self.gave_up_waiting = true;
                self.fail(now, self.join_timeout());
            }
            Phase::Running => self.check_for_stall(now),
            _ => {}
        }
        if self.seats.len() > 1
            && self.reminder.is_due(now)
            && let Some(news) = self.hold_up()
        {
            self.send(|_| true, Down::Waiting(news));
        }
    }

    fn check_for_stall(&mut self, now: Instant) {
        let Some(limit) = self.rules.limits.stall_timeout else { return };
        if self.occupants().all(|occupant| occupant.idle >= limit) {
            let summary = format!(
                "the job stalled: no rank printed or touched its heartbeat file for {}",
                format_duration(limit)
            );
            let hint = "each node's log shows where its processes were; \
                        if such a pause is normal, raise --stall-timeout";
            self.fail(now, Failure::new(Cause::Stalled, summary).hint(hint));
        }
    }

    /// Moves on to the next phase if everyone is through this one.
    fn pass_barrier(&mut self, now: Instant) -> bool {
        let all = |through: fn(&Occupant) -> bool| self.occupants().all(through);
        match &self.phase {
            Phase::Gathering { .. } if self.absent.is_empty() && all(|o| o.ready.is_some()) => {
                self.start_servers(now);
            }
            Phase::Opening { deadline, attendees } if now >= *deadline || all(|o| !o.opens()) => {
                self.start_others(attendees.clone());
            }
            Phase::Running if self.has_finished() => self.halt(now, None),
            Phase::Halting { failure, .. } if all(|o| !o.running) => {
                self.restart_or_wind_up(now, failure.clone());
            }
            Phase::WindingUp(outcome) if all(|o| o.wound_up) => self.tell(now, outcome.clone()),
            Phase::Telling { farewell_until, latecomers_until, .. }
                if (self.absent.is_empty()
                    || !self.stopped.is_empty()
                    || now >= *latecomers_until)
                    && (self.occupants().next().is_none()
                        || now >= *farewell_until.max(latecomers_until)) =>
            {
                self.phase = Phase::Done;
            }
            _ => return false,
        }
        true
    }

    /// In a job where no node is awaited, all are.
    fn has_finished(&self) -> bool {
        let any_awaited = self.occupants().any(|occupant| occupant.entrant.awaited);
        self.occupants().all(|o| o.finished || (any_awaited && !o.entrant.awaited))
    }

    fn gather(&mut self, now: Instant) {
        for seat in (0..self.seats.len()).filter(|&seat| self.is_vacant(seat)).collect::<Vec<_>>() {
            self.absent.entry(seat).or_insert_with(|| "has not connected".to_owned());
        }
        self.enter(now, Phase::Gathering { deadline: now + self.rules.limits.join_timeout });
    }

    fn enter(&mut self, now: Instant, barrier: Phase) {
        (self.phase, self.reminder) = (barrier, Reminder::new(now));
    }

    fn halt(&mut self, now: Instant, failure: Option<Failure>) {
        self.send(|occupant| occupant.running, Down::Halt(failure.clone()));
        self.enter(now, Phase::Halting { failure, since: now });
    }

    fn restart_or_wind_up(&mut self, now: Instant, failure: Option<Failure>) {
        match failure {
            Some(failure)
                if !self.last_attempt && self.rules.may_restart(self.attempt, &failure) =>
            {
                self.attempt += 1;
                self.send(|_| true, Down::Restart { attempt: self.attempt });
                self.gather(now);
            }
            _ => {
                let outcome = failure.map_or(Ok(()), Err);
                let uploading = self.occupants().filter(|occupant| occupant.entrant.uploads);
                let seats = uploading.map(|occupant| occupant.entrant.seat).collect();
                let all_here = self.lost_uploaders.iter().all(|&seat| self.seats[seat].is_some());
                self.send(|_| true, Down::WindUp(outcome.clone(), Uploaders { seats, all_here }));
                self.enter(now, Phase::WindingUp(outcome));
            }
        }
    }

    fn tell(&mut self, now: Instant, outcome: Outcome) {
        self.send(|_| true, Down::Over(outcome.clone()));
        // A node that joins a moment too late should fail with the cause, not wait for nobody.
        let expects_latecomers =
            !self.absent.is_empty() && self.stopped.is_empty() && !self.gave_up_waiting;
        let wait = if expects_latecomers { self.rules.latecomer_wait() } else { Duration::ZERO };
        self.phase = Phase::Telling {
            outcome,
            // Members hang up once they have read it; closing sooner could discard it.
            farewell_until: now + self.rules.limits.peer_timeout,
            latecomers_until: now + wait,
        };
    }

    fn occupants(&self) -> impl Iterator<Item = &Occupant> {
        self.seats.iter().flatten()
    }

    fn send(&mut self, to: fn(&Occupant) -> bool, message: Down) {
        let seats = self.occupants().filter(|o| to(o)).map(|o| o.entrant.seat).collect();
        self.actions.push(Action::Send { seats, message });
    }
}
