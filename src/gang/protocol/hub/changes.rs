//! What the hub of an elastic job does when nodes come and go.

use std::time::{Duration, Instant};

use super::state::{Hub, Phase};
use crate::base::error::Error;
use crate::base::outcome::{Cause, Failure};
use crate::base::plural::counted;
use crate::gang::protocol::ids::NodeId;
use crate::gang::protocol::membership::{JoinedNode, first_few};
use crate::gang::protocol::message::{Change, Down, Reason};
use crate::gang::protocol::rules::{Loss, SIGTERM};

/// With the usual grace period after it, this is the two minutes of a spot notice.
const NOTICE_PATIENCE: Duration = Duration::from_secs(90);

impl Hub {
    /// Starts an attempt if it is time for one, and returns whether it was.
    pub(super) fn seat(&mut self, now: Instant) -> bool {
        let Some(seating) = &mut self.seating else { return false };
        let before = seating.seated;
        let Some(ranked) = seating.choose(now, &self.nodes) else { return false };
        self.catch_up();
        let summary = self.describe_change(before, &ranked);
        self.nodes.seat(&ranked);
        // Their files were of an attempt that has been given up.
        self.lost_uploaders.clear();
        let change = Change { counters: self.counters, nodes: ranked.len(), summary };
        self.send(|_| true, Down::Changed(change));
        self.send(|node| !node.takes_part && node.ready.is_some(), Down::StandBy);
        self.start_servers(now);
        true
    }

    /// `None` if the attempt has the members of the one before it.
    fn describe_change(&mut self, before: Option<usize>, ranked: &[NodeId]) -> Option<String> {
        let is_new = |id: &NodeId| self.nodes.get(*id).is_some_and(|node| !node.takes_part);
        let arrivals = ranked.iter().enumerate().filter(|(_, id)| before.is_some() && is_new(id));
        let mut events = Vec::from_iter(first_few(self.departures.drain(..), |event| event));
        events.extend(first_few(arrivals, |(rank, &id)| {
            format!("{} comes in with node rank {rank}", self.nodes.label(id))
        }));
        if events.is_empty() && before.is_some() {
            return None;
        }
        let mut summary =
            format!("attempt {} has {}", self.counters.epoch.0, counted(ranked.len(), "node"));
        if let spares @ 1.. = self.nodes.trainers() - ranked.len() {
            summary += &format!(" and {}", counted(spares, "spare"));
        }
        match before {
            Some(before) if before != ranked.len() => summary += &format!(", after {before}"),
            None if self.counters.epoch.0 > 0 => events.insert(0, "the leader is back".into()),
            _ => {}
        }
        Some(if events.is_empty() { summary } else { format!("{summary}: {}", events.join("; ")) })
    }

    /// Tells a node that has joined during an attempt which one that is.
    pub(super) fn brief(&mut self, id: NodeId) {
        if let Some(nodes) = self.seating.as_ref().and_then(|seating| seating.seated) {
            let change = Change { counters: self.counters, nodes, summary: None };
            self.send_to(id, Down::Changed(change));
        }
    }

    /// For a node that has just become ready.
    pub(super) fn note_spare(&mut self, now: Instant, id: NodeId) {
        let Some((seating, node)) = self.seating.as_ref().zip(self.nodes.get(id)) else { return };
        if node.takes_part || !matches!(self.phase, Phase::StartingServers(_) | Phase::Running) {
            return;
        }
        let prospect = match () {
            () if !seating.welcomes(now, node) => {
                ", and has to stay for a while before the job takes it, as nodes keep being lost"
            }
            () if !seating.has_room() => "",
            () if self.rules.keeps_checkpoints => ", and the job grows after its next save",
            () => ", and the job will grow",
        };
        self.say(format!("node {} is ready as a spare{prospect}", self.nodes.label(id)));
        self.send_to(id, Down::StandBy);
    }

    pub(super) fn note_save(&mut self, now: Instant) {
        self.restarts_since_save = 0;
        self.seating.iter_mut().for_each(|seating| seating.note_save(&self.nodes));
        self.grow_if_due(now, true);
    }

