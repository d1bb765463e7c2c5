//! Tells the user and the platform how the job ended.

use std::time::Duration;

use futures::future::join_all;

use super::logs::volume::Task;
use super::logs::{self, messages};
use super::process::diagnose;
use super::state::NodeState;
use super::steps::{LifeCycle, Notice};
use super::telemetry::Monitor;
use crate::base::outcome::{Cause, Exit, Failure, Outcome};
use crate::job::plan::Job;
use crate::job::settings::LogFormat;
use crate::os::init::Chore;

/// For the small files that the platform reads. Stderr has the same text.
const NOTICE_DEADLINE: Duration = Duration::from_secs(5);

pub async fn announce(
    job: &Job,
    steps: &LifeCycle,
    state: &NodeState,
    monitor: Option<&Monitor>,
    outcome: &Outcome,
) {
    state.end(outcome);
    let notify = async |Notice { name, write }| {
        let outcome = outcome.clone();
        if let Err(error) = Task::start(move || write(&outcome)).within(NOTICE_DEADLINE).await {
            tracing::warn!("cannot write {name}: {error}");
        }
    };
    let record = async {
        if let Some(monitor) = monitor {
            // The figure that matters most is often in the very last line.
            logs::flush().await;
            monitor.finish(job).await;
        }
    };
    tokio::join!(join_all(steps.notices(outcome.is_err()).map(notify)), record);
    log(job, outcome, state);
}

/// What init says in the supervisor's place. `oom_kills` is the count from before the job.
pub fn of_killed_supervisor(
    job: &Job,
    steps: &LifeCycle,
    exit: Exit,
    oom_kills: Option<u64>,
) -> Vec<Chore<'static>> {
    let mut summary = format!("trainit's supervisor on {} {exit}", job.node.name);
    let hint = match exit == Exit::Signal(libc::SIGKILL as u8) {
        true if job.facts.oom_kills() > oom_kills => {
            summary = format!("{summary}: {}", diagnose::memory_shortage(&job.facts));
            diagnose::MEMORY_REMEDY
        }
        true => {
            "look for a lack of memory in the kernel's log, or for a script that kills processes"
        }
        false => "unless something sent that signal, this is a bug in trainit; please report it",
    };
    // The cause gives the exit code that init will have.
    let cause = Cause::Step { name: "supervisor".into(), exit };
    let failure = Failure::new(cause, summary).on(&job.node.name).hint(hint);
    if job.logs.format == LogFormat::Json {
        messages::write_json(&job.node.name);
    }
    let outcome = Err(failure.clone());
    let write = |Notice { write, .. }| -> Chore {
        let outcome = outcome.clone();
        Box::new(move || write(&outcome))
    };
    let say: Chore = Box::new(move || tracing::error!("{failure}"));
    steps.notices(true).map(write).chain([say]).collect()
}

fn log(job: &Job, outcome: &Outcome, state: &NodeState) {
    if !job.is_plain_init() || !job.data.is_empty() || !job.outputs.is_empty() {
        let spent = state.lock().time_spent();
        tracing::info!("time spent: {spent}");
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
