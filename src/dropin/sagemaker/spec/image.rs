//! Which of AWS's framework images this is, as told by its launch module.

use super::hyperparameters::Hyperparameters;
use crate::base::error::{Error, Result};
use crate::base::python::Value;
use crate::os::host::Facts;

const VARIABLE: &str = "SAGEMAKER_TRAINING_MODULE";
const PYTORCH: &str = "sagemaker_pytorch_container.training:main";
const TENSORFLOW: &str = "sagemaker_tensorflow_container.training:main";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FrameworkImage {
    Pytorch,
    Tensorflow,
}

impl FrameworkImage {
    pub fn detect(facts: &Facts) -> Result<Option<Self>> {
        match facts.var(VARIABLE) {
            None => Ok(None),
            Some(PYTORCH) => Ok(Some(Self::Pytorch)),
            Some(TENSORFLOW) => Ok(Some(Self::Tensorflow)),
            Some(other) => Err(Error::settings(format!(
                "{VARIABLE} is `{other}`, a Python launcher that trainit cannot stand in for"
            ))
            .hint(format!(
                "trainit knows {PYTORCH} and {TENSORFLOW}. Empty the variable to run the entry \
                 point directly, or keep that launcher with ENTRYPOINT [\"trainit\", \"--\", \"train\"]"
            ))),
        }
    }
}

/// The trials of a tuning job share their hyperparameters, so each needs a folder of its own.
pub fn separate_tuning_trials(hyperparameters: &mut Hyperparameters, facts: &Facts) {
    if hyperparameters.get("_tuning_objective_metric").is_some()
        && let Some(Value::Text(dir)) = hyperparameters.user.get_mut("model_dir")
        && let Some(job) = facts.var("TRAINING_JOB_NAME")
        && !dir.starts_with("/opt/ml")
    {
        *dir = format!("{dir}/{job}/model");
    }
}
