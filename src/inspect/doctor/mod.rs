//! `trainit doctor`: checks what a job would need here, and gives a remedy for each finding.

mod access;
mod launching;
mod machine;
mod network;

use std::fmt::Display;

use serde::Serialize;

use crate::base::error::{Context, Error, Result};
use crate::job::plan::{Job, Preset};
use crate::job::settings::{Flags, Settings};
use crate::os::host::Facts;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// Some jobs would suffer from it.
    Warning,
    /// This job would fail.
    Problem,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: &'static str,
    verdict: Verdict,
    detail: String,
    remedy: Option<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct Findings {
    findings: Vec<Finding>,
}

/// `jobs` are what the settings and the platform gave for each of this host's roles, or why they gave nothing.
pub fn examine(jobs: Result<Vec<Job>>, facts: &Facts) -> Result<Findings> {
    let mut found = Findings::default();
    let mut other_roles = Vec::new();
    let job = match jobs {
        Ok(mut jobs) => {
            let job = jobs.remove(0);
            other_roles = jobs;
            let (platform, nodes) =
                (job.cluster.platform.unwrap_or("none"), job.cluster.members.len());
            let me = job.me();
            found.ok(
                "settings",
                format!(
                    "platform {platform}; this is {} {} in a job of {nodes}",
                    me.role, me.index
                ),
            );
            job
        }
        // The machine can still be checked, as if for a plain command.
        Err(error) => {
            found.error(
                Verdict::Problem,
                "settings",
                error,
                "correct them; `trainit plan` shows each one's origin",
            );
            let mut facts = facts.clone();
            facts.env.retain(|name, _| !name.as_encoded_bytes().starts_with(b"TRAINIT_"));
            let mut flags = Flags::default();
            flags.set("platform", "none");
            Job::new(&Settings::load(&flags, &facts)?, &facts, &Preset::default())?
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.or_infrastructure("starting the checks")?;
    runtime.block_on(async {
        [&job]
            .into_iter()
            .chain(&other_roles)
            .for_each(|job| launching::check_command(job, &mut found));
        launching::check_tools(&job, &mut found).await;
        machine::check(&job, &mut found);
        network::check(&job, &mut found).await;
        access::check(&job, &mut found).await;
    });
    // A name look-up may still be blocked on its thread.
    runtime.shutdown_background();
    Ok(found)
}

impl Findings {
    pub fn has_problem(&self) -> bool {
        self.count(Verdict::Problem) > 0
    }

    fn count(&self, verdict: Verdict) -> usize {
        self.findings.iter().filter(|finding| finding.verdict == verdict).count()
    }

    fn ok(&mut self, check: &'static str, detail: impl Display) {
        self.findings.push(Finding {
            check,
            verdict: Verdict::Ok,
            detail: detail.to_string(),
            remedy: None,
        });
    }

    fn add(
        &mut self,
        verdict: Verdict,
        check: &'static str,
        detail: impl Display,
        remedy: impl Display,
    ) {
        self.findings.push(Finding {
            check,
            verdict,
            detail: detail.to_string(),
            remedy: Some(remedy.to_string()),
        });
    }

    /// `remedy` serves when the error has no hint of its own.
    fn error(&mut self, verdict: Verdict, check: &'static str, error: Error, remedy: &str) {
        self.add(verdict, check, error.message, error.hint.as_deref().unwrap_or(remedy));
    }
}

impl Verdict {
    fn problem_if(needed: bool) -> Self {
        if needed { Self::Problem } else { Self::Warning }
    }
}

impl Display for Findings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let margin = format!("\n{:24}", "");
        for Finding { check, verdict, detail, remedy } in &self.findings {
            let verdict = format!("{verdict:?}").to_lowercase();
            writeln!(f, "{verdict:9}{check:15}{}", detail.replace('\n', &margin))?;
            remedy.iter().try_for_each(|remedy| {
                writeln!(f, "{:24}remedy: {}", "", remedy.replace('\n', &margin))
            })?;
        }
        writeln!(
            f,
            "\nproblems: {}, warnings: {}",
            self.count(Verdict::Problem),
            self.count(Verdict::Warning)
        )
    }
}