    pub(super) fn grow_if_due(&mut self, now: Instant, has_saved: bool) {
        let (Some(seating), Phase::Running) = (&mut self.seating, &self.phase) else { return };
        seating.note_running_for(now - self.since);
        if has_saved != self.rules.keeps_checkpoints {
            return;
        }
        let newcomers = seating.newcomers(now, &self.nodes, has_saved);
        // Once a node has finished, the others are about to.
        let is_nearly_over = |node: &JoinedNode| node.takes_part && node.trains() && node.finished;
        if newcomers.is_empty() || self.nodes.iter().any(is_nearly_over) {
            return;
        }
        let summary = format!("the job grows by {}", counted(newcomers.len(), "node"));
        self.halt(now, Reason::Change(as_stop(summary)));
        // No platform ends the wait for these ranks.
        self.send(|node| node.running, Down::Hurry);
    }

    /// A platform ends the wait for the ranks by killing the node that it gave notice. Nobody may.
    pub(super) fn hurry_if_overdue(&mut self, now: Instant) {
        let is_overdue = matches!(self.phase, Phase::Halting(Reason::Change(_)))
            && now >= self.since + NOTICE_PATIENCE
            && !self.nodes.iter().any(|node| node.leaves.is_some() && node.running);
        if is_overdue && !std::mem::replace(&mut self.has_hurried, true) {
            self.send(|node| node.running, Down::Hurry);
        }
    }

    /// For a node that has got a stop signal. SIGTERM to a member is a notice.
    pub(super) fn goes_on_without_stopped(
        &mut self,
        now: Instant,
        id: NodeId,
        stop: &Failure,
    ) -> bool {
        let Some(node) = self.nodes.get(id).filter(|node| node.is_expendable) else { return false };
        let Cause::Stopped { signal } = stop.cause else { return false };
        let may_leave = match self.is_in_attempt(node) {
            true => signal == SIGTERM && !self.is_ending(),
            false => !self.is_ending() || node.attempts == 0,
        };
        if may_leave {
            let signal = crate::base::outcome::signal_name(signal);
            let label = self.nodes.label(id);
            let summary = format!("node {label} got {signal}, and leaves the job");
            self.let_go(now, id, Failure { summary, ..stop.clone() });
        }
        may_leave
    }

    /// A newcomer that cannot prepare or start must not end a job that was running without it.
    pub(super) fn goes_on_without_failed(
        &mut self,
        now: Instant,
        id: NodeId,
        failure: &Failure,
    ) -> bool {
        let Some(node) = self.nodes.get(id).filter(|node| node.is_expendable) else { return false };
        let Some(size) = self.rules.elastic.filter(|_| !failure.cause.is_retryable()) else {
            return false;
        };
        let has_begun = self.seating.as_ref().is_some_and(|it| it.seated.is_some())
            || self.nodes.iter().any(|node| node.past.counters.epoch.0 > 0);
        let may_leave = match self.is_in_attempt(node) {
            true => node.attempts == 1 && self.nodes.has_veteran() && !self.is_ending(),
            false if self.is_ending() => node.attempts == 0,
            // A mistake that every node has should end a new job at once.
            false => has_begun || self.nodes.trainers() > size.min,
        };
        if may_leave {
            self.let_go(now, id, failure.clone());
        }
        may_leave
    }

    /// For an expendable node that has been lost.
    pub(super) fn go_on_without(
        &mut self,
        now: Instant,
        node: &JoinedNode,
        failure: Failure,
        loss: Loss,
        since: Instant,
        was_short: bool,
    ) {
        let Some(seating) = &mut self.seating else { return };
        if node.running && loss == Loss::Silent {
            seating.wait_out_ranks(now);
        }
        if node.leaves.is_some() {
            return;
        }
        let is_hopeless = seating.note_loss(&node.registration) && self.nodes.is_short();
        if is_hopeless {
            let message = format!("{}, again and again, and the job needs it", failure.summary);
            let hint = "replace that node, or lower the MIN of --nnodes";
            self.fail(now, Error::infrastructure(message).hint(hint).into());
        } else if self.is_in_attempt(node) {
            self.departures.push(failure.summary.clone());
            // One whose processes had all ended is not why the others' did.
            if node.running || !matches!(self.phase, Phase::Halting(Reason::Failure(_))) {
                self.has_lost_member = true;
                self.blame(now, since, failure);
            } else if matches!(&self.phase, Phase::Halting(Reason::Failure(it)) if *it == failure) {
                self.has_lost_member = true;
            }
        } else {
            self.note_absence(now, node, failure.summary, was_short);
        }
    }

