//! Tells Kubernetes why the job failed.

use std::io::Write;
use std::path::{Path, PathBuf};

use super::step::{Notice, Step};
use crate::base::outcome::{Failure, Outcome};

/// Kubernetes keeps this much of the termination log.
const TERMINATION_LOG_BYTES: usize = 4096;

pub struct TerminationLog(pub Option<PathBuf>);

impl Step for TerminationLog {
    fn notice(&self, has_failed: bool) -> Option<Notice> {
        let path = self.0.clone().filter(|_| has_failed)?;
        let name = path.display().to_string();
        // It exists only where Kubernetes has made it, and stderr gets the same text.
        let write = move |outcome: &Outcome| {
            let _ = outcome.as_ref().map_err(|failure| write_termination_log(&path, failure));
        };
        Some(Notice { name, write: Box::new(write) })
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
