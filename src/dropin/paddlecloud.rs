//! The command of PaddleCloud's start script. Its variables and its download apply to any command,
//! so they are in `platform::paddlecloud`.

use super::python::choose_python;
use crate::base::cluster::Role;
use crate::base::error::{Error, Result};
use crate::base::sourced::Sourced;
use crate::job::plan::{Arg, Job, LogPrefix, Preset};
use crate::job::platform::{self, Description, any_is_set, paddlecloud};
use crate::job::settings::value::Value;
use crate::job::settings::{Problems, Settings};
use crate::os::host::Facts;

const START_SCRIPT: &str = "PaddleCloud's start script";
const VALUED_FLAGS: [&str; 5] =
    ["batch_size", "embedding_size", "num_passes", "model_output_dir", "sparse_feature_dim"];
const BARE_FLAGS: [&str; 2] = ["async_mode", "no_split_var"];

pub fn has_traces(facts: &Facts) -> bool {
    any_is_set(facts, &["TRAINING_ROLE", "PADDLE_IS_LOCAL", "PADDLE_TRAINER_ID"])
}

pub fn job(settings: &Settings, facts: &Facts) -> Result<Job> {
    let is_server = facts.var("TRAINING_ROLE") == Some("PSERVER");
    let is_local = !is_server && facts.var("PADDLE_IS_LOCAL").map(bool::parse) != Some(Ok(false));
    let (description, mut problems) = describe(settings, facts, is_local)?;

    let data = facts.var("TRAIN_DATA_LOCAL").unwrap_or("data").trim_end_matches('/');
    let python = choose_python(facts, ["python", "python3"]);
    let mut command = Vec::from([python, "-u", "train.py"].map(String::from));
    command.extend(flags([
        ("train_data_path", format!("{data}/train.txt")),
        ("test_data_path", format!("{data}/test.txt")),
    ]));
    let given = |name: &str| {
        let name = name.to_ascii_uppercase();
        let set = settings.env_value(&name, facts);
        set.or(facts.var(&name).map(String::from)).filter(|value| !value.is_empty())
    };
    command.extend(flags(VALUED_FLAGS.iter().filter_map(|name| Some((*name, given(name)?)))));
    let bare = BARE_FLAGS.iter().filter(|name| given(name).is_some());
    command.extend(bare.map(|name| format!("--{name}")));
    command.extend(flags([("is_local", u8::from(is_local)), ("cloud_train", u8::from(!is_local))]));
    if !is_local {
        command.extend(cluster_flags(&description, facts, &mut problems));
    }
    problems.finish().map_err(|error| error.context("platform paddlecloud"))?;

    let preset = Preset {
        origin: START_SCRIPT.into(),
        command: command.into_iter().map(Arg::literal).collect(),
        frameworks: Some(Vec::new()),
        log_prefix: Some(LogPrefix::Off),
        description: Some(description),
        ..Preset::default()
    };
    let job = Job::new(settings, facts, &preset)?;
    if job.ranks.count > 1 {
        let error = Error::settings("the start script's command is for one process a node");
        return Err(error.hint("drop `nproc-per-node`, or run `trainit -- COMMAND`"));
    }
    Ok(job)
}

/// The platform as the start script sees it: a job is local unless a variable says otherwise.
fn describe(settings: &Settings, facts: &Facts, is_local: bool) -> Result<(Description, Problems)> {
    let mut assumed = facts.clone();
    let defaults = [("PADDLE_IS_LOCAL", "1"), ("TRAINING_ROLE", "TRAINER")];
    let defaults = defaults.into_iter().take(if is_local { 2 } else { 1 });
    let unset = defaults.filter(|(name, _)| facts.var(name).is_none());
    assumed.env.extend(unset.map(|(name, value)| (name.into(), value.into())));
    let platform = Some(Sourced::new(paddlecloud::NAME.into(), START_SCRIPT));
    let (mut description, problems) =
        platform::describe(&Settings { platform, ..settings.clone() }, &assumed)?;
    if facts.var("PADDLE_IS_LOCAL").is_none() {
        description.vars.insert("PADDLE_IS_LOCAL".into(), Sourced::new("1".into(), START_SCRIPT));
        let has_peers = facts.var("PADDLE_PSERVERS").is_some()
            || facts.var("PADDLE_TRAINERS_NUM").is_some_and(|count| count != "1");
        description.warnings.extend((is_local && has_peers).then(|| {
            "PADDLE_IS_LOCAL is not set, so this trainer runs alone; 0 joins the others".into()
        }));
    }
    Ok((description, problems))
}

fn cluster_flags(description: &Description, facts: &Facts, problems: &mut Problems) -> Vec<String> {
    let mut required = |name: &str| {
        facts.var(name).map(str::trim).unwrap_or_else(|| {
            problems.add(format!("{name} is not set"));
            ""
        })
    };
    let tasks = description.tasks.value.iter().flatten();
    let servers = tasks.clone().filter(|task| task.role == Role::Ps);
    let endpoints: Vec<_> = servers
        .filter_map(|task| Some(format!("{}:{}", task.host.as_ref()?, task.port?)))
        .collect();
    let port = facts.var("PADDLE_PORT").and_then(|port| u16::parse(port).ok());
    let port = port.unwrap_or(paddlecloud::DEFAULT_PORT);
    let listed = tasks.filter(|task| task.role.trains()).count();
    let trainers = description.num_nodes.value.or((listed > 0).then_some(listed as u32));
    let trainers = trainers.map(|count| count.to_string());
    flags([
        ("role", if description.role == Some(Role::Ps) { "pserver" } else { "trainer" }.into()),
        ("endpoints", endpoints.join(",")),
        ("current_endpoint", format!("{}:{port}", required("POD_IP"))),
        ("trainer_id", required("PADDLE_TRAINER_ID").into()),
        ("trainers", trainers.unwrap_or_else(|| required("PADDLE_TRAINERS_NUM").into())),
    ])
}

fn flags<'a, T: ToString>(pairs: impl IntoIterator<Item = (&'a str, T)>) -> Vec<String> {
    pairs.into_iter().flat_map(|(name, value)| [format!("--{name}"), value.to_string()]).collect()
}
