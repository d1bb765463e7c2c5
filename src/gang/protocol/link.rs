//! One end of a link, which outlives its connections and delivers each message once, in order.
//!
//! Each end keeps what it has sent until a pulse acknowledges it. A new connection begins with all
//! of that again, and the receiver skips what it has had.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::ids::ConnectionId;
use super::message::Frame;
use super::rules::Loss;

/// A shorter silence is not worth a line in the log.
pub const NOTABLE_OUTAGE: Duration = Duration::from_secs(1);

/// What the transport has read from a connection.
#[derive(Debug)]
pub enum Received<T> {
    Frame(Frame<T>),
    /// Some of a long frame.
    Part,
    Closed,
}

pub enum Delivery<T> {
    Message(T),
    /// The other end's `Frame::Pulse::clock`.
    Clock(u64),
    Bye,
}

pub struct Link<Out> {
    /// The only one that is read and written.
    pub connection: ConnectionId,
    unacknowledged: VecDeque<Arc<Out>>,
    acknowledged: u64,
    received: u64,
    /// How many of the next messages have come before.
    repeats: u64,
    pub heard: Instant,
    /// Short waits are counted in ticks, so that a process that was not running loses no time.
    pub quiet_ticks: u32,
    /// When a connection closed, and the ticks since, if nothing has been heard after it.
    closed: Option<(Instant, u32)>,
}

impl<Out> Link<Out> {
    pub fn new(now: Instant, connection: ConnectionId) -> Self {
        Self {
            connection,
            unacknowledged: VecDeque::new(),
            acknowledged: 0,
            received: 0,
            repeats: 0,
            heard: now,
            quiet_ticks: 0,
            closed: None,
        }
    }

    /// For each message that is sent, whether or not the connection works.
    pub fn keep(&mut self, message: Arc<Out>) {
        self.unacknowledged.push_back(message);
    }

    pub fn pulse(&self, clock: u64) -> Frame<Arc<Out>> {
        Frame::Pulse { received: self.received, clock, quiet_ticks: self.quiet_ticks }
    }

    /// Moves to another connection, and returns the first frames to send there.
    pub fn switch(&mut self, connection: ConnectionId) -> Vec<Frame<Arc<Out>>> {
        (self.connection, self.quiet_ticks) = (connection, 0);
        let again = self.unacknowledged.iter().cloned().map(Frame::Message);
        [Frame::Replay { from: self.acknowledged }].into_iter().chain(again).collect()
    }

    pub fn receive<In>(&mut self, now: Instant, received: Received<In>) -> Option<Delivery<In>> {
        if matches!(received, Received::Closed) {
            self.closed.get_or_insert((now, 0));
            return None;
        }
        (self.heard, self.quiet_ticks, self.closed) = (now, 0, None);
        let Received::Frame(frame) = received else { return None };
        match frame {
            Frame::Message(_) if self.repeats > 0 => self.repeats -= 1,
            Frame::Message(message) => {
                self.received += 1;
                return Some(Delivery::Message(message));
            }
            Frame::Replay { from } if from <= self.received => self.repeats = self.received - from,
            Frame::Pulse { received, clock, .. } => {
                while self.acknowledged < received && self.unacknowledged.pop_front().is_some() {
                    self.acknowledged += 1;
                }
                return Some(Delivery::Clock(clock));
            }
            // A gap cannot be mended.
            Frame::Replay { .. } | Frame::Bye => return Some(Delivery::Bye),
        }
        None
    }

    pub fn tick(&mut self) {
        self.quiet_ticks += 1;
        self.closed.iter_mut().for_each(|(_, ticks)| *ticks += 1);
    }

    /// For how long it has not worked, if that is worth a line in the log.
    pub fn outage(&self, now: Instant) -> Option<Duration> {
        let silence = now - self.heard;
        (self.closed.is_some() || silence >= NOTABLE_OUTAGE).then_some(silence)
    }

    /// How it was lost and since when, if it has been closed or silent for too long.
    pub fn loss(&self, now: Instant, ticks: u32, silence: Duration) -> Option<(Loss, Instant)> {
        match self.closed {
            Some((at, waited)) if waited >= ticks => Some((Loss::Closed, at)),
            _ => (now >= self.heard + silence).then_some((Loss::Silent, self.heard)),
        }
    }
}
