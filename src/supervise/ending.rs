//! Tells the user and the platform how the job ended.

use std::io::Write;
use std::path::Path;

use super::Timeline;
use crate::outcome::{Cause, Exit, Failure, Outcome};
use crate::plan::Job;

/// Kubernetes keeps this much of the termination log.
const TERMINATION_LOG_BYTES: usize = 4096;

pub fn announce(job: &Job, outcome: &Outcome, timeline: &Timeline) {
    if !job.is_plain_init() || !job.data.is_empty() || !job.outputs.is_empty() {
        tracing::info!("time spent: {timeline}");
    }
    let Err(failure) = outcome else { return };
    if let Some(path) = &job.termination_log {
        // It exists only where Kubernetes has made it, and stderr gets the same text.
        let _ = write_termination_log(path, failure);
    }
    match &failure.cause {
        // An init has nothing to add to what the command itself has said.
        Cause::Rank { exit: Exit::Code(_), .. }
            if job.is_plain_init() && failure.hint.is_none() => {}
        // Its last lines are the ones just above.
        Cause::Rank { .. } if job.is_lone() => {
            tracing::error!("{}", Failure { stderr_tail: Vec::new(), ..failure.clone() });
        }
        _ => tracing::error!("{failure}"),
    }
}

/// The cause comes first; what the program wrote there itself is kept after it.
fn write_termination_log(path: &Path, failure: &Failure) -> std::io::Result<()> {
    let own = std::fs::read(path).unwrap_or_default();
    let room = TERMINATION_LOG_BYTES.saturating_sub(own.len() + 1).max(TERMINATION_LOG_BYTES / 4);
    // A file under /dev is never ours to create.
    let mut file = std::fs::File::options()
        .write(true)
        .create(!path.starts_with("/dev"))
        .truncate(true)
        .open(path)?;
    file.write_all(&[failure.fitted(room).as_bytes(), b"\n", &own].concat())
}
