//! Finds how many connections large objects should use, by trying twice or half as many and
//! comparing the throughput. It is told the time, and owns no clock.

use std::time::{Duration, Instant};

/// Enough for a store that is close by, where more only cost processor time.
const FEWEST: usize = 4;
/// A store whose first answer takes this long is far, and limits each connection.
const FAR: Duration = Duration::from_millis(15);
const FOR_A_FAR_STORE: usize = 32;
/// A measurement spans several requests' latencies, within these bounds, and enough bytes.
const LATENCIES_A_SPAN: u32 = 4;
const SHORTEST_SPAN: Duration = Duration::from_millis(40);
const LONGEST_SPAN: Duration = Duration::from_secs(2);
const LEAST_BYTES: u64 = 4 << 20;
/// A trial that fails may have cost half the throughput, so the next one waits this long.
const SPANS_OF_REST: u32 = 40;
/// What twice as many must bring, and what half as many must keep.
const GAIN: f64 = 1.15;
const KEEP: f64 = 0.95;

pub struct Tuner {
    count: usize,
    most: usize,
    /// Known with the first answer.
    span: Option<Duration>,
    /// Bytes count from here on.
    start: Option<Instant>,
    rest_until: Option<Instant>,
    bytes: u64,
    /// During a trial, the count before it and its throughput.
    before: Option<(usize, f64)>,
    is_rising: bool,
}

impl Tuner {
    pub fn new(most: usize) -> Self {
        let (span, start, rest_until, before) = (None, None, None, None);
        Self {
            count: FEWEST.min(most),
            most,
            span,
            start,
            rest_until,
            bytes: 0,
            before,
            is_rising: true,
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// A request has brought its first bytes.
    pub fn answered(&mut self, latency: Duration, now: Instant) {
        if self.span.is_none() {
            self.span = Some((latency * LATENCIES_A_SPAN).clamp(SHORTEST_SPAN, LONGEST_SPAN));
            let count = if latency >= FAR { FOR_A_FAR_STORE } else { FEWEST };
            self.change_to(count.min(self.most), 1, now);
        }
    }

    /// `open` is above the count until enough requests have ended.
    pub fn received(&mut self, bytes: u64, open: usize, now: Instant) {
        let Some(span) = self.span else { return };
        if open > self.count || self.rest_until.is_some_and(|until| now < until) {
            return;
        }
        let Some(start) = self.start else {
            (self.start, self.bytes) = (Some(now), 0);
            return;
        };
        self.bytes += bytes;
        let time = now.saturating_duration_since(start);
        if time >= span && self.bytes >= LEAST_BYTES {
            self.judge(self.bytes as f64 / time.as_secs_f64(), now);
        }
    }

    fn judge(&mut self, rate: f64, now: Instant) {
        let needed = if self.is_rising { GAIN } else { KEEP };
        let next = if self.is_rising { self.count * 2 } else { self.count / 2 };
        let next = next.max(FEWEST).min(self.most);
        let settled = match self.before.take() {
            Some((count, before)) if rate < before * needed => count,
            _ if next == self.count => next,
            _ => {
                self.before = Some((self.count, rate));
                return self.change_to(next, 1, now);
            }
        };
        self.is_rising = !self.is_rising;
        self.change_to(settled, SPANS_OF_REST, now);
    }

    /// New connections need a span to get up to speed.
    fn change_to(&mut self, count: usize, spans: u32, now: Instant) {
        (self.count, self.start) = (count, None);
        self.rest_until = self.span.map(|span| now + span * spans);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: f64 = 1e6;

    /// Runs for a minute on a link, and returns the share of its capacity that was used, and the
    /// count at each millisecond.
    fn run(tuner: &mut Tuner, start: Instant, each: f64, capacity: f64) -> (f64, Vec<usize>) {
        let (mut total, mut counts) = (0.0, Vec::new());
        for milli in 0..60_000 {
            // The throughput wavers by a twentieth.
            let noise = 1.0 + (f64::from(milli) / 37.0).sin() / 20.0;
            let bytes = (each * tuner.count() as f64).min(capacity) * noise / 1000.0;
            let now = start + Duration::from_millis(milli.try_into().unwrap());
            tuner.received(bytes as u64, tuner.count(), now);
            total += bytes;
            counts.push(tuner.count());
        }
        counts.sort_unstable();
        (total / 60.0 / capacity, counts)
    }

    #[test]
    fn it_fills_the_link_with_few_connections_and_keeps_to_its_bound() {
        for (latency, each, capacity, most, usual) in [
            (1, 900.0, 1500.0, 64, 4),
            (1, 80.0, 1250.0, 64, 16),
            (30, 80.0, 5000.0, 64, 64),
            (30, 80.0, 125.0, 64, 4),
            (100, 10.0, 1200.0, 255, 128),
            (30, 80.0, 400.0, 5, 5),
            (30, 80.0, 80.0, 1, 1),
        ] {
            let (mut tuner, start) = (Tuner::new(most), Instant::now());
            tuner.answered(Duration::from_millis(latency), start);
            let (used, counts) = run(&mut tuner, start, each * MB, capacity * MB);
            assert!(used > 0.95, "{used} of {capacity}");
            assert!((usual..=2 * usual).contains(&counts[counts.len() / 2]), "{capacity}");
            assert!(counts.last() <= Some(&most));
        }
    }

    #[test]
    fn it_follows_a_link_that_changes() {
        let (mut tuner, start) = (Tuner::new(64), Instant::now());
        tuner.answered(Duration::from_millis(30), start);
        let (_, thin) = run(&mut tuner, start, 80.0 * MB, 100.0 * MB);
        let (_, wide) = run(&mut tuner, start + Duration::from_secs(60), 80.0 * MB, 5000.0 * MB);
        assert!(thin[thin.len() / 2] <= 8 && wide[wide.len() / 2] == 64);
    }
}
