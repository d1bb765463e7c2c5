//! `output/success` and `output/failure`, which tell SageMaker how the job ended.

use std::cell::RefCell;
use std::path::PathBuf;

use async_trait::async_trait;

use crate::base::error::ErrorKind;
use crate::base::outcome::{Cause, Exit, Failure, Outcome};
use crate::job::plan::Job;
use crate::job::platform::sagemaker::Layout;
use crate::node::logs::volume::{FIRST_ANSWER, Task};
use crate::node::steps::{Node, Notice, Step};
use crate::os::init::{self, Chore};

/// SageMaker shows this much of the file as the job's FailureReason.
const SHOWN: usize = 1024;
/// The cause's share of that, if the program has written to the file too.
const SHOWN_BEFORE_OWN_TEXT: usize = SHOWN / 2;

pub const INSTALL_REQUIREMENTS: &str = "pip install -r requirements.txt";
pub const INSTALL_PACKAGE: &str = "pip install .";

#[derive(Debug, Clone)]
pub struct OutcomeFiles {
    output: PathBuf,
    /// Whether the job is one process, whose own account of a failure needs no addition.
    lone: bool,
    /// What the failure file held before this job, once that has been read.
    stale: RefCell<Option<Vec<u8>>>,
    /// The script's command line, with secrets masked.
    pub command: Option<String>,
}

/// A command of the user's own may be one step of many, so its success is not the job's.
#[async_trait(?Send)]
impl Step for OutcomeFiles {
    async fn prepare(&self, _: &Node) -> Outcome {
        let file = self.output.join("failure");
        let earlier =
            Task::start(move || std::fs::read(file).unwrap_or_default()).within(FIRST_ANSWER).await;
        self.stale.replace(earlier.ok());
        Ok(())
    }

    fn notice(&self, _: bool) -> Option<Notice> {
        let files = self.clone();
        Some(notice(move |outcome| {
            if let Err(failure) = outcome {
                files.record_failure(failure);
            }
        }))
    }
}

impl OutcomeFiles {
    pub fn new(layout: &Layout) -> Self {
        Self { output: layout.output(), lone: false, stale: None.into(), command: None }
    }

    pub fn of(self, job: &Job) -> Self {
        Self { lone: job.is_lone(), ..self }
    }

    /// It forks, so it has to come before the first thread.
    pub fn clear(&self) {
        // Usually there is none; and a folder that cannot be changed is reported by `write`.
        let remove = |name| _ = std::fs::remove_file(self.output.join(name));
        init::apart([Box::new(|| ["success", "failure"].into_iter().for_each(remove)) as Chore]);
    }

    /// For an error that came before there was a job, or any thread.
    pub fn record_early(&self, failure: &Failure) {
        init::apart([Box::new(|| self.record_failure(failure)) as Chore]);
    }

    /// For a job that is all of the training, so that its success is reported too.
    pub fn into_notice(self) -> Notice {
        // `clear` has run, so whatever is there is the program's.
        self.stale.replace(Some(Vec::new()));
        notice(move |outcome| match outcome {
            Ok(()) => self.write("success", b""),
            Err(failure) => self.record_failure(failure),
        })
    }

    /// Puts the cause before what the program wrote to the file, unless that is enough by itself.
    fn record_failure(&self, failure: &Failure) {
        // A file that cannot be read holds nothing that the platform could show either.
        let own_text = std::fs::read(self.output.join("failure")).unwrap_or_default();
        if own_text.is_empty() || self.is_stale(&own_text) {
            self.write("failure", self.text(failure, SHOWN).as_bytes());
        } else if !(self.lone && matches!(failure.cause, Cause::Rank { .. })) {
            let room = SHOWN.saturating_sub(own_text.len() + 1).max(SHOWN_BEFORE_OWN_TEXT);
            let cause = self.text(failure, room);
            self.write("failure", &[cause.as_bytes(), b"\n", &own_text].concat());
        }
    }

    /// Whether the text is a launcher's report of an earlier job.
    fn is_stale(&self, text: &[u8]) -> bool {
        memchr::memmem::find(text, b"\nExitCode ").is_some()
            && self.stale.borrow().as_ref().is_none_or(|stale| stale == text)
    }

    fn write(&self, name: &str, content: &[u8]) {
        let path = self.output.join(name);
        let written =
            std::fs::create_dir_all(&self.output).and_then(|()| std::fs::write(&path, content));
        if let Err(cause) = written {
            tracing::warn!("cannot write {}: {cause}", path.display());
        }
    }

