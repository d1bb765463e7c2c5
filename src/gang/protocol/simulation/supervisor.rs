//! Stands in for a node's supervisor and its ranks.

use super::world::{AttemptId, Container, Ending, Life, World};
use crate::base::cluster::Role;
use crate::base::error::Error;
use crate::base::outcome::{Cause, Exit, Failure};
use crate::gang::protocol::action::{Event, Order, Report};
use crate::gang::protocol::message::{Login, Topic};

impl World {
    pub fn work(&mut self, node: usize) {
        let Some(container) = &mut self.nodes[node].container else { return };
        let (id, leader) = (container.registration.id, container.leader());
        let Life { pending, busy_until, uploaders, left, launched, signals, .. } =
            &mut container.has;
        let is_through = self.step >= *busy_until && uploaders.iter().all(|id| left.contains(id));
        let Some(report) =
            (is_through && self.rng.chance(0.6)).then(|| pending.pop_front()).flatten()
        else {
            return;
        };
        match (&report, launched.last().and_then(|id| self.attempts.get_mut(id))) {
            (Report::Seated, Some(attempt)) => _ = attempt.seated.insert(id),
            (Report::Finished, Some(attempt)) if *signals == 0 => _ = attempt.finished.insert(id),
            (Report::WoundUp(Ok(())), _) => _ = self.uploaded.insert((leader, id)),
            (Report::Drained, _) => container.has.running = false,
            _ => {}
        }
        self.tell(node, Event::Report(report));
    }

    /// The leader's go to all, and the others' to the leader. Each is numbered.
    pub fn send_note(&mut self, node: usize) {
        let hub = self.rules.hub;
        let to = match node == hub.0 {
            true => self
                .nodes
                .iter()
                .flat_map(|it| &it.container)
                .map(|it| it.registration.id)
                .collect(),
            false => vec![hub],
        };
        let Some(container) = &mut self.nodes[node].container else { return };
        container.has.notes_sent += 1;
        let link = container.has.link.map_or(0, |(link, _)| link.serial);
        let text = format!("{} {link} {}", container.local.container, container.has.notes_sent);
        self.tell(node, Event::Report(Report::Note { to, topic: Topic::Checkpoint, text }));
    }

    pub fn obey(&mut self, node: usize, container: &mut Container, order: Order) {
        let (leader, has) = (container.leader(), &mut container.has);
        match order {
            Order::Launch { epoch, members } => {
                self.check_launch(container, (leader, epoch), &members);
                self.launch(node, container, (leader, epoch));
            }
            Order::Proceed if self.role(node).trains() => {
                self.check_proceed(container);
                self.train(node, &mut container.has);
            }
            Order::Halt { because, .. } => {
                has.signals += u32::from(has.running);
                assert!(has.signals <= 1, "ranks were signalled twice");
                let is_stop = because.as_ref().is_some_and(Failure::is_stop);
                if because.is_some_and(|it| it.summary.contains("grows")) && node == self.hub() {
                    assert_eq!(self.is_saving, self.rules.keeps_checkpoints, "growth lost work");
                    self.events.insert("growth");
                }
                // Ranks that are stopped save, and exit 0.
                let exits_0 = (is_stop && has.running).then_some(Report::Finished);
                let ends = (has.is_only_warned || !self.fails(5.0)).then_some(Report::Drained);
                has.pending = exits_0.into_iter().chain(ends).collect();
                has.busy_until = self.step + self.rng.steps(3);
            }
            Order::Kill(why) => {
                self.events.extend(why.contains("without").then_some("kill of a cut-off node"));
                (has.pending, has.busy_until, has.is_killing) = ([Report::Drained].into(), 0, true);
            }
            Order::Secure { leaving } => {
                self.events.extend((!leaving.is_empty()).then_some("secured save"));
                has.pending = [Report::Secured].into();
            }
            Order::Reset { paid_for } => {
                if let Some((restarts, failure)) = paid_for {
                    self.check_restart(restarts, &failure);
                }
                has.pending = [Report::Prepared(Login::default())].into();
            }
            Order::WindUp { uploaders, .. } => {
                assert!(!has.running, "an upload began while ranks ran");
                if node == self.hub() {
                    has.uploaders = uploaders.nodes;
                    has.left.push(self.rules.hub);
                }
                let failed = self.fails(1.0).then(|| Error::infrastructure("upload failed").into());
                has.pending = [Report::WoundUp(failed.map_or(Ok(()), Err))].into();
                if node == self.hub() {
                    self.check_wind_up(container);
                }
            }
            Order::Lost(id) => assert!(node == self.hub() || id == self.rules.hub),
            Order::Note { text, .. } => {
                let numbers = Vec::from_iter(text.split(' ').map(|it| it.parse::<u32>().unwrap()));
                let link = has.link.map_or(numbers[1].into(), |(link, _)| link.serial);
                let last = has.notes.insert((numbers[0], link), numbers[2]);
                assert!(
                    last.is_none_or(|last| last + 1 == numbers[2]),
                    "a note was lost or repeated"
                );
            }
            Order::Left(id) => has.left.push(id),
            Order::Changed { summary, .. } => {
                let signs = [("got SIGTERM", "notice"), ("keeps failing", "failing node")];
                self.events.extend(signs.iter().filter(|it| summary.contains(it.0)).map(|it| it.1));
            }
            Order::Say(news) => {
                let is_calm = self.faults.hazard == 0.0 && !self.faults.only_blips;
                assert!(!is_calm || !news.contains("gave up"), "a server went unnoticed");
            }
            Order::Exit(outcome) => {
                assert!(!has.running, "a node left its ranks behind");
                has.has_exited = true;
                let (link, launches) = (has.link.map(|(link, _)| link), has.launched.len());
                self.endings.push(Ending { outcome, leader, link, launches });
            }
            Order::StandBy => assert!(!has.running, "a spare has ranks"),
            Order::Proceed => {}
            Order::Warn { .. } => unreachable!("nobody was warned"),
        }
    }

    fn launch(&mut self, node: usize, container: &mut Container, id: AttemptId) {
        let has = &mut container.has;
        has.launched.push(id);
        has.launched_on = has.link.map(|(link, _)| link);
        (has.running, has.is_killing, has.signals) = (true, false, 0);
        container.local.listens.take();
        let listens = self.role(node) == Role::Ps && !self.fails(10.0);
        has.listens_at = listens.then(|| self.step + 1 + self.rng.steps(10));
        match self.rules.elastic.is_some() && self.role(node).trains() {
            true => (has.pending, has.is_held) = ([Report::Seated].into(), true),
            false => self.train(node, has),
        }
        if self.fails(1.0) {
            has.pending = [Report::Failed(Error::data("cannot restore").into())].into();
        }
    }

    fn train(&mut self, node: usize, has: &mut Life) {
        has.is_held = false;
        let is_long = self.rules.elastic.is_some() || self.faults.only_blips;
        has.busy_until = self.step + if is_long { 10 + self.rng.steps(25) } else { 0 };
        has.pending = if self.nodes[node].is_sick || self.fails(5.0) {
            has.busy_until = self.step + self.rng.steps(10);
            let exit = Exit::Code(node as u8 % 4 + 1);
            [Report::Failed(Failure::new(Cause::Rank { rank: None, exit }, "failed"))].into()
        } else {
            let ends = (self.is_awaited(node) || self.rng.chance(0.2)) && !self.fails(1.0);
            ends.then_some(Report::Finished).into_iter().collect()
        };
    }
}
