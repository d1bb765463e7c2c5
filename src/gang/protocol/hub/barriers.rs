//! Moves the job on to its next phase when every node is through the current one.

use std::time::Instant;

use humantime::format_duration;

use super::state::{Hub, Phase};
use crate::base::outcome::{Failure, Outcome};
use crate::gang::protocol::ids::Counters;
use crate::gang::protocol::membership::JoinedNode;
use crate::gang::protocol::message::{Down, Members, Reason, Uploaders};
use crate::gang::protocol::rules::whole_seconds;

/// From this many restarts without a new save on, the log says that the job is stuck.
const FRUITLESS_RESTARTS: u32 = 3;

impl Hub {
    pub(super) fn pass_barriers(&mut self, now: Instant) {
        while self.pass_barrier(now) {}
    }

    fn pass_barrier(&mut self, now: Instant) -> bool {
        let all = |through: fn(&JoinedNode) -> bool| self.nodes.iter().all(through);
        let waited = now - self.since;
        match &self.phase {
            Phase::Gathering if self.seating.is_some() => return self.seat(now),
            Phase::Gathering if !self.nodes.is_short() && all(|node| node.ready.is_some()) => {
                self.catch_up();
                self.start_servers(now);
            }
            Phase::StartingServers(members)
                if waited >= self.rules.server_wait() || all(|n| !n.is_starting_server()) =>
            {
                self.start_others(now, members.clone());
            }
            Phase::Running if self.has_finished() => self.halt(now, Reason::Finished),
            Phase::Halting(reason) if all(|node| !node.running) => {
                self.end_attempt(now, reason.clone());
            }
            Phase::WindingUp(outcome) if all(|node| node.wound_up) => {
                let outcome = outcome.clone();
                self.send(|_| true, Down::Over(outcome.clone()));
                self.enter(now, Phase::Announcing(outcome));
            }
            Phase::Announcing(_) if self.has_announced(now) => self.enter(now, Phase::Done),
            _ => return false,
        }
        true
    }

    /// Who keeps the others at the current barrier, if anyone does.
    pub(super) fn describe_wait(&self, now: Instant) -> Option<String> {
        let (what, is_late): (_, &dyn Fn(&JoinedNode) -> bool) = match self.phase {
            Phase::Gathering if self.nodes.is_short() => {
                let missing = self.nodes.name_missing().unwrap_or("more".into());
                return Some(format!("{} have joined; waiting for {missing}", self.nodes.count()));
            }
            Phase::Gathering if self.seating.is_some() => {
                let seating = self.seating.as_ref()?;
                if let Some(left) = seating.inherited_wait(now, &self.nodes) {
                    let left = whole_seconds(left);
                    return Some(format!(
                        "waiting up to {left} for the last attempt's nodes, whose ranks may still run"
                    ));
                }
                if let Some(left) =
                    seating.last_call().and_then(|it| it.checked_duration_since(now))
                {
                    let (count, left) = (self.nodes.count(), whole_seconds(left));
                    return Some(format!("{count} have joined; waiting {left} for more"));
                }
                ("enough nodes have joined; still preparing:", &|node| node.ready.is_none())
            }
            Phase::Gathering => {
                ("all nodes have joined; still preparing:", &|node| node.ready.is_none())
            }
            Phase::StartingServers(_) => {
                ("waiting for a server to listen on", &JoinedNode::is_starting_server)
            }
            Phase::Running => {
                ("waiting for data to be staged on", &|node| self.nodes.is_being_seated(node))
            }
            Phase::Halting(_) => ("waiting for processes to end on", &|node| node.running),
            Phase::Securing => {
                ("waiting for the last save to be stored from", &|node| node.leaves.is_some())
            }
            // A set-up step that was interrupted ends in this phase.
            Phase::WindingUp(_) => ("waiting for processes or uploads to end on", &|n| !n.wound_up),
            Phase::Announcing(_) | Phase::Done => return None,
        };
        Some(format!("{what} {}", self.nodes.name(is_late)?))
    }

    /// Whether no further attempt will follow, as far as is known.
    pub(super) fn is_ending(&self) -> bool {
        match &self.phase {
            Phase::Halting(Reason::Failure(it)) => self.last_attempt || !it.cause.is_retryable(),
            Phase::Halting(Reason::Finished) => true,
            Phase::WindingUp(_) | Phase::Announcing(_) | Phase::Done => true,
            _ => false,
        }
    }

    /// In a job where no node is awaited, all are.
    fn has_finished(&self) -> bool {
        let members = || self.nodes.iter().filter(|node| node.takes_part);
        let any_awaited = members().any(|node| node.registration.awaited);
        members().all(|node| node.finished || (any_awaited && !node.registration.awaited))
    }

