//! What the job asks for, from its three files, the environment and the machine.

mod arguments;
mod config;
mod distribution;
mod entry_point;
mod hardware;
mod hyperparameters;
mod image;

use std::fmt::Display;
use std::path::PathBuf;

use self::arguments::masked_fields;
use self::config::Config;
use self::distribution::Distribution;
pub use self::distribution::Strategy;
pub use self::entry_point::EntryKind;
use self::entry_point::EntryPoint;
use self::hardware::Hardware;
pub use self::hardware::{Efa, plugin_chooses_protocol};
pub use self::hyperparameters::Hyperparameters;
pub use self::image::FrameworkImage;
use crate::base::error::{Error, Result};
use crate::base::python::{self, Value};
use crate::base::secret::redact_url;
use crate::data::{self, aws};
use crate::dropin::python::choose_python;
use crate::job::platform::sagemaker::Layout;
use crate::job::settings::{HyperparameterStyle, LogLevel, Problems, Settings};
use crate::os::host::Facts;

/// Python's `logging.INFO`.
const DEFAULT_LOG_LEVEL: u32 = 20;
/// Linux's limit on one argument or variable, with its final NUL.
pub const MAX_STRING_BYTES: usize = 128 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Run,
    /// Secret hyperparameters are masked first, as nothing could find them once they are rendered.
    Show,
}

pub struct Spec {
    pub facts: Facts,
    pub config: Config,
    pub image: Option<FrameworkImage>,
    pub entry_point: EntryPoint,
    pub distribution: Distribution,
    /// The `s3://` or `file://` URL that `output/intermediate` is mirrored to.
    pub mirror_url: Option<String>,
    pub hardware: Hardware,
    pub style: HyperparameterStyle,
    /// The user's hyperparameters, in that style.
    pub arguments: Vec<String>,
    /// A path or URL, as it was given.
    pub code_source: String,
    pub region: Option<String>,
    pub python: &'static str,
}

impl Spec {
    pub fn read(settings: &Settings, facts: &Facts, purpose: Purpose) -> Result<Self> {
        let mut config = Config::read(Layout::new(facts))?;
        let mut problems = Problems::default();
        let image = problems.check(FrameworkImage::detect(facts)).flatten();
        if image == Some(FrameworkImage::Tensorflow) {
            image::separate_tuning_trials(&mut config.hyperparameters, facts);
        }
        if let Some(interface) = &settings.interface {
            config.resources.interface.clone_from(&interface.value);
        }
        if purpose == Purpose::Show {
            config.hyperparameters.user = masked_fields(&config.hyperparameters.user);
        }
        let hyperparameters = &config.hyperparameters;
        let style = settings.hyperparameter_style.as_ref().map(|style| style.value);
        let style = style.unwrap_or_default();
        for (key, value) in &hyperparameters.user {
            if style.render(key, value).iter().any(|word| word.len() >= MAX_STRING_BYTES) {
                let error = hyperparameters.error(key, "exceeds the 128 KiB of an argument");
                problems.push(error.hint("pass it as a file in a channel"));
            }
        }
        let mirror_url = problems.check(mirror_url(hyperparameters, facts)).flatten();
        let entry_point = problems.check(EntryPoint::choose(hyperparameters, facts));
        let distribution = problems.check(Distribution::choose(&config));
        let (Some(entry_point), Some(distribution), true) =
            (entry_point, distribution, problems.is_empty())
        else {
            return Err(problems.take());
        };
        let text =
            |key, variable| hyperparameters.text(key).or(facts.var(variable).map(Into::into));
        let code = || config.layout.code().to_string_lossy().into_owned();
        Ok(Self {
            facts: facts.clone(),
            hardware: Hardware::probe(facts, &config.resources.instance_type),
            arguments: style.arguments(&hyperparameters.user),
            code_source: text("sagemaker_submit_directory", "SAGEMAKER_SUBMIT_DIRECTORY")
                .unwrap_or_else(code),
            region: text("sagemaker_region", "AWS_DEFAULT_REGION").or_else(|| {
                Some(aws::Credentials::new(facts).ok()?.profile_value("region")?.into())
            }),
            python: choose_python(facts, ["python3", "python"]),
            config,
            image,
            entry_point,
            distribution,
            mirror_url,
            style,
        })
    }

