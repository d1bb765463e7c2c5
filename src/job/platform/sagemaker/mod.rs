//! Amazon SageMaker training jobs.

mod layout;
mod resources;

use std::time::Duration;

pub use self::layout::{ConfigFile, Layout};
pub use self::resources::Resources;
use super::description::{Description, Task};
use super::reader::{Reader, any_is_set, variables};
use crate::base::cluster::Role;
use crate::base::error::{Error, Result, excerpt};
use crate::base::sourced::Lookup;
use crate::job::settings::Address;
use crate::job::settings::value::{Value, expected};
use crate::os::host::Facts;

pub const NAME: &str = "sagemaker";
/// SageMaker kills the container 120 s after SIGTERM, and the last uploads need some of that.
const STOP_GRACE: Duration = Duration::from_secs(110);

variables! {
    struct Variables in "SM_" {
        current_host: String,
        hosts: HostNames,
        network_interface_name: String,
    }
}

struct HostNames(Vec<String>);

impl Value for HostNames {
    fn parse(text: &str) -> Result<Self, String> {
        serde_json::from_str(text).map(Self).map_err(|_| expected("a JSON list of names", text))
    }
}

pub fn is_present(facts: &Facts) -> bool {
    any_is_set(facts, &["SM_HOSTS", "SM_CURRENT_HOST"]) || has_resource_config(&Layout::new(facts))
}

fn has_resource_config(layout: &Layout) -> bool {
    layout.config().join(resources::FILE_NAME).exists()
}

pub fn describe(reader: &mut Reader) -> Description {
    let (facts, layout) = (reader.facts, Layout::new(reader.facts));
    let described = if has_resource_config(&layout) {
        Resources::read(&layout).and_then(|all| describe_hosts(&all, &all.hosts, facts))
    } else {
        let vars = Variables::read(reader);
        reader.require(&vars.current_host);
        reader.require(&vars.hosts);
        cluster(vars, facts)
    };
    reader.problems.check(described).unwrap_or_default()
}

/// A job that spans `hosts`, of which the current host is one.
pub fn describe_hosts(
    resources: &Resources,
    hosts: &[String],
    facts: &Facts,
) -> Result<Description> {
    let origin = |key| format!("`{key}` in {}", resources::FILE_NAME);
    let interface = resources.interface.clone();
    let vars = Variables {
        current_host: Lookup::known(resources.current_host.clone(), origin("current_host")),
        hosts: Lookup::known(HostNames(hosts.to_vec()), origin("hosts")),
        network_interface_name: Lookup::known(interface, origin("network_interface_name")),
    };
    cluster(vars, facts)
}

fn cluster(vars: Variables, facts: &Facts) -> Result<Description> {
    let Variables { current_host: current, hosts, network_interface_name: mut interface } = vars;
    let (Some(name), Some(HostNames(names))) = (&current.value, &hosts.value) else {
        return Ok(Description::default());
    };
    let parse = |host: &String| Address::parse(host).map(|host| Task::at(Role::Worker, host));
    let tasks = names.iter().map(parse).collect::<Result<Vec<_>, _>>();
    let tasks = tasks.map_err(|why| Error::settings(why).context(&hosts.origin))?;
    let rank = names.iter().position(|host| host == name).ok_or_else(|| {
        let (name, current, hosts) = (excerpt(name), &current.origin, &hosts.origin);
        Error::settings(format!("{current} is {name}, which is not in {hosts}"))
    })?;
    // ModelTrainer's local mode names an interface that its containers lack.
    interface.value.take_if(|name| facts.interface(name).is_none());
    let rank_origin = format!("the place of {} among the hosts", current.origin);
    Ok(Description {
        platform: Some(NAME),
        job_id: facts.var("TRAINING_JOB_NAME").map(String::from),
        stop_grace: Some(STOP_GRACE),
        tasks: Lookup::known(tasks, &hosts.origin),
        node_rank: Lookup::known(rank as u32, rank_origin),
        rename_host: *name != facts.hostname,
        node_name: current,
        interface,
        ..Description::default()
    })
}