    fn has_announced(&self, now: Instant) -> bool {
        let (waited, patience) = (now - self.since, self.rules.latecomer_wait());
        // A node that joins a moment too late should end with the job, not wait for nobody.
        let expects_latecomers = match self.seating {
            Some(_) => self.nodes.may_get_more() && now < self.born + patience,
            None => self.nodes.is_short() && waited < patience,
        };
        (!expects_latecomers || !self.stopped.is_empty() || self.gave_up_waiting)
            && (self.nodes.iter().next().is_none() || waited >= self.rules.silence_limit() * 2)
    }

    /// A leader that has come back counts from zero, and the other nodes know better.
    pub(super) fn catch_up(&mut self) {
        let known = self.nodes.iter().map(|node| node.past.counters);
        self.counters = known.fold(self.counters, Counters::latest);
    }

    pub(super) fn start_servers(&mut self, now: Instant) {
        (self.blamed, self.has_lost_member) = (None, false);
        let members = self.nodes.participants();
        // A server that runs without a gang has nobody to hold back.
        if members.len() == 1 {
            self.start(|node| node.takes_part, members);
            return self.enter(now, Phase::Running);
        }
        self.start(JoinedNode::is_server, members.clone());
        self.enter(now, Phase::StartingServers(members));
    }

    /// A server may use another port than the one that it was given, so a late one is no failure.
    fn start_others(&mut self, now: Instant, members: Members) {
        if let Some(late) = self.describe_wait(now) {
            let limit = format_duration(self.rules.server_wait());
            self.say(format!(
                "gave up {late} after {limit}, and starting the other nodes; \
                 if a server is only slow, raise --peer-timeout"
            ));
        }
        self.start(|node| node.takes_part && !node.is_server(), members);
        self.enter(now, Phase::Running);
    }

    fn start(&mut self, chosen: fn(&JoinedNode) -> bool, members: Members) {
        self.nodes.mark_started(chosen);
        self.send(chosen, Down::Start(self.counters, members));
    }

    fn end_attempt(&mut self, now: Instant, reason: Reason) {
        let is_ending = self.is_ending();
        match reason {
            Reason::Finished => self.wind_up(now, Ok(())),
            Reason::Failure(failure) if is_ending => self.wind_up(now, Err(failure)),
            Reason::Change(_) if self.rules.keeps_checkpoints => {
                let leaving = self.nodes.iter().filter(|node| node.leaves.is_some());
                let leaving = leaving.map(|node| node.link.node).collect();
                self.send_to(self.rules.hub, Down::Secure(leaving));
                self.enter(now, Phase::Securing);
            }
            Reason::Change(_) => self.restart(now, None),
            Reason::Failure(_) if self.has_lost_member || self.replaces_blamed(now) => {
                self.restart(now, None);
            }
            Reason::Failure(failure) if self.rules.may_restart(self.counters, &failure) => {
                self.restart(now, Some(failure));
            }
            Reason::Failure(failure) => self.wind_up(now, Err(failure)),
        }
    }

    /// `paid_for` is the failure that the budget is spent on. A change of members is free.
    pub(super) fn restart(&mut self, now: Instant, paid_for: Option<Failure>) {
        if let Err(hopeless) = self.send_off_leavers() {
            return self.wind_up(now, Err(hopeless));
        }
        self.counters.epoch.0 += 1;
        self.counters.restarts += u32::from(paid_for.is_some());
        self.send(|_| true, Down::Restart(self.counters, paid_for));
        self.restarts_since_save += 1;
        let count = self.restarts_since_save;
        if self.rules.keeps_checkpoints && count >= FRUITLESS_RESTARTS {
            self.say(format!(
                "the job is not getting anywhere: {count} restarts in a row have had no new \
                 checkpoint; save more often, or look for what ends each attempt"
            ));
        }
        self.gather(now);
    }

    fn wind_up(&mut self, now: Instant, outcome: Outcome) {
        let has_files = |node: &JoinedNode| !node.is_expendable || node.attempts > 0;
        let uploading = self.nodes.iter().filter(|it| it.registration.uploads && has_files(it));
        let nodes = uploading.map(|node| node.link.node).collect();
        let all_here = self.lost_uploaders.iter().all(|&id| self.nodes.get(id).is_some());
        self.send(|_| true, Down::WindUp(outcome.clone(), Uploaders { nodes, all_here }));
        self.enter(now, Phase::WindingUp(outcome));
    }
}
