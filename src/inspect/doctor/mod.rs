//! `trainit doctor`: checks what a job would need here, and gives a remedy for each finding.

mod access;
mod findings;
mod launching;
mod machine;
mod network;

use self::findings::{Findings, Verdict};
use crate::base::error::{Context, Result};
use crate::job::plan::{Job, Preset};
use crate::job::settings::{Flags, Settings};
use crate::os::host::Facts;

/// `jobs` holds a job for each of this host's roles, or the reason why the settings give none.
pub fn examine(jobs: Result<Vec<Job>>, facts: &Facts) -> Result<Findings> {
    let mut found = Findings::default();
    let jobs = match jobs {
        Ok(jobs) => {
            let (cluster, me) = (&jobs[0].cluster, jobs[0].me());
            let (platform, nodes) = (cluster.platform.unwrap_or("none"), cluster.members.len());
            let place = format!("{} {} in a job of {nodes}", me.role, me.index);
            found.ok("settings", format!("platform {platform}; this is {place}"));
            jobs
        }
        // The machine can still be checked, as if for a plain command.
        Err(error) => {
            let remedy = "correct them; `trainit plan` shows each one's origin";
            found.error(Verdict::Problem, "settings", error, remedy);
            let mut facts = facts.clone();
            facts.env.retain(|name, _| !name.as_encoded_bytes().starts_with(b"TRAINIT_"));
            let mut flags = Flags::default();
            flags.set("platform", "none");
            vec![Job::new(&Settings::load(&flags, &facts)?, &facts, &Preset::default())?]
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.or_infrastructure("starting the checks")?;
    runtime.block_on(async {
        jobs.iter().for_each(|job| launching::check_command(job, &mut found));
        launching::check_tools(&jobs[0], &mut found).await;
        machine::check(&jobs[0], &mut found);
        network::check(&jobs[0], &mut found).await;
        access::check(&jobs[0], &mut found).await;
    });
    // A name look-up may still be blocked on its thread.
    runtime.shutdown_background();
    Ok(found)
}
