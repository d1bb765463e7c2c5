//! The Python modules that are imported ahead of each attempt.

use super::collections::read_joined;
use super::read::{Value, expected};
use crate::job::settings::problems::Problems;
use crate::job::settings::schema::{self, Schema};
use crate::job::settings::spelling::{is_off, words};
use crate::job::settings::yaml::Node;

/// Empty for `off`.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize)]
pub struct Preload {
    /// Whatever installed packages the script imports at its top.
    pub auto: bool,
    pub modules: Vec<String>,
}

impl Preload {
    pub fn is_wanted(&self) -> bool {
        self.auto || !self.modules.is_empty()
    }

    /// As the flag would have them.
    pub fn words(&self) -> Vec<String> {
        self.auto.then(|| "auto".into()).into_iter().chain(self.modules.clone()).collect()
    }
}

impl Value for Preload {
    fn parse(text: &str) -> Result<Self, String> {
        let is_name = |part: &str| {
            part.starts_with(|c: char| !c.is_ascii_digit())
                && part.chars().all(|c| c.is_alphanumeric() || c == '_')
        };
        let mut preload = Self::default();
        for word in words(text).filter(|_| !is_off(text)) {
            if word.eq_ignore_ascii_case("auto") || word.eq_ignore_ascii_case("true") {
                preload.auto = true;
            } else if word.split('.').all(is_name) {
                preload.modules.push(word.into());
            } else {
                return Err(expected("auto, or modules as `import` names them", word));
            }
        }
        Ok(preload)
    }

    fn read(node: &Node, key: &str, problems: &mut Problems) -> Option<Self> {
        read_joined(node, key, problems)
    }

    fn repeat(&mut self, later: Self) {
        self.auto |= later.auto;
        self.modules.extend(later.modules);
    }

    fn schema() -> Schema {
        schema::one_or_many(schema::text())
    }
}
