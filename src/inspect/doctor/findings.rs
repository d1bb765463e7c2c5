//! What the checks found, as text or JSON.

use std::fmt::Display;

use serde::Serialize;

use crate::base::error::Error;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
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

impl Findings {
    pub fn has_problem(&self) -> bool {
        self.count(Verdict::Problem) > 0
    }

    fn count(&self, verdict: Verdict) -> usize {
        self.findings.iter().filter(|finding| finding.verdict == verdict).count()
    }

    pub fn ok(&mut self, check: &'static str, detail: impl Display) {
        let detail = detail.to_string();
        self.findings.push(Finding { check, verdict: Verdict::Ok, detail, remedy: None });
    }

    pub fn warn(&mut self, check: &'static str, detail: impl Display, remedy: &str) {
        self.add(Verdict::Warning, check, detail, remedy);
    }

    pub fn add(
        &mut self,
        verdict: Verdict,
        check: &'static str,
        detail: impl Display,
        remedy: &str,
    ) {
        let (detail, remedy) = (detail.to_string(), Some(remedy.into()));
        self.findings.push(Finding { check, verdict, detail, remedy });
    }

    /// `remedy` serves when the error has no hint of its own.
    pub fn error(&mut self, verdict: Verdict, check: &'static str, error: Error, remedy: &str) {
        self.add(verdict, check, error.message, error.hint.as_deref().unwrap_or(remedy));
    }
}

impl Verdict {
    pub fn problem_if(needed: bool) -> Self {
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
        let [problems, warnings] = [Verdict::Problem, Verdict::Warning].map(|it| self.count(it));
        writeln!(f, "\nproblems: {problems}, warnings: {warnings}")
    }
}
