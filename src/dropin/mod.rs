//! `trainit train`: what the platform's own launcher would do.

mod paddlecloud;
mod sagemaker;

use crate::base::error::{Error, Result};
use crate::job::plan::Job;
use crate::job::platform;
use crate::job::platform::sagemaker::Layout;
use crate::job::settings::Settings;
use crate::node::steps::Step;
use crate::os::host::Facts;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Run,
    /// Secrets are masked before they are rendered, in forms where nothing else would find them.
    Show,
}

/// This node's job, and the work around it. Deciding it writes nothing.
pub fn job(
    settings: &Settings,
    facts: &Facts,
    purpose: Purpose,
) -> Result<(Job, Option<Box<dyn Step>>)> {
    let detected = platform::name(settings, facts)?;
    // Being asked to `train` is a marker itself, so a broken set-up is reported and not missed.
    let by_traces = || match () {
        () if settings.platform.is_some() => None,
        () if paddlecloud::has_traces(facts) => Some(platform::paddlecloud::NAME),
        () => sagemaker::has_traces(facts).then_some(platform::sagemaker::NAME),
    };
    let ours = [platform::sagemaker::NAME, platform::paddlecloud::NAME];
    match detected.filter(|name| ours.contains(name)).or_else(by_traces) {
        Some(platform::sagemaker::NAME) => sagemaker::job(settings, facts, purpose),
        Some(_) => Ok((paddlecloud::job(settings, facts)?, None)),
        None => Err(Error::settings(
            "`train` stands in for the launcher of SageMaker or PaddleCloud, and this is neither",
        )
        .hint(
            "run `trainit -- COMMAND`; or rehearse with SAGEMAKER_BASE_DIR set to a copy of \
             /opt/ml, or with PaddleCloud's TRAINING_ROLE",
        )),
    }
}

/// Whether a command of just `train`, as in `trainit --log-level warn train`, means PaddleCloud's.
pub fn names_start_script(command: &[std::ffi::OsString], facts: &Facts) -> bool {
    command == ["train"] && paddlecloud::has_traces(facts) && facts.program("train").is_none()
}

/// What a job with a command of its own still owes its platform.
pub fn step_for_command(job: &Job) -> Option<Box<dyn Step>> {
    if job.cluster.platform != Some(platform::sagemaker::NAME) {
        return None;
    }
    match Layout::new(&job.facts) {
        layout if layout.exists() => Some(Box::new(sagemaker::Report::new(&layout).of(job))),
        _ => None,
    }
}

/// Forgets how an earlier job in the same folders ended, which would pass for this one's words.
pub fn clear_reports(facts: &Facts) {
    sagemaker::Report::new(&Layout::new(facts)).clear();
}

/// Tells the platform of an error that came before there was a job.
pub fn report(facts: &Facts, error: &Error) {
    let layout = Layout::new(facts);
    if sagemaker::has_traces(facts) && layout.exists() {
        sagemaker::Report::new(&layout).record(&Err(error.clone().into()));
    }
}

/// The first of two names that is on `PATH`. If neither is, starting the first will say so.
fn choose_program(facts: &Facts, names: [&'static str; 2]) -> &'static str {
    names.into_iter().find(|name| facts.program(name).is_some()).unwrap_or(names[0])
}
