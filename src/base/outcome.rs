//! How a job ended: the same value on every node.

use std::fmt::{self, Display};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use crate::base::error::{Error, ErrorKind};

/// How a process ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Exit {
    Code(u8),
    Signal(u8),
}

impl Exit {
    /// The code a shell would report.
    pub fn code(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 | signal,
        }
    }

    pub fn is_success(self) -> bool {
        self == Self::Code(0)
    }
}

impl From<ExitStatus> for Exit {
    fn from(status: ExitStatus) -> Self {
        // Both numbers come from eight bits or fewer of the wait status.
        match status.signal() {
            Some(signal) => Self::Signal(signal as u8),
            None => Self::Code(status.code().unwrap_or(1) as u8),
        }
    }
}

impl Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(f, "exited with code {code}"),
            Self::Signal(signal) => write!(f, "was killed by {}", signal_name(signal)),
        }
    }
}

pub fn signal_name(number: u8) -> String {
    Signal::try_from(i32::from(number))
        .map_or_else(|_| format!("signal {number}"), |signal| signal.to_string())
}

/// The kind of event that ended a job early.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    /// A rank failed, or the node's one command did, which has no rank number.
    Rank { rank: Option<u32>, exit: Exit },
    /// A named command that prepares the job failed, such as a `setup` step.
    Step { name: String, exit: Exit },
    /// mpirun failed though no rank did.
    Launcher { exit: Exit },
    /// trainit itself could not go on.
    Error(ErrorKind),
    /// A node died or fell silent.
    Lost,
    /// No rank showed activity for the stall timeout.
    Stalled,
    /// A signal from outside stopped the job.
    Stopped { signal: u8 },
}

impl Cause {
    /// Whether another attempt could go differently.
    pub fn is_retryable(&self) -> bool {
        matches!(self, Self::Rank { .. } | Self::Launcher { .. } | Self::Lost | Self::Stalled)
    }
}

/// The root cause of a job that did not succeed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub cause: Cause,
    /// The node it happened on, where that is one node.
    pub host: Option<String>,
    /// One sentence that names the host, the rank and what happened.
    pub summary: String,
    /// The last lines that the failed process wrote to stderr.
    pub stderr_tail: Vec<String>,
    pub hint: Option<String>,
}

impl Failure {
    pub fn new(cause: Cause, summary: impl Into<String>) -> Self {
        let summary = crate::base::secret::redact_withheld(&summary.into());
        Self { cause, host: None, summary, stderr_tail: Vec::new(), hint: None }
    }

    pub fn on(mut self, host: impl Into<String>) -> Self {
        self.host = Some(host.into());
        self
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(hint.into());
        self
    }

    /// Never zero, whatever a peer sent.
    pub fn exit_code(&self) -> u8 {
        match &self.cause {
            Cause::Rank { exit, .. } | Cause::Step { exit, .. } | Cause::Launcher { exit } => {
                exit.code().max(1)
            }
            Cause::Error(kind) => kind.exit_code(),
            Cause::Lost | Cause::Stalled => ErrorKind::Infrastructure.exit_code(),
            Cause::Stopped { signal } => Exit::Signal(*signal).code(),
        }
    }

    pub fn is_stop(&self) -> bool {
        matches!(self.cause, Cause::Stopped { .. })
    }

    /// The report in at most `limit` bytes. The end of a traceback says most, so its start is cut.
    pub fn fitted(&self, limit: usize) -> String {
        let mut head = self.summary.clone();
        head.extend(self.hint.iter().map(|hint| format!("\nhint: {hint}")));
        head.truncate(head.floor_char_boundary(limit));
        let tail = self.stderr_tail.join("\n");
        let room = limit.saturating_sub(head.len() + 1);
        match &tail[tail.ceil_char_boundary(tail.len().saturating_sub(room))..] {
            "" => head,
            end => format!("{head}\n{end}"),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { hint: error.hint, ..Self::new(Cause::Error(error.kind), error.message) }
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary)?;
        if !self.stderr_tail.is_empty() {
            f.write_str("\nits last lines on stderr:")?;
        }
        self.stderr_tail.iter().try_for_each(|line| write!(f, "\n  | {line}"))?;
        self.hint.iter().try_for_each(|hint| write!(f, "\nhint: {hint}"))
    }
}

pub type Outcome = Result<(), Failure>;
