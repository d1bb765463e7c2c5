//! Which launcher a job's switches choose, and which hosts take part.

use super::config::Config;
use crate::base::error::Result;
use crate::base::python::Value;

const GROUPS: &str = "sagemaker_distribution_instance_groups";
/// The SDK's switches that choose no launcher.
const OTHER_SWITCHES: [&str; 2] =
    ["sagemaker_toolkit_native_launcher_enabled", "sagemaker_training_compiler_enabled"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Switch {
    ParameterServer,
    Mpi,
    PytorchDdp,
    TorchDistributed,
    DataParallel,
    Xla,
    Mirrored,
}

impl Switch {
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

    pub fn key(self) -> &'static str {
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

#[derive(Debug, Clone)]
pub struct Distribution {
    /// `None` when this host runs the plain command, alone.
    pub switch: Option<Switch>,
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
        let on: Vec<_> =
            Switch::BY_PRIORITY.into_iter().filter(|s| hyperparameters.is_on(s.key())).collect();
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
                return Err(resources.file.error(
                    "instance_groups",
                    format!(
                        "does not list `{}` in its group `{}`",
                        resources.current_host, resources.group_name
                    ),
                ));
            }
        }
        let applies = |switch: &Switch| *switch != Switch::ParameterServer || hosts.len() > 1;
        let winner = on.iter().copied().find(applies);
        let warnings = idle_switches(config, &on, winner, &names);
        Ok(Self { switch: winner.filter(|_| takes_part), groups, hosts, master, warnings })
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

/// A misspelt group would leave every host running alone, each believing that it is the whole job.
fn check_groups(config: &Config, switch: Switch, names: &[&str]) -> Result<()> {
    let resources = &config.resources;
    let exists = |name: &str| {
        name == resources.group_name || resources.groups.iter().any(|group| group.name == name)
    };
    match names.iter().find(|name| !exists(name)) {
        None => Ok(()),
        Some(name) => Err(config.hyperparameters.error(
            GROUPS,
            format!("turns `{}` on for `{name}`, which is no group of this job", switch.key()),
        )),
    }
}

fn idle_switches(
    config: &Config,
    on: &[Switch],
    winner: Option<Switch>,
    groups: &[&str],
) -> Vec<String> {
    let known = on.iter().filter_map(|&switch| {
        let reason = match winner {
            _ if groups.is_empty() => format!("`{GROUPS}` is empty"),
            Some(winner) if winner == switch => return None,
            Some(winner) if switch != Switch::ParameterServer => {
                format!("`{}` takes precedence", winner.key())
            }
            _ => "it needs two or more hosts".into(),
        };
        Some(format!("`{}` has no effect: {reason}", switch.key()))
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
            && !Switch::BY_PRIORITY.iter().any(|switch| switch.key() == *key)
    })
}

/// A misspelt switch would leave every host training alone.
fn refuse_unknown_switches(config: &Config) -> Result<()> {
    let Some(key) = unknown_switches(config).next() else { return Ok(()) };
    let known = Switch::BY_PRIORITY.map(Switch::key).into_iter();
    let nearest = known.min_by_key(|known| strsim::osa_distance(key, known)).unwrap_or_default();
    let problem = "is on, but names no launcher, so each host could train alone";
    Err(config
        .hyperparameters
        .error(key, problem)
        .hint(format!("did you mean `{nearest}`? If it is your own, name it without `sagemaker_`")))
}
