//! The `SM_*` variables.

use std::path::PathBuf;

use crate::base::python::{Object, Value};
use crate::dropin::sagemaker::spec::Spec;

/// Every variable that the toolkit exports under any launcher, except `PYTHONPATH`.
pub fn variables(spec: &Spec) -> Vec<(String, String)> {
    let config = &spec.config;
    let shared = shared_fields(spec);
    let mut training_env = shared.clone();
    training_env.extend(fields_without_variables(spec));

    let mut channels: Vec<_> = config.channels.keys().collect();
    channels.sort();
    let mut fields = shared;
    fields.extend(object([
        ("hps", config.hyperparameters.user.clone().into()),
        ("framework_params", config.hyperparameters.framework.clone().into()),
        ("channels", Value::list(channels)),
        ("user_args", Value::list(&spec.arguments)),
        ("training_env", training_env.into()),
    ]));
    fields.extend(Some(("topology".into(), topology(spec))).filter(|(_, t)| t.is_truthy()));
    fields.extend(channel_dirs(spec).into_iter().map(|(k, v)| (format!("channel_{k}"), v)));
    fields.extend(config.hyperparameters.user.iter().map(|(k, v)| (format!("hp_{k}"), v.clone())));

    let job_name = config.hyperparameters.text("sagemaker_job_name");
    let unprefixed = [
        ("CURRENT_HOST".into(), config.resources.current_host.clone()),
        ("SAGEMAKER_JOB_NAME".into(), job_name.unwrap_or_default()),
        ("SAGEMAKER_REGION".into(), spec.region.clone().unwrap_or_default()),
    ];
    let prefixed = fields.iter().map(|(k, v)| (format!("SM_{}", k.to_uppercase()), render(v)));
    prefixed.chain(unprefixed).collect()
}

fn render(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::Text(text) => text.clone(),
        other => other.to_json(),
    }
}

/// Each is both a key of `SM_TRAINING_ENV` and a variable of its own.
fn shared_fields(spec: &Spec) -> Object {
    let Spec { config, hardware, .. } = spec;
    let (layout, resources) = (&config.layout, &config.resources);
    let groups = &resources.groups;
    let by_name = groups.iter().map(|group| (group.name.clone(), group.raw.clone().into()));
    let own_group = groups.iter().find(|group| group.name == resources.group_name);
    object([
        ("model_dir", path(layout.model())),
        ("input_dir", path(layout.input())),
        ("input_config_dir", path(layout.config())),
        ("output_dir", path(layout.output())),
        ("output_data_dir", path(layout.output_data())),
        ("output_intermediate_dir", path(layout.intermediate())),
        ("hosts", Value::list(&resources.hosts)),
        ("current_host", (&resources.current_host).into()),
        ("network_interface_name", (&resources.interface).into()),
        ("current_instance_type", (&resources.instance_type).into()),
        ("current_instance_group", (&resources.group_name).into()),
        ("resource_config", resources.raw.clone().into()),
        ("input_data_config", config.channels.clone().into()),
        ("instance_groups", Value::list(groups.iter().map(|group| &group.name))),
        ("instance_groups_dict", Value::Object(by_name.collect())),
        ("current_instance_group_hosts", Value::list(own_group.into_iter().flat_map(|g| &g.hosts))),
        ("is_hetero", (groups.len() > 1).into()),
        ("distribution_instance_groups", spec.distribution.groups.clone()),
        ("user_entry_point", spec.entry_point.name().into()),
        ("module_name", spec.entry_point.stem().into()),
        ("module_dir", (&spec.code_source).into()),
        ("log_level", spec.python_log_level()),
        ("framework_module", spec.facts.var_or_empty("SAGEMAKER_TRAINING_MODULE").into()),
        ("num_cpus", hardware.cpus.into()),
        ("num_gpus", hardware.gpus.into()),
        ("num_neurons", hardware.neuron_cores.into()),
    ])
}

fn fields_without_variables(spec: &Spec) -> Object {
    let Spec { config, distribution, hardware, .. } = spec;
    // The toolkit reads this variable before it sets it, so only an inherited value counts.
    let model_parallel = match spec.facts.var_or_empty("SM_HP_MP_PARAMETERS") {
        None => Value::Null,
        Some("") => "".into(),
        Some(parameters) => (parameters != "{}").into(),
    };
    object([
        ("hyperparameters", config.hyperparameters.user.clone().into()),
        ("additional_framework_parameters", config.hyperparameters.framework.clone().into()),
        ("channel_input_dirs", channel_dirs(spec).into()),
        ("topology", topology(spec)),
        ("job_name", spec.facts.var_or_empty("TRAINING_JOB_NAME").into()),
        ("distribution_hosts", Value::list(&distribution.hosts)),
        ("master_hostname", (&distribution.master).into()),
        ("is_master", (distribution.master == config.resources.current_host).into()),
        ("is_modelparallel_enabled", model_parallel),
        ("is_smddprun_installed", hardware.has_smddprun.into()),
        ("is_smddpmprun_installed", hardware.has_smddpmprun.into()),
    ])
}

fn channel_dirs(spec: &Spec) -> Object {
    let config = &spec.config;
    config.channels.keys().map(|name| (name.clone(), path(config.layout.channel(name)))).collect()
}

fn topology(spec: &Spec) -> Value {
    spec.config.resources.raw.get("topology").cloned().unwrap_or(Value::List(Vec::new()))
}

fn path(path: PathBuf) -> Value {
    path.to_string_lossy().as_ref().into()
}

pub fn object<const N: usize>(fields: [(&str, Value); N]) -> Object {
    fields.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}
