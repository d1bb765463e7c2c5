//! `trainit report`: draws a run's record as one HTML page, with no script and nothing to fetch.

mod html;
mod page;
mod plot;
mod timeline;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use self::plot::Series;
use crate::base::error::{Context, Error, Result};
use crate::base::stored;
use crate::record::{
    self, LOGS_DIR, METRICS_FILE, Node, RUN_FILE, Reading, Run, SAMPLES_FILE, Sample, Time, VERSION,
};

const LOG_TAIL_BYTES: u64 = 8 << 10;
/// Keeps the page of a very large job small enough to open.
const MAX_LOGS: usize = 256;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A job's --run-dir or --record folder, or a fleet run's record
    run_dir: PathBuf,
    /// Where to write the page, or - for stdout [default: RUN_DIR/report.html]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

/// Everything that the page shows.
struct Story {
    run: Option<Run>,
    nodes: Vec<Node>,
    start: Time,
    /// The last moment that any node recorded.
    end: Time,
    /// By plot title, then by line.
    metrics: BTreeMap<String, BTreeMap<String, Series>>,
    resources: BTreeMap<String, BTreeMap<String, Series>>,
    logs: Vec<(String, String)>,
}

/// Returns what to print: the page, or where it was written.
pub fn run(args: &Args) -> Result<String> {
    let page = page::draw(&Story::read(&args.run_dir)?);
    let path = args.output.clone().unwrap_or_else(|| args.run_dir.join("report.html"));
    if path == Path::new("-") {
        return Ok(page);
    }
    fs::write(&path, page)
        .or_infrastructure(format_args!("cannot write {}", path.display()))
        .map_err(|error| error.hint("name another file with --output"))?;
    Ok(format!("{}\n", path.display()))
}

impl Story {
    fn read(dir: &Path) -> Result<Self> {
        let hint = "run the job with --record DIR, and give that folder";
        let nodes = record::nodes(dir)
            .map_err(|error| Error { hint: error.hint.clone().or(Some(hint.into())), ..error })?;
        let run: Option<Run> = stored::read(&dir.join(RUN_FILE), VERSION)?;
        let phases = nodes.iter().flat_map(|node| &node.phases).map(|phase| phase.started);
        let starts = nodes
            .iter()
            .map(|node| node.started)
            .chain(phases)
            .chain(run.iter().map(|run| run.started));
        let Some(start) = starts.reduce(f64::min) else {
            return Err(
                Error::data(format!("{} holds no record of a run", dir.display())).hint(hint)
            );
        };
        let (metrics, resources, logs) = Default::default();
        let mut story =
            Self { run, nodes: Vec::new(), start, end: start, metrics, resources, logs };
        for node in &nodes {
            story.add(node, &record::node_dir(dir, node.role, node.index));
        }
        // Interfaces that carried nothing would only crowd the plots.
        for (_, lines) in story.resources.iter_mut().filter(|(title, _)| title.ends_with("_per_s"))
        {
            lines.retain(|_, series| !series.is_all_zero());
        }
        story.resources.retain(|_, lines| !lines.is_empty());
        Ok(Self { nodes, ..story })
    }

    fn add(&mut self, node: &Node, dir: &Path) {
        let times = node.phases.iter().map(|phase| phase.ended.unwrap_or(phase.started));
        self.end = times.chain(node.ended).fold(self.end, f64::max);
        for Sample { time, values } in lines(&dir.join(SAMPLES_FILE)) {
            self.end = self.end.max(time);
            for (name, value) in values {
                // `net.eth0.rx_bytes_per_s` is eth0's line in the plot `net.rx_bytes_per_s`.
                let parts = name
                    .split_once('.')
                    .and_then(|(kind, rest)| Some((kind, rest.rsplit_once('.')?)));
                let (plot, line) = match parts {
                    Some((kind, (device, what))) => {
                        (format!("{kind}.{what}"), format!("{} {device}", name_of(node)))
                    }
                    None => (name, name_of(node)),
                };
                self.resources
                    .entry(plot)
                    .or_default()
                    .entry(line)
                    .or_default()
                    .push(time - self.start, value);
            }
        }
        for Reading { time, process, metric, value } in lines(&dir.join(METRICS_FILE)) {
            let line =
                if process.parse::<u32>().is_ok() { format!("rank {process}") } else { process };
            self.metrics
                .entry(metric)
                .or_default()
                .entry(line)
                .or_default()
                .push(time - self.start, value);
        }
        let mut files: Vec<_> =
            fs::read_dir(dir.join(LOGS_DIR)).into_iter().flatten().flatten().collect();
        files.sort_by_key(fs::DirEntry::file_name);
        let tails = files
            .iter()
            .filter(|file| file.file_type().is_ok_and(|kind| kind.is_file()))
            .filter_map(|file| {
                let title = format!("{}: {}", name_of(node), file.file_name().display());
                Some((title, tail(&file.path()).ok().filter(|text| !text.is_empty())?))
            });
        self.logs.extend(tails.take(MAX_LOGS - self.logs.len()));
    }
}

fn name_of(node: &Node) -> String {
    format!("{} {}", node.role, node.index)
}

/// A node that was killed may have left half a line, or no file.
fn lines<T: DeserializeOwned>(path: &Path) -> impl Iterator<Item = T> + use<T> {
    let lines = File::open(path)
        .into_iter()
        .flat_map(|file| BufReader::new(file).split(b'\n').map_while(Result::ok));
    lines.filter_map(|line| serde_json::from_slice(&line).ok())
}

fn tail(path: &Path) -> std::io::Result<String> {
    let mut file = File::open(path)?;
    let skipped =
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(LOG_TAIL_BYTES)))?;
    let mut bytes = Vec::new();
    file.take(LOG_TAIL_BYTES).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    Ok(text
        .split_once(['\n', '\r'])
        .filter(|(_, rest)| skipped > 0 && !rest.trim().is_empty())
        .map_or(&*text, |(_, whole_lines)| whole_lines)
        .to_owned())
}
