//! `trainit run`

use crate::error::{Error, Result};
use crate::host::Facts;
use crate::local::{self, Copy};
use crate::plan::{Job, Preset};
use crate::platform::sagemaker;
use crate::settings::{Flags, Settings};
use crate::supervise::{self, NoHooks};

pub fn run(mut flags: Flags, facts: &Facts) -> Result<u8> {
    drop_appended_train(&mut flags, facts);
    let settings = Settings::load(&flags, facts)?;
    let jobs = Job::for_each_role(&settings, facts, &Preset::default())?;
    jobs.iter().try_for_each(require_command)?;
    Ok(match <[Job; 1]>::try_from(jobs) {
        Ok([job]) => supervise::run(job, Box::new(NoHooks)),
        Err(jobs) => {
            local::run_copies(jobs.iter().map(|job| copy_for(job, flags.clone())).collect())
        }
    })
}

/// SageMaker starts the image with the argument `train`, which lands after an entrypoint's command.
pub fn drop_appended_train(flags: &mut Flags, facts: &Facts) {
    if flags.command.last().is_some_and(|word| word == "train") && sagemaker::is_present(facts) {
        flags.command.pop();
    }
}

pub fn require_command(job: &Job) -> Result<()> {
    if job.program.command.is_empty() {
        let hint =
            "run `trainit -- COMMAND`, or give `command` in a job file; see `trainit --help`";
        return Err(Error::settings("there is no command to run").hint(hint));
    }
    Ok(())
}

/// The copy of trainit that runs one of this host's roles.
fn copy_for(job: &Job, mut flags: Flags) -> Copy {
    flags.set("role", job.me().role);
    flags.set("node-rank", job.me().node_rank);
    Copy { args: ["run".into()].into_iter().chain(flags.to_args()).collect(), env: Vec::new() }
}
