//! Durations as users write them.

use std::time::Duration;

pub const EXPECTED: &str = "a duration such as 90s or 10m, of at most ten years";
/// Longer than any job, and short enough that no deadline overflows.
const LONGEST: Duration = Duration::from_secs(3650 * 24 * 3600);

/// A bare number counts seconds. `10M` is minutes, though humantime would read months.
pub fn parse(text: &str) -> Option<Duration> {
    let seconds = || Duration::try_from_secs_f64(text.trim().parse().ok()?).ok();
    let duration = humantime::parse_duration(&text.trim().to_lowercase()).ok().or_else(seconds);
    duration.filter(|&duration| duration <= LONGEST)
}
