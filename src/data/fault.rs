//! Errors, sorted by what should happen next.

use std::fmt::Display;
use std::io;
use std::path::Path;
use std::time::Duration;

use crate::base::error::{Error, ErrorKind};
use crate::base::secret::redact_url;

pub type Fallible<T> = Result<T, Fault>;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Fault {
    /// The network or a server failed; the same request may succeed later.
    #[error("{0}")]
    Retryable(String),
    /// The server has said how long to wait before the next request.
    #[error("{0}")]
    Limited(String, Duration),
    /// The source is no longer what was listed, so the listing must be repeated.
    #[error("the source changed")]
    Changed,
    #[error("cancelled")]
    Cancelled,
    #[error(transparent)]
    Fatal(#[from] Error),
}

impl Fault {
    pub fn data(message: impl Into<String>) -> Self {
        Self::Fatal(Error::data(message))
    }

    pub fn context(self, doing: impl Display) -> Self {
        match self {
            Self::Fatal(error) => Self::Fatal(error.context(doing)),
            other => other,
        }
    }

    /// The data is missing or bad, as opposed to the settings or the infrastructure.
    pub fn is_about_data(&self) -> bool {
        matches!(self, Self::Fatal(error) if error.kind == ErrorKind::Data)
    }

    /// The store has said no, as opposed to failing.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Fatal(error) if error.kind != ErrorKind::Infrastructure)
    }

    pub fn closed_early() -> Self {
        Self::Retryable("the connection closed early".into())
    }

    /// For a request about an object that was listed a moment ago.
    pub fn changed_if_absent(self) -> Self {
        if self.is_about_data() { Self::Changed } else { self }
    }

    pub fn into_error(self) -> Error {
        match self {
            Self::Retryable(cause) | Self::Limited(cause, _) => Error::infrastructure(cause),
            Self::Changed => Error::infrastructure("the source kept changing while it was read")
                .hint("wait until whatever writes it has finished"),
            Self::Cancelled => Error::infrastructure("the transfer was cancelled"),
            Self::Fatal(error) => error,
        }
    }

    /// Tells a fault of the input, which passed through a decoder, from the decoder's own.
    pub fn from_decoder(error: io::Error) -> Self {
        match error.downcast::<Self>() {
            Ok(fault) => fault,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Self::cut_short(),
            Err(error) => Self::corrupt(error),
        }
    }

    pub fn cut_short() -> Self {
        Error::data("the archive is cut short").hint("make or upload it again").into()
    }

    pub fn corrupt(cause: impl Display) -> Self {
        Error::data(format!("the archive is corrupt: {cause}"))
            .hint("make or upload it again")
            .into()
    }
}

impl From<tokio::task::JoinError> for Fault {
    fn from(error: tokio::task::JoinError) -> Self {
        Error::infrastructure(format!("a transfer ended abnormally: {error}")).into()
    }
}

/// Explains a failure of the local file system.
pub trait OnDisk<T> {
    fn writing(self, path: impl AsRef<Path>) -> Fallible<T>;
    fn reading(self, path: impl AsRef<Path>) -> Fallible<T>;
}

impl<T, E: Into<io::Error>> OnDisk<T> for Result<T, E> {
    fn writing(self, path: impl AsRef<Path>) -> Fallible<T> {
        self.map_err(|cause| {
            let (cause, path) = (cause.into(), shown(path.as_ref()));
            let message = format!("cannot write {path}: {cause}");
            Fault::Fatal(match cause.raw_os_error().unwrap_or(0) {
                libc::ENOSPC | libc::EDQUOT => {
                    Error::infrastructure(format!("the disk is full: {message}"))
                        .hint("free space or inodes there, or choose a larger volume")
                }
                libc::EACCES | libc::EPERM | libc::EROFS => Error::settings(message)
                    .hint("choose a destination that this user can write to"),
                libc::ENOTDIR | libc::EISDIR | libc::ELOOP | libc::ENOTEMPTY | libc::EEXIST => {
                    Error::data(message).hint(
                        "one name is wanted both as a folder and as a file or link; \
                         move away what is there, or choose another destination",
                    )
                }
                libc::ENAMETOOLONG | libc::EILSEQ | libc::EFBIG => Error::data(message),
                _ => Error::infrastructure(message),
            })
        })
    }

    fn reading(self, path: impl AsRef<Path>) -> Fallible<T> {
        self.map_err(|cause| {
            let cause = cause.into();
            let message = format!("cannot read {}: {cause}", shown(path.as_ref()));
            Fault::Fatal(match cause.raw_os_error().unwrap_or(0) {
                libc::ENOENT | libc::ENOTDIR | libc::ELOOP => {
                    Error::data(message).hint("check the path, and that its volume is mounted")
                }
                libc::EACCES | libc::EPERM => {
                    Error::settings(message).hint("make it readable by this user")
                }
                _ => Error::infrastructure(message),
            })
        })
    }
}

/// A name that came from data, made safe for a log line.
pub fn shown(path: &Path) -> String {
    const LONGEST: usize = 300;
    let text = path.to_string_lossy();
    let visible = text.chars().take(LONGEST).map(|c| if c.is_control() { '?' } else { c });
    format!("`{}`", visible.collect::<String>())
}

/// A library's error with all its causes, on one line and without credentials.
pub fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    scrub(&text)
}

/// Another program's words on one line, with the credentials taken out of every URL.
pub fn scrub(text: &str) -> String {
    redact_url(&text.split_whitespace().collect::<Vec<_>>().join(" ")).chars().take(1000).collect()
}
