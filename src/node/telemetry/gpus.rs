//! GPU figures from `nvidia-smi`, because a static binary cannot load NVIDIA's library.

use std::io::{self, ErrorKind};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use crate::os::host::usage::Values;
use crate::os::runner;

const MIB: f64 = 1024.0 * 1024.0;
/// The field, our name for it, and the factor to our unit.
const FIELDS: [(&str, &str, f64); 5] = [
    ("utilization.gpu", "percent", 1.0),
    ("memory.used", "memory_bytes", MIB),
    ("memory.total", "memory_total_bytes", MIB),
    ("power.draw", "watts", 1.0),
    ("temperature.gpu", "celsius", 1.0),
];

const DEADLINE: Duration = Duration::from_secs(60);
/// One that hangs in its driver cannot be killed, so more tries would pile up.
const MAX_HANGS: u32 = 3;

/// On a thread of its own: the program takes seconds on a busy node and hangs on a broken GPU,
/// and neither may hold up the other figures or the job's end.
pub struct Gpus(Receiver<Values>);

impl Gpus {
    pub fn watch(interval: Duration) -> Self {
        let (sender, samples) = channel();
        let watch = move || {
            let mut hangs = 0;
            while hangs < MAX_HANGS {
                let start = Instant::now();
                let values = query().map_err(|error| error.kind());
                if matches!(values, Err(ErrorKind::NotFound | ErrorKind::PermissionDenied)) {
                    return;
                }
                hangs = if values == Err(ErrorKind::TimedOut) { hangs + 1 } else { 0 };
                // Other errors, such as a lack of memory or process ids, may pass.
                if sender.send(values.unwrap_or_default()).is_err() {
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
    let mut command = runner::command("nvidia-smi", crate::os::host::inherited::variables());
    command.args([&format!("--query-gpu=index,{fields}"), "--format=csv,noheader,nounits"]);
    let output = runner::blocking_output(command, DEADLINE)?;
    Ok(String::from_utf8_lossy(&output.stdout).lines().flat_map(parse).collect())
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
