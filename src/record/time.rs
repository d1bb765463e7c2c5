//! Moments as the record stores them.

use std::time::{SystemTime, UNIX_EPOCH};

/// Seconds since 1970 on the writer's clock, to the millisecond.
pub type Time = f64;

pub fn now() -> Time {
    time_of(SystemTime::now())
}

pub fn time_of(moment: SystemTime) -> Time {
    moment.duration_since(UNIX_EPOCH).map_or(0.0, |since| since.as_millis() as f64 / 1000.0)
}
