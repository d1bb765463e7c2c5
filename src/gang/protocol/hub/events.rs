//! What the hub does when a node joins, speaks or is lost, and when time passes.

use std::time::{Duration, Instant};

use humantime::format_duration;

use super::state::{Effect, Hub, Phase};
use crate::base::error::Error;
use crate::base::outcome::{Cause, Failure};
use crate::gang::protocol::ids::{LinkId, NodeId};
use crate::gang::protocol::membership::Join;
use crate::gang::protocol::message::{Down, Reason, Up, Uploaders};
use crate::gang::protocol::rules::Loss;

/// When a scheduler signals every node within this time, the ranks get one warning.
const SAME_WARNING_WINDOW: Duration = Duration::from_secs(1);
const LOOK_UP_INTERVAL: Duration = Duration::from_secs(2);

impl Hub {
    pub fn admit(&mut self, now: Instant, link: LinkId, join: Join) {
        let strikes = self.seating.as_ref().map(|it| it.strikes(&join.registration));
        self.nodes.add(now, link, join, strikes.unwrap_or_default());
        match &self.phase {
            Phase::WindingUp(outcome) => {
                self.send_to(link.node, Down::WindUp(outcome.clone(), Uploaders::default()));
            }
            Phase::Announcing(outcome) => self.send_to(link.node, Down::Over(outcome.clone())),
            Phase::Gathering | Phase::Done => {}
            _ => self.brief(link.node),
        }
    }

    pub fn receive(&mut self, now: Instant, link: LinkId, message: Up) {
        let Some(node) = self.nodes.on_link(link) else { return };
        let (id, current) = (link.node, self.counters.epoch);
        match message {
            Up::Ready(login) => {
                (node.ready, node.ready_since) = (Some(login), now);
                self.note_spare(now, id);
            }
            Up::Seated(epoch) if epoch == current => {
                node.is_seated = true;
                let is_late = |it: &_| self.nodes.is_being_seated(it);
                if matches!(self.phase, Phase::Running) && !self.nodes.iter().any(is_late) {
                    self.send(|node| node.running, Down::Proceed);
                }
            }
            Up::Finished(epoch) => node.finished |= epoch == current,
            Up::Ended(epoch) => node.running &= epoch != current,
            Up::Beat { idle, listening } => {
                node.idle = idle;
                if std::mem::replace(&mut node.listening, listening) == listening {
                    return;
                }
            }
            // A failure while preparing belongs to no attempt, so its epoch does not matter.
            Up::Failed(epoch, _) if epoch != current && node.running => {}
            Up::Failed(_, failure) => {
                if !self.goes_on_without_failed(now, id, &failure) {
                    self.blamed = self.blamed.or(Some(id));
                    self.fail(now, failure);
                }
            }
            Up::Stopped(stop) => {
                if !self.goes_on_without_stopped(now, id, &stop) {
                    self.stopped.push(id);
                    self.blame(now, now, stop);
                }
            }
            Up::Saved => self.note_save(now),
            Up::Secured(epoch) if epoch == current && matches!(self.phase, Phase::Securing) => {
                self.restart(now, None);
            }
            Up::Seated(_) | Up::Secured(_) => {}
            Up::Concluded(result) => {
                node.wound_up = true;
                if let Phase::WindingUp(outcome @ Ok(())) = &mut self.phase {
                    *outcome = result;
                }
                self.announce_leaving(id);
            }
            Up::Note { to, topic, text } => {
                // It may have been lost just before the sender learnt of this attempt.
                for &node in &to {
                    if id == self.rules.hub && self.nodes.get(node).is_none() {
                        self.send_to(id, Down::Lost(node));
                    }
                }
                let links =
                    to.iter().filter_map(|&node| Some(self.nodes.get(node)?.link)).collect();
                let note = Down::Note { from: id, topic, text };
                return self.effects.push_back(Effect::Send(links, note));
            }
            Up::Warned(signal) => return self.warn(now, id, signal),
            Up::Status(status) => return node.status = Some((now, status)),
            Up::StatusWanted => return self.send_to(id, Down::Statuses(self.statuses(now))),
        }
        self.pass_barriers(now);
    }

