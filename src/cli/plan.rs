//! `trainit plan`

use super::print;
use super::run::{drop_appended_train, has_command};
use crate::error::{Context, Result};
use crate::host::Facts;
use crate::plan::{Job, Preset};
use crate::settings::{Flags, Settings};
use crate::train;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: Flags,
}

pub fn run(Args { json, mut flags }: Args, facts: Facts) -> Result<u8> {
    let facts = Facts { online: false, ..facts };
    let wants_train = flags.command == ["train"];
    if wants_train {
        flags.command.clear();
    }
    drop_appended_train(&mut flags, &facts);
    let settings = Settings::load(&flags, &facts)?;
    let jobs = if wants_train && !has_command(&settings) {
        vec![train::job(&settings, &facts)?.0]
    } else {
        Job::for_each_role(&settings, &facts, &Preset::default())?
    };
    let mut summaries = jobs.iter().map(Job::summary).collect::<Result<Vec<_>>>()?;
    let mut summary = summaries.remove(0);
    summary.other_roles = summaries;
    if json {
        let text =
            serde_json::to_string_pretty(&summary).or_infrastructure("cannot write the plan")?;
        print(format_args!("{text}\n"))
    } else {
        print(summary)
    }
}
