//! `trainit train`: what the platform's own launcher would do.

mod paddlecloud;
mod python;
mod sagemaker;

use self::sagemaker::OutcomeFiles;
pub use self::sagemaker::Purpose;
use crate::base::error::{Error, Result};
use crate::job::plan::Job;
use crate::job::platform;
use crate::job::platform::sagemaker::Layout;
use crate::job::settings::Settings;
use crate::node::steps::Step;
use crate::os::host::Facts;

/// This node's job, and the work around it. Deciding it writes nothing.
pub fn job(
    settings: &Settings,
    facts: &Facts,
    purpose: Purpose,
) -> Result<(Job, Option<Box<dyn Step>>)> {
    let detected = platform::name(settings, facts)?;
    // With `train`, a trace of a platform is enough, so that its broken set-up is reported.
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

/// The step that reports a failure to the platform, for a job with a command of its own.
pub fn step_for_command(job: &Job) -> Option<Box<dyn Step>> {
    let layout = Layout::new(&job.facts);
    let is_on_sagemaker =
        job.cluster.platform == Some(platform::sagemaker::NAME) && layout.exists();
    is_on_sagemaker.then(|| Box::new(OutcomeFiles::new(&layout).of(job)) as _)
}

/// Removes an earlier job's reports from the same folders, so that none is taken for this job's.
pub fn clear_reports(facts: &Facts) {
    OutcomeFiles::new(&Layout::new(facts)).clear();
}

/// Tells the platform of an error that came before there was a job.
pub fn report(facts: &Facts, error: &Error) {
    let layout = Layout::new(facts);
    if sagemaker::has_traces(facts) && layout.exists() {
        OutcomeFiles::new(&layout).record_early(&error.clone().into());
    }
}
