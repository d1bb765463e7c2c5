//! Amazon SageMaker training jobs.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use super::{Description, Probe, Task, Told};
use crate::cluster::Role;
use crate::host::{Facts, read_text};
use crate::settings::value::Value;
use crate::settings::{Address, excerpt};

/// SageMaker kills the container 120 s after SIGTERM, and the last uploads need some of that.
const STOP_GRACE: Duration = Duration::from_secs(110);

#[derive(Default, Deserialize)]
struct ResourceConfig {
    current_host: Option<String>,
    hosts: Option<Vec<String>>,
    network_interface_name: Option<String>,
}

pub fn base_dir(facts: &Facts) -> PathBuf {
    facts.var("SAGEMAKER_BASE_DIR").unwrap_or("/opt/ml").into()
}

fn resource_config(facts: &Facts) -> PathBuf {
    base_dir(facts).join("input/config/resourceconfig.json")
}

pub fn is_present(facts: &Facts) -> bool {
    let marked = ["SM_HOSTS", "SM_CURRENT_HOST"].iter().any(|name| facts.var(name).is_some());
    marked || resource_config(facts).exists()
}

pub fn describe(probe: &mut Probe) -> Description {
    let facts = probe.facts;
    let (current, hosts, interface) =
        if resource_config(facts).exists() { from_file(probe) } else { from_variables(probe) };
    let common = Description {
        job_id: facts.var("TRAINING_JOB_NAME").map(String::from),
        stop_grace: Some(STOP_GRACE),
        ..Description::default()
    };
    let (Some(name), Some(names)) = (&current.value, &hosts.value) else { return common };

    let parse = |host: &String| Address::parse(host).map(|host| Task::at(Role::Worker, host));
    let tasks = names.iter().map(parse).collect::<Result<Vec<_>, _>>();
    let tasks = tasks.map_err(|why| probe.problems.add(format!("{}: {why}", hosts.origin))).ok();
    let rank = names.iter().position(|host| host == name);
    let Some((tasks, rank)) = tasks.zip(rank) else {
        if rank.is_none() {
            let (name, current, hosts) = (excerpt(name), &current.origin, &hosts.origin);
            probe.problems.add(format!("{current} is {name}, which is not in {hosts}"));
        }
        return common;
    };
    Description {
        tasks: Told::known(tasks, &hosts.origin),
        node_rank: Told::known(
            rank as u32,
            format!("the place of {} among the hosts", current.origin),
        ),
        rename_host: *name != facts.hostname,
        node_name: current,
        interface: Told {
            value: interface.value.filter(|i| facts.interface(i).is_some()),
            ..interface
        },
        ..common
    }
}

type Resources = (Told<String>, Told<Vec<String>>, Told<String>);

fn from_file(probe: &mut Probe) -> Resources {
    let path = resource_config(probe.facts);
    let text = read_text(&path).map_err(|error| error.to_string());
    let config: ResourceConfig = match text
        .and_then(|text| serde_json::from_str(&text).map_err(|error| error.to_string()))
    {
        Ok(config) => config,
        Err(why) => {
            probe.problems.add(format!("{}: {why}", path.display()));
            return Resources::default();
        }
    };
    let given =
        [("current_host", config.current_host.is_some()), ("hosts", config.hosts.is_some())];
    for (key, _) in given.into_iter().filter(|(_, given)| !given) {
        probe.problems.add(format!("{}: `{key}` is missing", path.display()));
    }
    let origin = |key| format!("`{key}` in resourceconfig.json");
    (
        Told::new(config.current_host, origin("current_host")),
        Told::new(config.hosts, origin("hosts")),
        Told::new(config.network_interface_name, origin("network_interface_name")),
    )
}

fn from_variables(probe: &mut Probe) -> Resources {
    let facts = probe.facts;
    let told = |name: &str| Told::<String>::new(facts.var(name).map(String::from), name);
    probe.require(told("SM_CURRENT_HOST"));
    let hosts = probe.require(told("SM_HOSTS")).and_then(|text| {
        let hosts = serde_json::from_str::<Vec<String>>(&text).ok();
        if hosts.is_none() {
            let found = excerpt(&text);
            probe.problems.add(format!("SM_HOSTS: expected a JSON list of names, found {found}"));
        }
        hosts
    });
    (told("SM_CURRENT_HOST"), Told::new(hosts, "SM_HOSTS"), told("SM_NETWORK_INTERFACE_NAME"))
}
