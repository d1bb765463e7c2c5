//! Tells the user and the platform how the job ended.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use bytesize::ByteSize;
use futures::future::join_all;

use super::hooks::{Hooks, Recorder};
use super::timeline::Timeline;
use crate::base::outcome::{Cause, Exit, Failure, Outcome};
use crate::job::plan::Job;
use crate::job::settings::LogFormat;
use crate::node::logs::volume::Errand;
use crate::node::logs::{self, messages};
use crate::node::telemetry::Monitor;
use crate::os::init::Chore;

/// Kubernetes keeps this much of the termination log.
const TERMINATION_LOG_BYTES: usize = 4096;
/// For the small files that the platform reads. Stderr has the same text.
const NOTICE_DEADLINE: Duration = Duration::from_secs(5);

pub async fn announce(
    job: &Job,
    hooks: &dyn Hooks,
    monitor: Option<&Monitor>,
    outcome: &Outcome,
    timeline: &Timeline,
) {
    let notify = async |(what, recorder): (String, Recorder)| {
        let outcome = outcome.clone();
        if let Err(error) = Errand::start(move || recorder(&outcome)).within(NOTICE_DEADLINE).await
        {
            tracing::warn!("cannot write {what}: {error}");
        }
    };
    let record = async {
        if let Some(monitor) = monitor {
            // The figure that matters most is often in the very last line.
            logs::flush().await;
            monitor.finish(job, outcome).await;
        }
    };
    tokio::join!(join_all(notices(job, hooks, outcome.is_err()).map(notify)), record);
    log(job, outcome, timeline);
}

/// What init says in the supervisor's place. `oom_kills` is the count from before the job.
pub fn of_killed_supervisor(
    job: &Job,
    hooks: &dyn Hooks,
    exit: Exit,
    oom_kills: Option<u64>,
) -> Vec<Chore<'static>> {
    let mut summary = format!("trainit's supervisor on {} {exit}", job.node_name);
    let hint = match exit == Exit::Signal(libc::SIGKILL as u8) {
        true if job.facts.oom_kills() > oom_kills => {
            summary += &job.facts.memory_limit().map_or_else(
                || ": the machine ran out of memory".to_owned(),
                |limit| {
                    format!(": out of memory: the memory limit of {} was reached", ByteSize(limit))
                },
            );
            "raise the memory limit, or use smaller batches or fewer loader workers"
        }
        true => {
            "look for a lack of memory in the kernel's log, or for a script that kills processes"
        }
        false => "unless something sent that signal, this is a bug in trainit; please report it",
    };
    // The cause gives the exit code that init will have.
    let cause = Cause::Step { name: "supervisor".into(), exit };
    let failure = Failure::new(cause, summary).on(&job.node_name).hint(hint);
    if job.logs.format == LogFormat::Json {
        messages::write_json(&job.node_name);
    }
    let say: Recorder = Box::new(|outcome| {
        outcome.as_ref().err().iter().for_each(|failure| tracing::error!("{failure}"))
    });
    let chore = |recorder: Recorder| -> Chore {
        let outcome = Err(failure.clone());
        Box::new(move || recorder(&outcome))
    };
    notices(job, hooks, true).map(|(_, recorder)| recorder).chain([say]).map(chore).collect()
}

/// The files that tell the platform, each with what a message calls it.
fn notices(
    job: &Job,
    hooks: &dyn Hooks,
    has_failed: bool,
) -> impl Iterator<Item = (String, Recorder)> + use<> {
    let termination_log = job.termination_log.clone().filter(|_| has_failed).map(|path| {
        let name = path.display().to_string();
        // It exists only where Kubernetes has made it, and stderr gets the same text.
        let write = move |outcome: &Outcome| {
            let _ = outcome.as_ref().map_err(|failure| write_termination_log(&path, failure));
        };
        (name, Box::new(write) as Recorder)
    });
    let own = hooks.recorder().map(|recorder| ("the platform's report".to_owned(), recorder));
    termination_log.into_iter().chain(own)
}

fn log(job: &Job, outcome: &Outcome, timeline: &Timeline) {
    if !job.is_plain_init() || !job.data.is_empty() || !job.outputs.is_empty() {
        tracing::info!("time spent: {timeline}");
    }
    let Err(failure) = outcome else { return };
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
