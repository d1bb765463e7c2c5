//! `trainit doctor`

use super::{plan, print_as};
use crate::base::error::Result;
use crate::inspect::doctor;
use crate::os::host::Facts;

pub fn run(plan::Args { json, flags }: plan::Args, facts: &Facts) -> Result<u8> {
    let findings = doctor::examine(plan::jobs(flags, facts), facts)?;
    print_as(json, &findings)?;
    Ok(findings.has_problem().into())
}
