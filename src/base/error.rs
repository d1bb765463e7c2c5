//! The one error type: what failed, which exit code it earns, and what to try.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::base::secret::{redact_credentials, redact_value};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Whose fault an error is. Schedulers retry on the exit code, so each kind has its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ErrorKind {
    /// Bad settings: the same input fails again.
    Settings,
    /// Bad data: missing, corrupt or unsafe.
    Data,
    /// A lost node, a deadline, a transfer that kept failing: a retry may help.
    Infrastructure,
    NotExecutable,
    CommandNotFound,
}

impl ErrorKind {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Settings => 2,
            Self::Data => 65,
            Self::Infrastructure => 75,
            Self::NotExecutable => 126,
            Self::CommandNotFound => 127,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// The remedy, kept apart from the cause.
    pub hint: Option<String>,
}

impl Error {
    /// Whatever a message quotes may be a URL, so its password is hidden here.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: redact_credentials(&message.into()), hint: None }
    }

    pub fn settings(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Settings, message)
    }

    pub fn data(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Data, message)
    }

    pub fn infrastructure(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Infrastructure, message)
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(hint.into());
        self
    }

    /// Says what was being done, in front of the cause.
    pub fn context(mut self, doing: impl Display) -> Self {
        self.message = format!("{}: {}", redact_credentials(&doing.to_string()), self.message);
        self
    }

    pub fn exit_code(&self) -> u8 {
        self.kind.exit_code()
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.hint.iter().try_for_each(|hint| write!(f, "\nhint: {hint}"))
    }
}

impl std::error::Error for Error {}

/// Turns a foreign error into ours, saying what was being done.
pub trait Context<T>: Sized {
    fn or_error(self, kind: ErrorKind, doing: impl Display) -> Result<T>;

    fn or_infrastructure(self, doing: impl Display) -> Result<T> {
        self.or_error(ErrorKind::Infrastructure, doing)
    }
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn or_error(self, kind: ErrorKind, doing: impl Display) -> Result<T> {
        self.map_err(|cause| Error::new(kind, format!("{doing}: {cause}")))
    }
}

/// The user's text in backticks, without secrets and short enough to quote in a message.
pub fn excerpt(text: &str) -> String {
    const LENGTH: usize = 60;
    let redacted = redact_value("", text);
    let start: String = redacted.chars().take(LENGTH).collect();
    let ellipsis = if start.len() < redacted.len() { "..." } else { "" };
    format!("`{}{ellipsis}`", start.replace(char::is_control, " "))
}
