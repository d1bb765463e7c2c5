//! The user's custom mpirun options.

use crate::base::error::Result;
use crate::dropin::sagemaker::spec::Hyperparameters;

#[derive(Default)]
pub struct CustomOptions {
    /// For mpirun.
    pub options: Vec<String>,
    /// From `-x` and `--NCCL_DEBUG`. Each node sets them itself, for its own ranks.
    pub variables: Vec<(String, String)>,
}

impl CustomOptions {
    pub fn read(hyperparameters: &Hyperparameters, key: &str) -> Result<Self> {
        let text = hyperparameters.text(key).unwrap_or_default();
        Self::parse(&text).map_err(|problem| hyperparameters.error(key, problem))
    }

    fn parse(text: &str) -> Result<Self, String> {
        // A shell would take `#` for a comment. NUL can stand in, as no hyperparameter holds one.
        let words =
            shlex::split(&text.replace('#', "\0")).ok_or("has a quote that is never closed")?;
        let mut words = words.into_iter().map(|word| word.replace('\0', "#"));
        let mut custom = Self::default();
        while let Some(word) = words.next() {
            let mut value = || words.next().ok_or(format!("ends where `{word}` needs a value"));
            match word.as_str() {
                "--NCCL_DEBUG" => custom.variables.push(("NCCL_DEBUG".into(), value()?)),
                level if level.starts_with("--NCCL_DEBUG=") => custom.export(&level[2..]),
                "-x" | "--x" => custom.export(&value()?),
                // Every line is tagged already.
                "--tag-output" | "-tag-output" => {}
                _ => custom.options.push(word),
            }
        }
        Ok(custom)
    }

    /// A bare name needs nothing, since a rank inherits its node's whole environment.
    fn export(&mut self, assignment: &str) {
        let pair = assignment.split_once('=').filter(|(name, _)| !name.is_empty());
        self.variables.extend(pair.map(|(name, value)| (name.into(), value.into())));
    }
}
