//! Collects mistakes, so that one run reports them all.

use crate::base::error::{Error, Result};
use crate::base::sourced::Origin;

/// A longer list would bury the first mistakes, which often cause the rest.
const SHOWN: usize = 20;

#[derive(Debug, Default)]
pub struct Problems(Vec<Error>);

impl Problems {
    pub fn push(&mut self, problem: Error) {
        if self.0.len() > SHOWN || !self.0.contains(&problem) {
            self.0.push(problem);
        }
    }

    pub fn add(&mut self, message: impl Into<String>) {
        self.push(Error::settings(message));
    }

    pub fn advise(&mut self, message: impl Into<String>, hint: impl Into<String>) {
        self.push(Error::settings(message).hint(hint));
    }

    pub fn append(&mut self, others: Self) {
        others.0.into_iter().for_each(|problem| self.push(problem));
    }

    /// The value, or `None` with the error kept for later.
    pub fn check<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|problem| self.push(problem)).ok()
    }

    /// As `check`, with the origin in front of the error.
    pub fn check_at<T>(&mut self, origin: &Origin, result: Result<T>) -> Option<T> {
        self.check(result.map_err(|problem| problem.context(origin)))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Fails with everything collected so far, if there is anything.
    pub fn finish(&mut self) -> Result<()> {
        if self.is_empty() { Ok(()) } else { Err(self.take()) }
    }

    /// Everything collected so far, as one error.
    pub fn take(&mut self) -> Error {
        let mut problems = std::mem::take(&mut self.0);
        if problems.len() == 1 {
            return problems.remove(0);
        }
        let mut message = format!("{} problems:", problems.len());
        for problem in problems.iter().take(SHOWN) {
            message += &format!("\n  - {}", problem.to_string().replace('\n', "\n    "));
        }
        if problems.len() > SHOWN {
            message += &format!("\n  and {} more", problems.len() - SHOWN);
        }
        Error::settings(message)
    }
}
