//! The job file's `setup` steps, each rerun only when something it depends on has changed.

use crate::data::Staged;
use crate::outcome::Failure;
use crate::plan::Job;
use crate::supervise::Steps;

pub async fn run(job: &Job, _staged: &[Staged], _steps: &Steps) -> Result<(), Failure> {
    if job.setup.is_empty() { Ok(()) } else { todo!() }
}
