//! Line plots, as SVG.

use std::collections::BTreeMap;

use bytesize::ByteSize;

use super::html::{Text, duration, number, time_ticks};
use crate::record;

/// More points than a plot has pixels add only weight.
const MAX_POINTS: usize = 600;
const COLOURS: usize = 8;
const LEFT: f64 = 74.0;
const WIDTH: f64 = 400.0;
const TOP: f64 = 10.0;
const HEIGHT: f64 = 150.0;

/// Keeps a bounded number of points, by averaging ever more values into each.
#[derive(Default)]
pub struct Series {
    points: Vec<Point>,
    halvings: u32,
    /// For `nan`, `inf` and `-inf`, which have no place on an axis: when first, and how often.
    off_scale: BTreeMap<&'static str, (f64, u64)>,
}

#[derive(Clone, Copy)]
struct Point {
    time: f64,
    value: f64,
    count: f64,
}

impl Point {
    fn merge(self, other: Self) -> Self {
        let count = self.count + other.count;
        let mean = |a: f64, b: f64| a * (self.count / count) + b * (other.count / count);
        Self { time: mean(self.time, other.time), value: mean(self.value, other.value), count }
    }
}

impl Series {
    pub fn is_all_zero(&self) -> bool {
        self.points.iter().all(|point| point.value == 0.0)
    }

    pub fn push(&mut self, time: f64, value: f64) {
        if let Some(name) = record::number::name(value) {
            self.off_scale.entry(name).or_insert((time, 0)).1 += 1;
            return;
        }
        let point = Point { time, value, count: 1.0 };
        match self.points.last_mut() {
            Some(last) if last.count < 2f64.powi(self.halvings as i32) => *last = last.merge(point),
            _ => self.points.push(point),
        }
        if self.points.len() > MAX_POINTS {
            let pairs =
                self.points.chunks(2).filter_map(|pair| pair.iter().copied().reduce(Point::merge));
            self.points = pairs.collect();
            self.halvings += 1;
        }
    }
}

/// `length` is the run's, so that all plots share one time axis.
pub fn draw(title: &str, lines: &BTreeMap<String, Series>, length: f64) -> String {
    let values = || lines.values().flat_map(|series| &series.points).map(|point| point.value);
    let (low, high) = (values().fold(0.0, f64::min), values().fold(0.0, f64::max));
    let high = if high > low { high } else { low + 1.0 };
    let x = |time: f64| LEFT + (time / length).clamp(0.0, 1.0) * WIDTH;
    // Halved first, so that the widest range of values does not overflow.
    let y = |value: f64| TOP + (high / 2.0 - value / 2.0) / (high / 2.0 - low / 2.0) * HEIGHT;
    let label = |value: f64| match title.contains("bytes") {
        true => ByteSize(value as u64).to_string(),
        false => number(value),
    };

    let mut svg = String::new();
    for value in [low, low / 2.0 + high / 2.0, high] {
        let (y, text, right, end) = (y(value), label(value), LEFT + WIDTH, LEFT - 6.0);
        svg += &format!(
            r#"<line x1="{LEFT}" x2="{right}" y1="{y:.1}" y2="{y:.1}"/><text x="{end}" y="{y:.1}" dy="4" text-anchor="end">{text}</text>"#
        );
    }
    for (time, text) in time_ticks(length, 6.0) {
        let (x, y) = (x(time), TOP + HEIGHT + 18.0);
        svg += &format!(r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{text}</text>"#);
    }
    let mut legend = String::new();
    for (place, (name, series)) in lines.iter().enumerate() {
        let text = |point: &Point| format!("{:.1},{:.1}", x(point.time), y(point.value));
        let mut points: Vec<_> = series.points.iter().map(text).collect();
        // A line of no length is drawn as a dot.
        let dot = if points.len() == 1 { " dot" } else { "" };
        points.extend(points.last().cloned());
        let (colour, name) = (place % COLOURS, Text(name));
        svg += &format!(
            r#"<polyline class="c{colour}{dot}" points="{}"><title>{name}</title></polyline>"#,
            points.join(" ")
        );
        if lines.len() <= COLOURS {
            legend += &format!(r#"<span><i class="c{colour}"></i>{name}</span>"#);
        }
    }
    if lines.len() > COLOURS {
        legend = format!("{} lines; point at one for its name", lines.len());
    }
    let off_scale = lines.iter().flat_map(|(name, series)| {
        series.off_scale.iter().map(move |(value, &(first, count))| {
            let (name, first) = (Text(name), duration(first));
            format!("<span><b>{name}: {value}</b> ({count}&times;, first at {first})</span>")
        })
    });
    legend.extend(off_scale);
    let title = Text(title);
    format!(
        r#"<figure><figcaption>{title}</figcaption><svg viewBox="0 0 500 185" role="img" aria-label="{title}">{svg}</svg><div class="legend">{legend}</div></figure>"#
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_series_is_averaged_into_few_points() {
        let mut series = Series::default();
        (0..100_000).for_each(|step| series.push(step.into(), f64::from(step) * 2.0));
        assert!((MAX_POINTS / 2..=MAX_POINTS).contains(&series.points.len()));
        assert!(series.points.iter().all(|point| (point.value - point.time * 2.0).abs() < 1e-6));
        assert_eq!(series.points.iter().map(|point| point.count).sum::<f64>(), 100_000.0);
    }
}
