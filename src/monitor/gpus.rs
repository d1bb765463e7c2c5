//! GPU figures from `nvidia-smi`, because a static binary cannot load NVIDIA's library.

use std::io::{self, ErrorKind::NotFound, ErrorKind::PermissionDenied};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use crate::host::usage::Values;

const MIB: f64 = 1024.0 * 1024.0;
/// The field, our name for it, and the factor to our unit.
const FIELDS: [(&str, &str, f64); 5] = [
    ("utilization.gpu", "percent", 1.0),
    ("memory.used", "memory_bytes", MIB),
    ("memory.total", "memory_total_bytes", MIB),
    ("power.draw", "watts", 1.0),
    ("temperature.gpu", "celsius", 1.0),
];

static SAMPLER: AtomicI32 = AtomicI32::new(0);

/// The `nvidia-smi` that is running now, which is no part of the job.
pub fn sampler() -> Option<Pid> {
    Some(SAMPLER.load(Relaxed)).filter(|&pid| pid != 0).map(Pid::from_raw)
}

/// On a thread of its own: the program takes seconds on a busy node and hangs on a broken GPU,
/// and neither may hold up the other figures or the job's end.
pub struct Gpus(Receiver<Values>);

impl Gpus {
    pub fn watch(interval: Duration) -> Self {
        let (sender, samples) = channel();
        let watch = move || {
            loop {
                let start = Instant::now();
                let values = match query() {
                    Err(error) if matches!(error.kind(), NotFound | PermissionDenied) => return,
                    // Other errors, such as a lack of memory or process ids, may pass.
                    values => values.unwrap_or_default(),
                };
                if sender.send(values).is_err() {
                    return;
                }
                // However slow the program is, it runs at most half of the time.
                std::thread::sleep(interval.saturating_sub(start.elapsed()).max(start.elapsed()));
            }
        };
        // Without the thread there are simply no GPU figures.
        let _ = std::thread::Builder::new().spawn(watch);
        Self(samples)
    }

    /// The newest figures since the last call.
    pub fn sample(&self) -> Values {
        self.0.try_iter().last().unwrap_or_default()
    }
}

fn query() -> io::Result<Values> {
    let fields = FIELDS.map(|(field, ..)| field).join(",");
    let mut command = Command::new("nvidia-smi");
    crate::init::open_files::restore_for(&mut command);
    let child = command
        .args([&format!("--query-gpu=index,{fields}"), "--format=csv,noheader,nounits"])
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    SAMPLER.store(child.id() as i32, Relaxed);
    let output = child.wait_with_output();
    SAMPLER.store(0, Relaxed);
    Ok(String::from_utf8_lossy(&output?.stdout).lines().flat_map(parse).collect())
}

/// A field that the GPU lacks reads `[N/A]` or `[Not Supported]`.
fn parse(line: &str) -> Values {
    let mut cells = line.split(',').map(str::trim);
    let Some(Ok(index)) = cells.next().map(str::parse::<u32>) else { return Values::new() };
    let value = |(cell, (_, name, factor)): (&str, (&str, &str, f64))| {
        let value = cell.parse::<f64>().ok().filter(|value| value.is_finite())?;
        Some((format!("gpu.{index}.{name}"), value * factor))
    };
    cells.zip(FIELDS).filter_map(value).collect()
}
