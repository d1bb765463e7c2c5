//! The launch modules of AWS's framework images.

use std::time::Duration;

use super::codeartifact::regional_endpoint;
use super::hyperparameters::Hyperparameters;
use super::installed::Installed;
use super::request::Request;
use crate::base::error::{Error, Result};
use crate::base::python::Value;
use crate::data::{self, aws};
use crate::os::host::Facts;

const VARIABLE: &str = "SAGEMAKER_TRAINING_MODULE";
const TORCH_VERSION: &str = "SM_DLC_TORCH_VERSION";
const REGION_TIMEOUT: Duration = Duration::from_secs(10);
const PYTORCH: &str = "sagemaker_pytorch_container.training:main";
const TENSORFLOW: &str = "sagemaker_tensorflow_container.training:main";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Profile {
    Pytorch,
    Tensorflow,
}

impl Profile {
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

/// The variables that take a look at Python or at the network.
pub async fn late_variables(
    request: &Request,
    installed: &Installed,
) -> Vec<(&'static str, String)> {
    let mut vars = Vec::new();
    match request.profile {
        Some(Profile::Pytorch) => {
            vars.extend(installed.torch_version.clone().map(|version| (TORCH_VERSION, version)));
        }
        Some(Profile::Tensorflow) => {
            vars.extend(model_bucket_region(request).await.map(|region| ("S3_REGION", region)));
        }
        None => {}
    }
    let set_here =
        installed.torch_version.as_deref().filter(|_| request.profile == Some(Profile::Pytorch));
    let version = set_here.or(request.facts.var(TORCH_VERSION));
    if let Some(version) = version.filter(|_| request.model_parallel().is_some()) {
        let before_2 = version.starts_with("0.") || version.starts_with("1.");
        let tuning = [("NCCL_PROTO", "simple"), ("NCCL_ALGO", "ring")];
        let wanted = tuning.into_iter().take(if before_2 { 1 } else { 2 });
        let unset = wanted.filter(|(name, _)| request.facts.var(name).is_none());
        vars.extend(unset.map(|(name, value)| (name, value.into())));
    }
    vars
}

/// S3 names a bucket's region in every answer about it, a refusal included, so this needs no keys.
async fn model_bucket_region(request: &Request) -> Option<String> {
    let model_dir = request.config.hyperparameters.user.get("model_dir")?.as_text()?;
    let bucket = model_dir.strip_prefix("s3://")?.split('/').next()?;
    let facts = &request.facts;
    let ask = async {
        let aws = aws::Credentials::new(facts).map_err(|error| error.message)?;
        let region = request.region.as_deref().unwrap_or(aws.region());
        let server = facts.var("S3_ENDPOINT_URL").or(aws.endpoint("s3")).map(String::from);
        let server = server.unwrap_or_else(|| regional_endpoint("s3", region));
        let client = data::http_client(facts).map_err(|error| error.message)?;
        let url = format!("{}/{bucket}", server.trim_end_matches('/'));
        let answer = client.head(url).timeout(REGION_TIMEOUT).send().await;
        let answer = answer.map_err(|error| error.without_url().to_string())?;
        let named = answer.headers().get("x-amz-bucket-region").and_then(|name| name.to_str().ok());
        named.map(String::from).ok_or_else(|| format!("S3 answered {}", answer.status()))
    };
    let warn =
        |why: &String| tracing::warn!("assuming that `{bucket}` is in the job's region: {why}");
    ask.await.inspect_err(warn).ok()
}
