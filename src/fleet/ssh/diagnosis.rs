//! Turns what a failed ssh or agent said into a cause and a remedy.

use crate::base::error::Error;
use crate::base::outcome::Failure;

/// How far a session had come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Login,
    Upload,
    Start,
    Session,
}

const DISK_FULL_HINT: &str = "the disk is full: free some space, as with `trainit fleet delete --runs`, or choose another `dir`";

fn is_disk_full(text: &str) -> bool {
    text.contains("No space left on device") || text.contains("Disk quota exceeded")
}

pub fn with_disk_hint(failure: Failure) -> Failure {
    let is_full = failure.stderr_tail.iter().chain([&failure.summary]).any(|it| is_disk_full(it));
    if is_full { failure.hint(DISK_FULL_HINT) } else { failure }
}

pub fn diagnose(stage: Stage, said: &[String]) -> Error {
    let line_with = |text: &str| said.iter().map(String::as_str).rfind(|line| line.contains(text));
    let last = said.last().map_or("ssh ended without a message", String::as_str);
    match stage {
        Stage::Session => Error::infrastructure(format!("the connection was lost: {last}"))
            .hint("run the command again; what was finished is kept"),
        Stage::Login if line_with("IDENTIFICATION HAS CHANGED").is_some() => {
            let offending = line_with("Offending").unwrap_or(last);
            Error::settings(format!("the host key has changed: {offending}"))
                .hint("if the host was really reinstalled, remove the old key with `ssh-keygen -R`")
        }
        Stage::Login if line_with("Host key verification failed").is_some() => {
            Error::settings("the host key is not known")
                .hint("your ssh configuration asks for known keys: add this one to known_hosts")
        }
        Stage::Login => match line_with("Permission denied (") {
            Some(line) if line.contains("password") || line.contains("keyboard-interactive") => {
                Error::settings(format!("the login was refused: {line}")).hint(
                    "check the user and the password; with no terminal, give a `password-file`",
                )
            }
            Some(line) => Error::settings(format!("the login was refused: {line}"))
                .hint("check the user, and name the key in `identity` or your ssh configuration"),
            None => {
                // Through a jump host, the last line says only that the connection closed.
                let detail = line_with("ssh: ").or_else(|| line_with("open failed"));
                Error::infrastructure(format!("cannot connect: {}", detail.unwrap_or(last)))
                    .hint("check that the host is up and that `ssh` to it works from here")
            }
        },
        Stage::Upload | Stage::Start => {
            let verb = if stage == Stage::Upload { "copy" } else { "start" };
            let error =
                |line: &str| Error::infrastructure(format!("cannot {verb} trainit: {line}"));
            match said.iter().find(|line| is_disk_full(line)) {
                Some(line) => error(line).hint(DISK_FULL_HINT),
                None => error(last).hint(
                    "the user must be able to write to `dir` and to run programs from it (no noexec)",
                ),
            }
        }
    }
}