    /// Whether the node on which this attempt failed gives its place to a spare.
    pub(super) fn replaces_blamed(&mut self, now: Instant) -> bool {
        let Some((seating, id)) = self.seating.as_mut().zip(self.blamed) else { return false };
        let gives_way = seating.note_failure(now, id, &self.nodes);
        if let Some(node) = self.nodes.get_mut(id).filter(|_| gives_way) {
            (node.keeps_failing, self.has_lost_member) = (true, true);
            let label = self.nodes.label(id);
            self.departures.push(format!("node {label} keeps failing, and gives up its place"));
        }
        gives_way
    }

    /// Between two attempts. The error is the job's, which has had too many setbacks.
    pub(super) fn send_off_leavers(&mut self) -> Result<(), Failure> {
        if self.has_lost_member {
            self.note_setback()?;
        }
        let leavers = self.nodes.iter().filter_map(|it| Some((it.link.node, it.leaves.clone()?)));
        for (id, why) in Vec::from_iter(leavers) {
            self.send_off(id, why);
        }
        Ok(())
    }

    fn is_in_attempt(&self, node: &JoinedNode) -> bool {
        node.takes_part && !matches!(self.phase, Phase::Gathering)
    }

    /// A member stays until every rank has ended, as it may hold a part of their last save.
    fn let_go(&mut self, now: Instant, id: NodeId, why: Failure) {
        let Some(node) = self.nodes.get(id).filter(|node| node.leaves.is_none()) else { return };
        let mut news = why.summary.clone();
        if !why.is_stop() {
            news = format!("node {} leaves the job: {news}", self.nodes.label(id));
        }
        if !self.is_in_attempt(node) {
            let was_short = self.nodes.is_short();
            if let Some(node) = self.send_off(id, why) {
                self.note_absence(now, &node, news, was_short);
            }
            return;
        }
        if let Some(seating) = &mut self.seating {
            seating.note_loss(&node.registration);
        }
        let is_notice = why.is_stop();
        self.nodes.get_mut(id).into_iter().for_each(|node| node.leaves = Some(why.clone()));
        self.departures.push(news.clone());
        self.has_lost_member = true;
        if matches!(self.phase, Phase::StartingServers(_) | Phase::Running) {
            self.halt(now, Reason::Change(as_stop(news)));
        }
        if !is_notice {
            self.send(|node| node.running, Down::Hurry);
        }
    }

    fn send_off(&mut self, id: NodeId, why: Failure) -> Option<JoinedNode> {
        self.send_to(id, Down::Over(Err(why)));
        let node = self.nodes.remove(id);
        self.send_to(self.rules.hub, Down::Lost(id));
        node
    }

    /// For a node that has gone while it had no ranks.
    fn note_absence(&mut self, now: Instant, node: &JoinedNode, news: String, was_short: bool) {
        if node.takes_part {
            self.departures.push(news.clone());
        }
        self.say(news);
        if matches!(self.phase, Phase::Gathering) && !was_short && self.nodes.is_short() {
            match self.note_setback() {
                Ok(()) => self.gather(now),
                Err(hopeless) => self.fail(now, hopeless),
            }
        }
    }

    fn note_setback(&mut self) -> Result<(), Failure> {
        let Some(count) = self.seating.as_mut().and_then(|it| it.note_setback()) else {
            return Ok(());
        };
        let mut message = format!("the job has lost a node {count} times without getting anywhere");
        message.extend(self.departures.last().map(|last| format!("; the last time, {last}")));
        let hint = "read those nodes' logs; with --checkpoint, each new save counts as progress";
        Err(Error::infrastructure(message).hint(hint).into())
    }
}

/// Ranks get a change of members as they would a stop, so that they can save.
fn as_stop(summary: String) -> Failure {
    Failure::new(Cause::Stopped { signal: SIGTERM }, summary)
}