    pub fn tick(&mut self, now: Instant) {
        let is_short = matches!(self.phase, Phase::Gathering) && self.nodes.is_short();
        if is_short && now >= self.next_look_up {
            self.next_look_up = now + LOOK_UP_INTERVAL;
            self.effects.push_back(Effect::LookUp(self.nodes.missing_hosts()));
        }
        if is_short && now >= self.since + self.rules.timeouts.join {
            self.give_up_waiting(now);
        }
        if matches!(self.phase, Phase::Running) {
            self.check_for_stall(now);
            self.grow_if_due(now, false);
        }
        self.hurry_if_overdue(now);
        if (self.rules.listed.len() > 1 || self.seating.is_some())
            && self.reminder.is_due(now)
            && let Some(news) = self.describe_wait(now)
        {
            self.say(news);
        }
        self.pass_barriers(now);
    }

    /// `since` is when the link last worked.
    pub fn lose(&mut self, now: Instant, link: LinkId, loss: Loss, since: Instant) {
        if self.nodes.on_link(link).is_none() {
            return;
        }
        let (id, was_short) = (link.node, self.nodes.is_short());
        let failure = self.nodes.lost(id, loss);
        let Some(node) = self.nodes.remove(id) else { return };
        self.send_to(self.rules.hub, Down::Lost(id));
        let owed_upload = node.registration.uploads && node.takes_part && !node.wound_up;
        self.lost_uploaders.extend(owed_upload.then_some(id));
        self.announce_leaving(id);
        let is_ending = self.is_ending();
        match &mut self.phase {
            Phase::Halting(finished @ Reason::Finished) if owed_upload => {
                *finished = Reason::Failure(failure.clone());
                if node.is_expendable {
                    self.go_on_without(now, &node, failure, loss, since, was_short);
                }
            }
            Phase::WindingUp(outcome @ Ok(())) if owed_upload => *outcome = Err(failure),
            _ if node.is_expendable && !is_ending => {
                self.go_on_without(now, &node, failure, loss, since, was_short);
            }
            Phase::Gathering if self.rules.may_restart(self.counters, &failure) => {
                self.say(format!("{}; waiting for it to come back", failure.summary));
                self.counters.restart();
                self.gather(now);
            }
            Phase::Halting(_) if !node.running => {}
            _ => self.blame(now, since, failure),
        }
        if self.stopped.contains(&id) || node.leaves.is_some() {
            self.send(|node| node.running, Down::Hurry);
        }
        self.pass_barriers(now);
    }

    /// The leader directs the uploads, so it waits for every node, and every node for it.
    fn announce_leaving(&mut self, id: NodeId) {
        match (&self.phase, self.rules.hub) {
            (Phase::WindingUp(_), hub) if id == hub => self.send(|to| !to.wound_up, Down::Left(id)),
            (Phase::WindingUp(_), hub) if self.nodes.get(hub).is_some_and(|it| !it.wound_up) => {
                self.send_to(hub, Down::Left(id));
            }
            _ => {}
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

    fn give_up_waiting(&mut self, now: Instant) {
        let (count, limit) = (self.nodes.count(), format_duration(self.rules.timeouts.join));
        let mut message = format!("{count} joined within {limit}");
        let mut hint =
            "read that node's log first; if it was still pulling the image, raise --join-timeout";
        match self.nodes.name_missing() {
            Some(missing) => message += &format!("; missing {missing}"),
            None => hint = "start more nodes, lower the MIN of --nnodes, or raise --join-timeout",
        }
        message.extend(self.departures.last().map(|last| format!("; before that, {last}")));
        self.gave_up_waiting = true;
        self.fail(now, Error::infrastructure(message).hint(hint).into());
    }

    fn check_for_stall(&mut self, now: Instant) {
        let Some(limit) = self.rules.timeouts.stall else { return };
        if self.nodes.iter().all(|node| !node.takes_part || node.idle >= limit) {
            let summary = format!(
                "the job stalled: no rank printed or touched its heartbeat file for {}",
                format_duration(limit)
            );
            let hint = "each node's log shows where its processes were; \
                        if such a pause is normal, raise --stall-timeout";
            self.fail(now, Failure::new(Cause::Stalled, summary).hint(hint));
        }
    }
}
