//! What the user has asked to have measured.

use std::path::{Path, PathBuf};
use std::time::Duration;

use indexmap::IndexMap;

use super::patterns::Pattern;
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
                let pattern = Pattern::new(name, text).map_err(|why| why.context(&metrics.origin));
                patterns.extend(problems.check(pattern));
            }
        }
        let mut columns = Vec::from(FIXED_COLUMNS.map(String::from));
        let labels =
            settings.labels.as_ref().map(|labels| labels.value.clone()).unwrap_or_default();
        let of_metrics = patterns.iter().flat_map(|p| [p.name.clone(), format!("{}_sum", p.name)]);
        for column in of_metrics.chain(labels.keys().cloned()) {
            if columns.contains(&column) {
                problems.add(format!(
                    "the results already have a column `{column}`; rename the metric or label"
                ));
            }
            columns.push(column);
        }

        let interval =
            settings.sample_interval.as_ref().map_or(Some(SAMPLE_INTERVAL), |set| set.value.0);
        let results = settings.results.as_ref().map(|results| results.value.clone());
        let telemetry = Self {
            record: settings
                .record
                .as_ref()
                .or(settings.run_dir.as_ref())
                .map(|dir| dir.value.clone()),
            keeps_logs: settings.record.is_some(),
            results: results.filter(|file| file != Path::new(OFF)),
            sample_interval: interval.map(|interval| interval.max(SHORTEST_INTERVAL)),
            labels,
            patterns,
        };
        let is_wanted = telemetry.record.is_some()
            || telemetry.results.is_some()
            || !telemetry.patterns.is_empty();
        is_wanted.then_some(telemetry)
    }
}
