//! `trainit plan`

use super::print_as;
use super::run::{drop_appended_train, has_command};
use crate::base::error::Result;
use crate::dropin;
use crate::job::plan::{Job, Preset};
use crate::job::settings::{Flags, Settings};
use crate::os::host::Facts;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    pub(super) json: bool,
    #[command(flatten)]
    pub(super) flags: Flags,
}

pub fn run(Args { json, flags }: Args, facts: Facts) -> Result<u8> {
    let jobs = jobs(flags, &Facts { online: false, ..facts })?;
    let mut summaries = jobs.iter().map(Job::summary).collect::<Result<Vec<_>>>()?;
    let mut summary = summaries.remove(0);
    summary.other_roles = summaries;
    print_as(json, &summary)
}

/// What these flags would run on this host: a job for each of its roles, and at least one.
pub(super) fn jobs(mut flags: Flags, facts: &Facts) -> Result<Vec<Job>> {
    let wants_train = flags.command == ["train"];
    if wants_train {
        flags.command.clear();
    }
    drop_appended_train(&mut flags, facts);
    let settings = Settings::load(&flags, facts)?;
    if wants_train && !has_command(&settings) {
        Ok(vec![dropin::job(&settings, facts, dropin::Purpose::Show)?.0])
    } else {
        Job::for_each_role(&settings, facts, &Preset::default())
    }
}
