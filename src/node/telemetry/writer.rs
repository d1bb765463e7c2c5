//! Writes a node's record as the job goes, on a thread of its own, so that a slow or full disk
//! holds up neither the ranks' output nor the supervisor.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;
use tracing::warn;

use super::gpus::Gpus;
use super::pending::Pending;
use crate::base::error::{Context, ErrorKind, Result};
use crate::base::stored;
use crate::job::plan::Telemetry;
use crate::os::host::Facts;
use crate::os::host::usage::Usage;
use crate::record::{self, METRICS_FILE, NODE_FILE, Node, Reading, SAMPLES_FILE, Sample};

/// How stale the figures on disk may get while nothing else happens.
const REFRESH: Duration = Duration::from_secs(1);

pub struct Writer<'a> {
    dir: &'a Path,
    wanted: &'a Telemetry,
    pending: &'a Mutex<Pending>,
    samples: File,
    readings: File,
    has_warned: bool,
}

impl<'a> Writer<'a> {
    pub fn create(
        dir: &'a Path,
        wanted: &'a Telemetry,
        pending: &'a Mutex<Pending>,
    ) -> Result<Self> {
        let create = || -> io::Result<_> {
            set_aside(dir)?;
            fs::create_dir_all(dir)?;
            Ok((File::create(dir.join(SAMPLES_FILE))?, File::create(dir.join(METRICS_FILE))?))
        };
        let doing = format!("cannot write the record in {}", dir.display());
        let flag = if wanted.keeps_logs { "--record" } else { "--run-dir" };
        let (samples, readings) = create()
            .or_error(ErrorKind::Settings, doing)
            .map_err(|error| error.hint(format!("point {flag} at a writable folder")))?;
        Ok(Self { dir, wanted, pending, samples, readings, has_warned: false })
    }

    /// Writes at each change, and a last time when the node has ended.
    pub fn run(mut self, changes: &Receiver<()>, facts: &Facts, gpus: Option<Gpus>) {
        let mut samplers = gpus.map(|gpus| (Usage::new(facts, Instant::now()), gpus));
        let interval = self.wanted.sample_interval.unwrap_or(Duration::MAX);
        let mut sampled = Instant::now();
        let mut has_changed = true;
        loop {
            let (node, readings) = {
                let mut pending = self.pending.lock();
                let readings = std::mem::take(&mut pending.readings);
                ((has_changed || !readings.is_empty()).then(|| pending.snapshot()), readings)
            };
            let is_last = node.as_ref().is_some_and(|node| node.ended.is_some());
            if let Some((usage, gpus)) = &mut samplers
                && (is_last || sampled.elapsed() >= interval)
            {
                sampled = Instant::now();
                let mut values = usage.sample(sampled);
                values.extend(gpus.sample());
                let written = append(&self.samples, &[Sample { time: record::now(), values }]);
                self.check(written);
            }
            let dropped_readings = self.add_readings(&readings);
            if let Some(node) = node {
                let node = Node { dropped_readings, ..node };
                let written = stored::write(&self.dir.join(NODE_FILE), node.version(), &node);
                self.check(written.map_err(|error| io::Error::other(error.message)));
            }
            if is_last {
                return;
            }
            let pause = interval.saturating_sub(sampled.elapsed()).min(REFRESH);
            has_changed = match changes.recv_timeout(pause) {
                Err(RecvTimeoutError::Disconnected) => return,
                woken => woken.is_ok(),
            };
        }
    }

    /// Returns how many have been dropped so far.
    fn add_readings(&mut self, readings: &[Reading]) -> u64 {
        let (written, count) = (append(&self.readings, readings), readings.len() as u64);
        let has_failed = written.is_err();
        self.check(written);
        let mut pending = self.pending.lock();
        match has_failed {
            true => pending.node.dropped_readings += count,
            false => pending.written_readings += count,
        }
        pending.node.dropped_readings
    }

    /// Training matters more than its record.
    fn check(&mut self, written: io::Result<()>) {
        if let Err(error) = written
            && !std::mem::replace(&mut self.has_warned, true)
        {
            warn!("the record in {} is incomplete: {error}", self.dir.display());
        }
    }
}

fn append(mut file: &File, items: &[impl Serialize]) -> io::Result<()> {
    let mut lines = Vec::new();
    for item in items {
        serde_json::to_writer(&mut lines, item)?;
        lines.push(b'\n');
    }
    file.write_all(&lines)
}

/// An earlier run's record, or that of a container that was restarted, becomes `worker-0.1`.
fn set_aside(dir: &Path) -> io::Result<()> {
    if !dir.exists() {
        return Ok(());
    }
    let free =
        (1_u32..).map(|number| dir.with_extension(number.to_string())).find(|name| !name.exists());
    fs::rename(dir, free.unwrap_or_default())
}
