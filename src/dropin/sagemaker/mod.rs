//! Stands in for `sagemaker-training`, and for the launch modules of AWS's framework images.
//!
//! It has four parts, and each uses only those before it:
//!
//! 1. `spec` reads what the job asks for.
//! 2. `preset` turns that into a command, a launcher and variables for the plan.
//! 3. `outcome_files` tells SageMaker how the job ended.
//! 4. `toolkit` is the life-cycle step that fetches and installs the code, and mirrors its output.

mod outcome_files;
mod preset;
mod spec;
mod toolkit;

pub use self::outcome_files::OutcomeFiles;
pub use self::spec::Purpose;
use self::spec::Spec;
use self::toolkit::Toolkit;
use crate::base::error::{Error, Result};
use crate::job::plan::Job;
use crate::job::platform::any_is_set;
use crate::job::platform::sagemaker::Layout;
use crate::job::settings::{Settings, value};
use crate::node::steps::Step;
use crate::os::host::Facts;

pub fn has_traces(facts: &Facts) -> bool {
    any_is_set(facts, &["SAGEMAKER_BASE_DIR", "SAGEMAKER_PROGRAM", "TRAINING_JOB_NAME"])
        || Layout::new(facts).input().exists()
}

pub fn job(
    settings: &Settings,
    facts: &Facts,
    purpose: Purpose,
) -> Result<(Job, Option<Box<dyn Step>>)> {
    let spec = Spec::read(settings, facts, purpose)?;
    refuse_lone_copies(&spec, settings)?;
    // This is a guess until the code is fetched, and `Toolkit` corrects it then.
    let kind = spec.entry_point.kind(&spec.code());
    let program = preset::command::program(&spec, kind, true)?;
    let mut job = Job::new(settings, facts, &preset::build(&spec, &program)?)?;
    keep_saves_apart(&spec, settings, &mut job)?;
    let toolkit = Toolkit::new(spec, &job, program.len());
    Ok((job, Some(Box::new(toolkit))))
}

/// A host that runs alone is a job of its own, and a URL takes the generations of one job.
fn keep_saves_apart(spec: &Spec, settings: &Settings, job: &mut Job) -> Result<()> {
    let is_apart = spec.config.resources.hosts.len() > 1 && spec.distribution.strategy.is_none();
    let has_url = job.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.url.is_some());
    let Some(asked) = settings.checkpoint.as_ref().filter(|_| is_apart && has_url) else {
        return Ok(());
    };
    let origin = &asked.origin;
    if !spec.distribution.groups.is_truthy() {
        let message =
            format!("{origin}: no switch is on, so each host would be a job of its own at one URL");
        return Err(Error::settings(message)
            .hint("give the estimator a `distribution`, or run `trainit -- COMMAND`"));
    }
    job.checkpoint = None;
    job.warnings
        .push(format!("{origin} has no effect on this host, which is in no distribution group"));
    Ok(())
}

/// With no switch each host runs alone, and would take its own ranks for the whole job.
fn refuse_lone_copies(spec: &Spec, settings: &Settings) -> Result<()> {
    if spec.distribution.groups.is_truthy() || spec.config.resources.hosts.len() == 1 {
        return Ok(());
    }
    let launcher = settings.launcher.iter().filter(|asked| asked.value.needs_remote_shell);
    let framework = settings.framework.iter().filter(|asked| !asked.value.0.is_empty());
    let gang = settings.gang.iter().filter(|asked| asked.value == value::Switch::On);
    let origins = launcher.map(|asked| &asked.origin).chain(framework.map(|asked| &asked.origin));
    let Some(origin) = origins.chain(gang.map(|asked| &asked.origin)).next() else { return Ok(()) };
    Err(Error::settings(format!("{origin} asks for a distributed job, but no switch is on"))
        .hint("give the estimator a `distribution`, or run `trainit -- COMMAND`"))
}
