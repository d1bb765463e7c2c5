//! Reads from a run's record everything that the page shows.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use serde::de::DeserializeOwned;

use super::plot::Series;
use crate::base::error::{Error, Result};
use crate::base::outcome::Failure;
use crate::base::stored;
use crate::record::{
    self, LOGS_DIR, METRICS_FILE, Node, RUN_FILE, Reading, Run, SAMPLES_FILE, Sample, Time, VERSION,
};

const LOG_TAIL_BYTES: u64 = 8 << 10;
/// Keeps the page of a very large job small enough to open.
const MAX_LOGS: usize = 256;

/// By plot title, then by line.
pub type Plots = BTreeMap<String, BTreeMap<String, Series>>;

pub struct RunData {
    pub run: Option<Run>,
    pub nodes: Vec<Node>,
    pub start: Time,
    /// The last moment that any node recorded.
    pub end: Time,
    pub metrics: Plots,
    pub resources: Plots,
    /// The title and the last lines of each log.
    pub logs: Vec<(String, String)>,
}

impl RunData {
    pub fn read(dir: &Path) -> Result<Self> {
        let hint = "run the job with --record DIR, and give that folder";
        let nodes = record::nodes(dir)
            .map_err(|error| Error { hint: error.hint.clone().or(Some(hint.into())), ..error })?;
        let run: Option<Run> = stored::read(&dir.join(RUN_FILE), VERSION)?;
        let phases = nodes.iter().flat_map(|node| &node.phases).map(|phase| phase.started);
        let starts = nodes.iter().map(|node| node.started).chain(phases);
        let Some(start) = starts.chain(run.iter().map(|run| run.started)).reduce(f64::min) else {
            let error = Error::data(format!("{} holds no record of a run", dir.display()));
            return Err(error.hint(hint));
        };
        let (metrics, resources, logs) = Default::default();
        let mut data = Self { run, nodes: Vec::new(), start, end: start, metrics, resources, logs };
        for node in &nodes {
            data.add(node, &record::node_dir(dir, node.role, node.index));
        }
        // Interfaces that carried nothing would only crowd the plots.
        for (_, lines) in data.resources.iter_mut().filter(|(title, _)| title.ends_with("_per_s")) {
            lines.retain(|_, series| !series.is_all_zero());
        }
        data.resources.retain(|_, lines| !lines.is_empty());
        Ok(Self { nodes, ..data })
    }

    /// Never zero, as everything is drawn as a share of it.
    pub fn length(&self) -> f64 {
        (self.end - self.start).max(0.001)
    }

    /// Those whose end is the job's. An elastic job outlives the others.
    pub fn deciding_nodes(&self) -> impl Iterator<Item = &Node> {
        let has_none = self.nodes.iter().all(Node::is_expendable);
        self.nodes.iter().filter(move |node| has_none || !node.is_expendable())
    }

    pub fn failure(&self) -> Option<&Failure> {
        let of_nodes = self.deciding_nodes().map(|node| &node.failure);
        self.run.iter().map(|run| &run.failure).chain(of_nodes).flatten().next()
    }

    fn add(&mut self, node: &Node, dir: &Path) {
        let times = node.phases.iter().map(|phase| phase.ended.unwrap_or(phase.started));
        self.end = times.chain(node.ended).fold(self.end, f64::max);
        for Sample { time, values } in lines(&dir.join(SAMPLES_FILE)) {
            self.end = self.end.max(time);
            for (name, value) in values {
                // `net.eth0.rx_bytes_per_s` is eth0's line in the plot `net.rx_bytes_per_s`.
                let kind = name.split_once('.');
                let (plot, line) =
                    match kind.and_then(|(kind, it)| Some((kind, it.rsplit_once('.')?))) {
                        Some((kind, (device, what))) => {
                            (format!("{kind}.{what}"), format!("{} {device}", name_of(node)))
                        }
                        None => (name, name_of(node)),
                    };
                let lines = self.resources.entry(plot).or_default();
                lines.entry(line).or_default().push(time - self.start, value);
            }
        }
        for Reading { time, process, metric, value } in lines(&dir.join(METRICS_FILE)) {
            let line =
                if process.parse::<u32>().is_ok() { format!("rank {process}") } else { process };
            let lines = self.metrics.entry(metric).or_default();
            lines.entry(line).or_default().push(time - self.start, value);
        }
        let mut files: Vec<_> =
            fs::read_dir(dir.join(LOGS_DIR)).into_iter().flatten().flatten().collect();
        files.sort_by_key(fs::DirEntry::file_name);
        files.retain(|file| file.file_type().is_ok_and(|kind| kind.is_file()));
        let tails = files.iter().filter_map(|file| {
            let title = format!("{}: {}", name_of(node), file.file_name().display());
            Some((title, tail(&file.path()).ok().filter(|text| !text.is_empty())?))
        });
        self.logs.extend(tails.take(MAX_LOGS - self.logs.len()));
    }
}

pub fn name_of(node: &Node) -> String {
    format!("{} {}", node.role, node.index)
}

/// A node that was killed may have left half a line, or no file.
fn lines<T: DeserializeOwned>(path: &Path) -> impl Iterator<Item = T> + use<T> {
    let lines = |file| BufReader::new(file).split(b'\n').map_while(Result::ok);
    File::open(path).into_iter().flat_map(lines).flat_map(|line| serde_json::from_slice(&line))
}

fn tail(path: &Path) -> std::io::Result<String> {
    let mut file = File::open(path)?;
    let skipped =
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(LOG_TAIL_BYTES)))?;
    let mut bytes = Vec::new();
    file.take(LOG_TAIL_BYTES).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    // The first line may have been cut.
    Ok(match text.split_once(['\n', '\r']) {
        Some((_, rest)) if skipped > 0 && !rest.trim().is_empty() => rest.into(),
        _ => text.into(),
    })
}
