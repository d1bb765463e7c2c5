//! Text and numbers as the page shows them.

use std::fmt::{self, Display, Write};
use std::time::Duration;

/// Anything from the record goes through this, so that it stays text.
pub struct Text<T>(pub T);

impl<T: Display> Display for Text<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|c| match c {
            '\n' | '\t' | '\r' => f.write_char(c),
            _ if c.is_control() => write!(f, "{}", c.escape_default()),
            _ => askama_escape::escape_html_char(&mut *f, c),
        })
    }
}

pub fn duration(seconds: f64) -> String {
    crate::node::rounded(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

/// Three significant digits.
pub fn number(value: f64) -> String {
    let rounded: f64 = format!("{value:.2e}").parse().unwrap_or(value);
    let is_short = rounded == 0.0 || (1e-3..1e7).contains(&rounded.abs());
    if is_short { rounded.to_string() } else { format!("{rounded:e}") }
}

/// Round times at which to mark an axis that is `length` seconds long.
pub fn time_ticks(length: f64, most: f64) -> impl Iterator<Item = (f64, String)> {
    const STEPS: [f64; 17] = [
        0.1, 0.2, 0.5, 1., 2., 5., 10., 15., 30., 60., 120., 300., 600., 1800., 3600., 10800.,
        21600.,
    ];
    let days = (length / most / 86400.0).ceil().max(1.0) * 86400.0;
    let step = STEPS.into_iter().find(|step| length / step <= most).unwrap_or(days);
    let ticks = (0..=most as u32).map(move |count| f64::from(count) * step);
    ticks
        .take_while(move |&time| time <= length)
        .map(|time| (time, duration(time).replace(".0s", "s")))
}
