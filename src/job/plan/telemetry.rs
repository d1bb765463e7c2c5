//! What the user has asked to have measured.

use std::path::{Path, PathBuf};
use std::time::Duration;

use indexmap::IndexMap;

use super::patterns::Pattern;
use crate::base::sourced::value;
use crate::job::settings::{OFF, Problems, Settings};
use crate::record::results::FIXED_COLUMNS;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(5);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Debug, Clone)]
pub struct Telemetry {
    pub record: Option<PathBuf>,
    /// False for the record that a run directory gets unasked, as that may be a small volume.
    pub keeps_logs: bool,
    pub results: Option<PathBuf>,
    pub labels: IndexMap<String, String>,
    pub patterns: Vec<Pattern>,
    pub sample_interval: Option<Duration>,
}

impl Telemetry {
    pub fn of(settings: &Settings, problems: &mut Problems) -> Option<Self> {
        let mut patterns = Vec::new();
        if let Some(metrics) = &settings.metrics {
            for (name, text) in &metrics.value {
                patterns.extend(problems.check_at(&metrics.origin, Pattern::new(name, text)));
            }
        }
        let mut columns = Vec::from(FIXED_COLUMNS.map(String::from));
        let labels = value(&settings.labels).unwrap_or_default();
        let of_metrics = patterns.iter().flat_map(|p| [p.name.clone(), format!("{}_sum", p.name)]);
        for column in of_metrics.chain(labels.keys().cloned()) {
            if columns.contains(&column) {
                problems.add(format!(
                    "the results already have a column `{column}`; rename the metric or label"
                ));
            }
            columns.push(column);
        }

        let interval = value(&settings.sample_interval).map_or(Some(SAMPLE_INTERVAL), |it| it.0);
        let sample_interval = interval.map(|interval| interval.max(SHORTEST_INTERVAL));
        let results = value(&settings.results).filter(|file| file != Path::new(OFF));
        let record = value(&settings.record).or(value(&settings.run_dir));
        let keeps_logs = settings.record.is_some();
        let is_wanted = record.is_some() || results.is_some() || !patterns.is_empty();
        is_wanted.then_some(Self { record, keeps_logs, results, labels, patterns, sample_interval })
    }
}
