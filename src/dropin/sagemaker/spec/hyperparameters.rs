//! Decoded hyperparameters, sorted by whom they are for.

use std::fmt::Display;

use crate::base::error::{Error, Result};
use crate::base::python::{self, Fault, Object, Value};
use crate::job::platform::sagemaker::{ConfigFile, Layout};

/// The toolkit reads these itself, and the script does not get them.
const RESERVED: [&str; 9] = [
    "sagemaker_program",
    "sagemaker_submit_directory",
    "sagemaker_region",
    "sagemaker_job_name",
    "sagemaker_container_log_level",
    "sagemaker_enable_cloudwatch_metrics",
    "sagemaker_s3_output",
    "default_user_module_name",
    "_tuning_objective_metric",
];

pub struct Hyperparameters {
    file: ConfigFile,
    reserved: Object,
    /// The other keys that start with `sagemaker_`.
    pub framework: Object,
    /// What the script gets as arguments.
    pub user: Object,
}

impl Hyperparameters {
    pub fn read(layout: &Layout) -> Result<Self> {
        let (file, written) = ConfigFile::read(layout, "hyperparameters.json")?;
        let mut all = Self { file, reserved: [].into(), framework: [].into(), user: [].into() };
        for (key, value) in written {
            let value = match value.as_text().map(python::parse) {
                Some(Ok(decoded)) => decoded,
                Some(Err(fault @ Fault::TooDeep)) => {
                    return Err(all.error(&key, format!("is refused: {fault}")));
                }
                // Text that is not JSON stands for itself.
                Some(Err(Fault::Syntax { .. })) | None => value,
            };
            if let Some(flaw) = unpassable(&key, &value) {
                return Err(all.error(&key, format!("holds {flaw}, which no program can be given")));
            }
            let owner = match key.as_str() {
                key if RESERVED.contains(&key) => &mut all.reserved,
                key if key.starts_with("sagemaker_") => &mut all.framework,
                _ => &mut all.user,
            };
            owner.insert(key, value);
        }
        Ok(all)
    }

    /// A reserved or framework value.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.reserved.get(key).or_else(|| self.framework.get(key))
    }

    /// A reserved or framework value as text; null and the empty string count as absent.
    pub fn text(&self, key: &str) -> Option<String> {
        let value = self.get(key).filter(|value| **value != Value::Null)?;
        Some(value.to_str()).filter(|text| !text.is_empty())
    }

    /// Whether a switch is on. The SDK's plain `Estimator` sends Python's `False` as text.
    pub fn is_on(&self, key: &str) -> bool {
        self.get(key).is_some_and(|value| {
            value.is_truthy() && !value.as_text().is_some_and(|t| t.eq_ignore_ascii_case("false"))
        })
    }

    /// A number of processes; zero counts as absent.
    pub fn count(&self, key: &str) -> Result<Option<u32>> {
        let Some(text) = self.text(key) else { return Ok(None) };
        match text.trim().parse::<u32>() {
            Ok(count) => Ok(Some(count).filter(|&count| count > 0)),
            Err(_) => Err(self.error(key, format!("must be a number of processes, not {text:?}"))),
        }
    }

    pub fn error(&self, key: &str, problem: impl Display) -> Error {
        self.file.error(key, problem)
    }
}

/// Looks at the texts that are passed on unescaped: the key, a string, and an object's own fields.
fn unpassable(key: &str, value: &Value) -> Option<&'static str> {
    let flaw = |key: &str, value: &Value| match value {
        Value::BrokenText(_) => Some("half of a surrogate pair"),
        Value::Text(text) if text.contains('\0') => Some("a NUL character"),
        _ => key.contains('\0').then_some("a NUL character"),
    };
    flaw(key, value).or_else(|| match value {
        Value::Object(fields) => fields.iter().find_map(|(key, value)| flaw(key, value)),
        _ => None,
    })
}
