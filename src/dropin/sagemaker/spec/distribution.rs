//! Which strategy a job's switches choose, and which hosts take part.

use super::config::Config;
use crate::base::error::Result;
use crate::base::python::Value;

const GROUPS: &str = "sagemaker_distribution_instance_groups";
/// The SDK's switches that choose no launcher.
const OTHER_SWITCHES: [&str; 2] =
    ["sagemaker_toolkit_native_launcher_enabled", "sagemaker_training_compiler_enabled"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Strategy {
    ParameterServer,
    Mpi,
    PytorchDdp,
    TorchDistributed,
    DataParallel,
    Xla,
    Mirrored,
}

impl Strategy {
    /// The first that is on wins.
    const BY_PRIORITY: [Self; 7] = [
        Self::ParameterServer,
        Self::Mpi,
        Self::PytorchDdp,
        Self::TorchDistributed,
        Self::DataParallel,
        Self::Xla,
        Self::Mirrored,
    ];

    /// The hyperparameter that turns it on.
    pub fn switch(self) -> &'static str {
        match self {
            Self::ParameterServer => "sagemaker_parameter_server_enabled",
            Self::Mpi => "sagemaker_mpi_enabled",
            Self::PytorchDdp => "sagemaker_pytorch_ddp_enabled",
            Self::TorchDistributed => "sagemaker_torch_distributed_enabled",
            Self::DataParallel => "sagemaker_distributed_dataparallel_enabled",
            Self::Xla => "sagemaker_pytorch_xla_multi_worker_enabled",
            Self::Mirrored => "sagemaker_multi_worker_mirrored_strategy_enabled",
        }
    }

    pub fn uses_mpirun(self) -> bool {
        matches!(self, Self::Mpi | Self::PytorchDdp | Self::DataParallel)
    }
}

pub struct Distribution {
    /// `None` when this host runs the plain command, alone.
    pub strategy: Option<Strategy>,
    /// The groups that take part, as `SM_DISTRIBUTION_INSTANCE_GROUPS` shows them.
    pub groups: Value,
    /// In rank order.
    pub hosts: Vec<String>,
    pub master: String,
    /// Names each switch that is on and has no effect.
    pub warnings: Vec<String>,
}

impl Distribution {
    pub fn choose(config: &Config) -> Result<Self> {
        let Config { hyperparameters, resources, .. } = config;
        let on: Vec<_> = Strategy::BY_PRIORITY
            .into_iter()
            .filter(|s| hyperparameters.is_on(s.switch()))
            .collect();
        if resources.hosts.len() > 1 {
            refuse_unknown_switches(config)?;
        }
        let own_group = || Value::list(on.first().map(|_| &resources.group_name));
        let groups = hyperparameters.get(GROUPS).filter(|groups| **groups != Value::Null);
        let groups = groups.cloned().unwrap_or_else(own_group);
        let names = group_names(&groups).ok_or_else(|| {
            hyperparameters.error(GROUPS, format!("must be a list of names, not {}", groups.repr()))
        })?;
        let hosts: Vec<_> = if resources.groups.is_empty() {
            resources.hosts.clone()
        } else {
            let chosen = resources.groups.iter().filter(|group| names.contains(&&*group.name));
            chosen.flat_map(|group| group.hosts.clone()).collect()
        };
        let master = hosts.first().unwrap_or(&resources.hosts[0]).clone();

        let takes_part = names.contains(&&*resources.group_name);
        if let Some(&first) = on.first() {
            check_groups(config, first, &names)?;
            if takes_part && !hosts.contains(&resources.current_host) {
                let (host, group) = (&resources.current_host, &resources.group_name);
                let problem = format!("does not list `{host}` in its group `{group}`");
                return Err(resources.file.error("instance_groups", problem));
            }
        }
        let applies =
            |strategy: &Strategy| *strategy != Strategy::ParameterServer || hosts.len() > 1;
        let winner = on.iter().copied().find(applies);
        let warnings = idle_switches(config, &on, winner, &names);
        Ok(Self { strategy: winner.filter(|_| takes_part), groups, hosts, master, warnings })
    }
}

/// The SDK's plain `Estimator` sends a list as Python prints it, which is not JSON.
fn group_names(groups: &Value) -> Option<Vec<&str>> {
    match groups {
        Value::List(names) => names.iter().map(Value::as_text).collect(),
        Value::Text(text) => {
            let names = text.split(['[', ']', '\'', '"', ',', ' ']);
            Some(names.filter(|name| !name.is_empty()).collect())
        }
        _ => None,
    }
}

/// A misspelt group would leave every host running alone, as if it were the whole job.
fn check_groups(config: &Config, strategy: Strategy, names: &[&str]) -> Result<()> {
    let resources = &config.resources;
    let exists = |name: &str| {
        name == resources.group_name || resources.groups.iter().any(|group| group.name == name)
    };
    let Some(name) = names.iter().find(|name| !exists(name)) else { return Ok(()) };
    let switch = strategy.switch();
    let problem = format!("turns `{switch}` on for `{name}`, which is no group of this job");
    Err(config.hyperparameters.error(GROUPS, problem))
}

fn idle_switches(
    config: &Config,
    on: &[Strategy],
    winner: Option<Strategy>,
    groups: &[&str],
) -> Vec<String> {
    let known = on.iter().filter_map(|&strategy| {
        let reason = match winner {
            _ if groups.is_empty() => format!("`{GROUPS}` is empty"),
            Some(winner) if winner == strategy => return None,
            Some(winner) if strategy != Strategy::ParameterServer => {
                format!("`{}` takes precedence", winner.switch())
            }
            _ => "it needs two or more hosts".into(),
        };
        Some(format!("`{}` has no effect: {reason}", strategy.switch()))
    });
    let passed_on = unknown_switches(config)
        .map(|key| format!("`{key}` names no launcher; it only reaches SM_FRAMEWORK_PARAMS"));
    known.chain(passed_on).collect()
}

fn unknown_switches(config: &Config) -> impl Iterator<Item = &String> {
    config.hyperparameters.framework.keys().filter(|key| {
        key.ends_with("_enabled")
            && config.hyperparameters.is_on(key)
            && !OTHER_SWITCHES.contains(&key.as_str())
            && !Strategy::BY_PRIORITY.iter().any(|strategy| strategy.switch() == *key)
    })
}

/// A misspelt switch would leave every host training alone.
fn refuse_unknown_switches(config: &Config) -> Result<()> {
    let Some(key) = unknown_switches(config).next() else { return Ok(()) };
    let known = Strategy::BY_PRIORITY.map(Strategy::switch).into_iter();
    let nearest = known.min_by_key(|known| strsim::osa_distance(key, known)).unwrap_or_default();
    let problem = "is on, but names no launcher, so each host could train alone";
    let hint = format!("did you mean `{nearest}`? If it is your own, name it without `sagemaker_`");
    Err(config.hyperparameters.error(key, problem).hint(hint))
}
