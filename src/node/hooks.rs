//! Where a platform's own launcher does more than start ranks.

use async_trait::async_trait;

use super::process::steps::Steps;
use crate::base::outcome::{Failure, Outcome};
use crate::job::plan::Job;

/// Tells the platform how the job ended. It is called where a hung volume holds up nothing.
pub type Recorder = Box<dyn FnOnce(&Outcome) + Send>;

#[async_trait(?Send)]
pub trait Hooks {
    /// Runs once, before data staging and alongside the join: fetch code, install it, start a sync.
    /// It may change the job's command and variables, but not its shape. A stop drops the future.
    async fn prepare(&self, _job: &mut Job, _steps: &Steps) -> Result<(), Failure> {
        Ok(())
    }

    /// Runs once the ranks have ended for good, however they ended.
    async fn wind_up(&self) {}

    fn recorder(&self) -> Option<Recorder> {
        None
    }
}

/// For a platform that needs nothing more.
pub struct NoHooks;

impl Hooks for NoHooks {}
