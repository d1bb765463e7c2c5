//! Turns what a failed ssh said into a cause and a remedy.

use crate::base::error::{Error, ErrorKind};

/// How far a session had come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Login,
    Upload,
    Start,
    Session,
}

pub const DISK_FULL_HINT: &str = "the disk is full: free some space, as with `trainit fleet delete --runs`, or choose another `dir`";

pub fn is_disk_full(text: &str) -> bool {
    text.contains("No space left on device") || text.contains("Disk quota exceeded")
}

pub fn diagnose(stage: Stage, said: &[String]) -> Error {
    let line_with = |text: &str| said.iter().rfind(|line| line.contains(text));
    let last = said.last().map_or("ssh ended without a message", String::as_str);
    let error = |kind, what: &str, detail: &str| Error::new(kind, format!("{what}: {detail}"));
    match stage {
        Stage::Session => error(ErrorKind::Infrastructure, "the connection was lost", last)
            .hint("run the command again; what was finished is kept"),
        Stage::Login if line_with("IDENTIFICATION HAS CHANGED").is_some() => {
            let offending = line_with("Offending").map_or(last, String::as_str);
            error(ErrorKind::Settings, "the host key has changed", offending)
                .hint("if the host was really reinstalled, remove the old key with `ssh-keygen -R`")
        }
        Stage::Login if line_with("Host key verification failed").is_some() => {
            Error::settings("the host key is not known")
                .hint("your ssh configuration asks for known keys: add this one to known_hosts")
        }
        Stage::Login => match line_with("Permission denied (") {
            Some(line) if line.contains("password") || line.contains("keyboard-interactive") => {
                error(ErrorKind::Settings, "the login was refused", line).hint(
                    "check the user and the password; with no terminal, give a `password-file`",
                )
            }
            Some(line) => error(ErrorKind::Settings, "the login was refused", line)
                .hint("check the user, and name the key in `identity` or your ssh configuration"),
            None => {
                // Through a jump host, the last line says only that the connection closed.
                let detail = line_with("ssh: ").or_else(|| line_with("open failed"));
                error(
                    ErrorKind::Infrastructure,
                    "cannot connect",
                    detail.map_or(last, String::as_str),
                )
                .hint("check that the host is up and that `ssh` to it works from here")
            }
        },
        Stage::Upload | Stage::Start => {
            let what =
                if stage == Stage::Upload { "cannot copy trainit" } else { "cannot start trainit" };
            match said.iter().find(|line| is_disk_full(line)) {
                Some(line) => error(ErrorKind::Infrastructure, what, line).hint(DISK_FULL_HINT),
                None => error(ErrorKind::Infrastructure, what, last).hint(
                    "the user must be able to write to `dir` and to run programs from it (no noexec)",
                ),
            }
        }
    }
}