    /// The toolkit's fields, in at most `limit` bytes. Space goes first to the cause, then to the
    /// end of the traceback, and the command gets what is left.
    fn text(&self, failure: &Failure, limit: usize) -> String {
        let exit = match failure.cause {
            Cause::Rank { exit, .. } | Cause::Step { exit, .. } | Cause::Launcher { exit } => {
                Some(exit)
            }
            _ => None,
        };
        let code = match exit {
            Some(Exit::Signal(signal)) => -i32::from(signal),
            _ => failure.exit_code().into(),
        };
        let killed = exit.is_some_and(|exit| exit.code() == Exit::Signal(9).code());
        let out_of_memory = killed.then_some("OutOfMemory: Process killed by SIGKILL (signal 9)");
        let advice: Vec<_> = out_of_memory.into_iter().chain(failure.hint.as_deref()).collect();

        let summary_room = if failure.stderr_tail.is_empty() { limit * 2 / 3 } else { limit / 3 };
        let summary = start_of(&failure.summary, summary_room);
        let head = format!("{}: {summary}\nExitCode {code}", error_name(&failure.cause));
        let extra = field("ExtraInfo", limit / 4, &advice.join(". "), start_of);
        let room = limit.saturating_sub(head.len() + extra.len());
        let message = field("ErrorMessage", room, &failure.stderr_tail.join("\n"), end_of);
        let command = self.command.as_deref().filter(|_| exit.is_some()).unwrap_or_default();
        let command = field("Command", room - message.len(), command, start_of);
        [head, message, extra, command].concat()
    }
}

fn notice(write: impl FnOnce(&Outcome) + Send + 'static) -> Notice {
    Notice { name: "the platform's report".into(), write: Box::new(write) }
}

fn error_name(cause: &Cause) -> &'static str {
    match cause {
        Cause::Step { name, .. } if name == INSTALL_REQUIREMENTS => "InstallRequirementsError",
        Cause::Step { name, .. } if name == INSTALL_PACKAGE => "InstallModuleError",
        Cause::Rank { .. }
        | Cause::Step { .. }
        | Cause::Launcher { .. }
        | Cause::Stalled
        | Cause::Error(ErrorKind::CommandNotFound | ErrorKind::NotExecutable) => {
            "ExecuteUserScriptError"
        }
        Cause::Stopped { .. } => "Stopped",
        Cause::Error(_) | Cause::Lost => "Framework Error",
    }
}

/// `\nName "text"` in at most `limit` bytes, or nothing if no text fits.
fn field(name: &str, limit: usize, text: &str, cut: fn(&str, usize) -> &str) -> String {
    match cut(text, limit.saturating_sub(name.len() + "\n \"\"".len())) {
        "" => String::new(),
        text => format!("\n{name} \"{text}\""),
    }
}

fn start_of(text: &str, limit: usize) -> &str {
    &text[..text.floor_char_boundary(limit)]
}

/// Whole lines, unless the last alone is too long: then its start, which names the exception.
fn end_of(text: &str, limit: usize) -> &str {
    let starts = text.match_indices('\n').map(|(newline, _)| newline + 1);
    let mut endings = [0].into_iter().chain(starts).map(|start| &text[start..]);
    let last_line = || start_of(text.rsplit('\n').next().unwrap_or(text), limit);
    endings.find(|ending| ending.len() <= limit).unwrap_or_else(last_line)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: proptest::test_runner::RngSeed::Fixed(3),
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_text_fits_and_keeps_the_exception(
            summary in "[aé]{1,900}",
            hint in proptest::option::of("[aé]{1,900}"),
            mut stderr_tail in proptest::collection::vec("[aé]{0,200}", 0..20),
            detail in "[aé]{0,1500}",
            command in "[aé]{0,900}",
            limit in SHOWN_BEFORE_OWN_TEXT..=SHOWN,
        ) {
            stderr_tail.push(format!("ValueError: {detail}"));
            let cause = Cause::Rank { rank: Some(3), exit: Exit::Signal(9) };
            let failure = Failure { cause, host: None, summary, stderr_tail, hint };
            let files = OutcomeFiles { output: PathBuf::new(), lone: false, stale: None.into(), command: Some(command) };
            let text = files.text(&failure, limit);
            prop_assert!(text.len() <= limit, "{} bytes", text.len());
            prop_assert!(text.contains("\nExitCode -9\n") && text.contains("ValueError: "), "{text}");
        }
    }
}
