//! Stands in for the clock and the platform: starts containers, and does them harm.

use std::rc::Rc;

use super::world::{Container, Life, Local, PEER_TIMEOUT_STEPS, World};
use crate::base::error::Error;
use crate::base::outcome::{Cause, Failure};
use crate::gang::protocol::action::{Event, Report};
use crate::gang::protocol::endpoint::Endpoint;
use crate::gang::protocol::ids::NodeId;
use crate::gang::protocol::message::Login;
use crate::gang::protocol::rules::TICK;

/// Far beyond the sum of every timeout, over every attempt.
const MAX_STEPS: u32 = 6000;
/// After this, only a node that flaps is started again.
const LAST_RESTART: u32 = 200;

impl World {
    pub fn run(&mut self) {
        let size = self.nodes.len();
        while self.nodes.iter().any(|node| node.container.is_some() || node.starts_at.is_some()) {
            assert!(self.step < MAX_STEPS, "hang");
            (0..size).for_each(|node| self.start_or_harm(node));
            // Several rounds share one instant, so that messages cross in every order.
            for _ in 0..size * 2 {
                let node = self.rng.below(size);
                match self.rng.below(4) {
                    0 => self.deliver(node, false),
                    1 => self.dial(node),
                    _ => self.work(node),
                }
            }
            for node in 0..size {
                if self.faults.only_blips || self.rng.chance(0.75) {
                    self.dial(node);
                    self.deliver(node, true);
                }
                self.tick(node);
            }
            (self.now, self.step) = (self.now + TICK, self.step + 1);
        }
    }

    fn start_or_harm(&mut self, node: usize) {
        if self.nodes[node].starts_at.take_if(|at| *at <= self.step).is_some() {
            self.start(node);
        }
        let is_expendable = self.rules.elastic.is_some() && node > 0 && self.role(node).trains();
        let (faults, flaps) = (&self.faults, self.nodes[node].flaps);
        let Some(container) = &mut self.nodes[node].container else { return };
        let mut strikes = |kind: bool| kind && self.rng.chance(faults.hazard);
        if container.has.killed_by_platform_at == Some(self.step) || strikes(faults.crashes) {
            self.crash(node);
        } else if strikes(faults.cuts) {
            let steps = 1 + self.rng.steps(PEER_TIMEOUT_STEPS * 3);
            self.cut(node, steps);
        } else if strikes(faults.resets) {
            self.reset(node);
        } else if strikes(faults.stops) {
            // A notice may come from a person, who kills nothing. This node's own ranks obey it.
            container.has.is_only_warned |=
                is_expendable && container.has.signals == 0 && self.rng.chance(0.3);
            if !container.has.is_only_warned {
                container.has.killed_by_platform_at.get_or_insert(self.step + 50);
            }
            let signal = if container.has.is_only_warned || self.rng.chance(0.9) { 15 } else { 2 };
            let stop = Failure::new(Cause::Stopped { signal }, format!("n{node} stopped"));
            self.tell(node, Event::Report(Report::Stopped(stop)));
        } else if flaps && self.rng.chance(0.07) {
            self.crash(node);
        } else if self.faults.only_blips && self.rng.chance(0.2 / self.nodes.len() as f64) {
            self.blip(node);
        }
    }

    fn start(&mut self, node: usize) {
        self.containers += 1;
        let local = Rc::new(Local { node, container: self.containers, ..Local::default() });
        let mut registration = self.nodes[node].registration.clone();
        if !self.rules.listed.contains_key(&registration.id) {
            registration.id = NodeId(1000 + self.containers as usize);
        }
        self.ids.insert(registration.id, node);
        let prepared = match self.fails(1.0) {
            true => Report::Failed(Error::data(format!("n{node} has bad data")).into()),
            false => Report::Prepared(Login::default()),
        };
        let (rules, own) = (self.rules.clone(), registration.clone());
        self.nodes[node].container = Some(Box::new(Container {
            endpoint: Endpoint::new(self.now, rules, own, local.clone()),
            registration,
            local,
            has: Life { pending: [prepared].into(), ..Life::default() },
        }));
        self.tell(node, Event::Tick);
    }

    fn crash(&mut self, node: usize) {
        let (container, silently) =
            (self.nodes[node].container.take().unwrap(), self.rng.chance(0.3));
        self.hang_up(container.local.container, silently);
        let goes_on = self.nodes[node].flaps && self.serial(self.hub()).is_some();
        if goes_on || (self.step < LAST_RESTART && self.rng.chance(0.6)) {
            self.nodes[node].starts_at = Some(self.step + 1 + self.rng.steps(19));
        }
    }

    fn tick(&mut self, node: usize) {
        let Some(container) = &mut self.nodes[node].container else { return };
        let Container { has, local, registration, .. } = &mut **container;
        let is_idle = has.running && has.pending.is_empty() && !has.is_held;
        local.idle.set(if is_idle { local.idle.get() + TICK } else { Default::default() });
        if has.listens_at == Some(self.step) && has.running {
            local.listens.set(true);
            let attempt = self.attempts.get_mut(has.launched.last().unwrap()).unwrap();
            attempt.listening.insert(registration.id);
        }
        let is_training = has.running && has.signals == 0 && !is_idle && !has.is_held;
        if is_training
            && node == self.hub()
            && self.rules.keeps_checkpoints
            && self.rng.chance(0.08)
        {
            self.is_saving = true;
            self.tell(node, Event::Report(Report::Saved));
            self.is_saving = false;
        }
        if self.rng.chance(0.02 / self.nodes.len() as f64) {
            self.tell(node, Event::StatusWanted);
        }
        if self.rng.chance(0.15) {
            self.send_note(node);
        }
        self.tell(node, Event::Tick);
    }
}