    /// The folder that the script runs in.
    pub fn code(&self) -> PathBuf {
        self.config.layout.code()
    }

    /// This host's place among the distribution's hosts.
    pub fn host_rank(&self) -> u32 {
        let is_here = |host: &String| *host == self.config.resources.current_host;
        self.distribution.hosts.iter().position(is_here).unwrap_or(0) as u32
    }

    pub fn processes_per_host(&self) -> Result<u32> {
        let given = self.config.hyperparameters.count("sagemaker_mpi_num_of_processes_per_host")?;
        // `nvidia-smi` also lists the GPUs that the script is not to see.
        let visible = self.facts.var_or_empty("CUDA_VISIBLE_DEVICES").map(|_| self.facts.gpus());
        let devices =
            [self.hardware.gpus.min(visible.unwrap_or(u32::MAX)), self.hardware.neuron_cores];
        Ok(given.or(devices.into_iter().find(|&count| count > 0)).unwrap_or(1))
    }

    pub fn compiles_for_neuron(&self) -> bool {
        self.facts.var("RUN_NEURON_PARALLEL_COMPILE") == Some("1")
    }

    /// The settings of SageMaker's model-parallel library, in an MPI job that has any.
    pub fn model_parallel(&self) -> Option<Value> {
        let inherited = || python::parse(self.facts.var("SM_HP_MP_PARAMETERS")?).ok();
        let given = self.config.hyperparameters.user.get("mp_parameters").cloned();
        let under_mpi = self.distribution.strategy == Some(Strategy::Mpi);
        given.or_else(inherited).filter(|parameters| under_mpi && parameters.is_truthy())
    }

    /// As Python's `logging` numbers it.
    pub fn python_log_level(&self) -> Value {
        let inherited = || python::parse(self.facts.var("SAGEMAKER_CONTAINER_LOG_LEVEL")?).ok();
        let given = self.config.hyperparameters.get("sagemaker_container_log_level").cloned();
        given.or_else(inherited).unwrap_or(DEFAULT_LOG_LEVEL.into())
    }

    pub fn log_level(&self) -> Option<LogLevel> {
        Some(match self.python_log_level().to_str().parse::<u32>().ok()? {
            ..=10 => LogLevel::Debug,
            11..=20 => LogLevel::Info,
            21..=30 => LogLevel::Warn,
            31.. => LogLevel::Error,
        })
    }

    /// The job's S3 region and server, under the names that AWS's own clients read.
    pub fn s3_env(&self) -> Vec<(String, String)> {
        let region = self.facts.var("AWS_REGION").or(self.region.as_deref());
        let all =
            [("AWS_REGION", region), ("AWS_ENDPOINT_URL_S3", self.facts.var("S3_ENDPOINT_URL"))];
        all.into_iter().filter_map(|(name, value)| Some((name.into(), value?.into()))).collect()
    }

    /// Says why a strategy cannot be honoured.
    pub fn refusal(&self, strategy: Strategy, problem: impl Display) -> Error {
        self.config.hyperparameters.error(strategy.switch(), problem)
    }
}

fn mirror_url(hyperparameters: &Hyperparameters, facts: &Facts) -> Result<Option<String>> {
    const KEY: &str = "sagemaker_s3_output";
    let Some(url) = hyperparameters.text(KEY) else { return Ok(None) };
    if !(url.starts_with("file://") || url.starts_with("s3://") && data::check_url(&url).is_ok()) {
        let problem = format!("must be an s3:// or file:// URL, not `{}`", redact_url(&url));
        return Err(hyperparameters.error(KEY, problem));
    }
    let job = facts.var("TRAINING_JOB_NAME").map(|name| format!("/{name}")).unwrap_or_default();
    Ok(Some(format!("{}{job}/output/intermediate", url.trim_end_matches('/'))))
}
