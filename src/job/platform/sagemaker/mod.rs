//! Amazon SageMaker training jobs.

mod config_file;
mod layout;
mod resources;

use std::time::Duration;

pub use self::config_file::ConfigFile;
pub use self::layout::Layout;
pub use self::resources::Resources;
use super::Probe;
use super::description::{Description, Task, Told};
use crate::base::cluster::Role;
use crate::base::error::{Error, Result};
use crate::base::sourced::Origin;
use crate::job::settings::value::Value;
use crate::job::settings::{Address, excerpt};
use crate::os::host::Facts;

pub const NAME: &str = "sagemaker";
/// SageMaker kills the container 120 s after SIGTERM, and the last uploads need some of that.
const STOP_GRACE: Duration = Duration::from_secs(110);

pub fn is_present(facts: &Facts) -> bool {
    let marked = ["SM_HOSTS", "SM_CURRENT_HOST"].iter().any(|name| facts.var(name).is_some());
    marked || has_resource_config(&Layout::new(facts))
}

fn has_resource_config(layout: &Layout) -> bool {
    layout.config().join(resources::FILE_NAME).exists()
}

pub fn describe(probe: &mut Probe) -> Description {
    let (facts, layout) = (probe.facts, Layout::new(probe.facts));
    let described = if has_resource_config(&layout) {
        Resources::read(&layout).and_then(|all| describe_hosts(&all, &all.hosts, facts))
    } else {
        from_variables(probe).describe(facts)
    };
    probe.problems.check(described).unwrap_or_default()
}

/// A job that spans `hosts`, of which the current host is one.
pub fn describe_hosts(
    resources: &Resources,
    hosts: &[String],
    facts: &Facts,
) -> Result<Description> {
    let origin = |key| format!("`{key}` in {}", resources::FILE_NAME);
    let hosts = Hosts {
        current: Told::known(resources.current_host.clone(), origin("current_host")),
        hosts: Told::known(hosts.to_vec(), origin("hosts")),
        interface: Told::known(resources.interface.clone(), origin("network_interface_name")),
    };
    hosts.describe(facts)
}

struct Hosts {
    current: Told<String>,
    hosts: Told<Vec<String>>,
    interface: Told<String>,
}

impl Hosts {
    fn describe(self, facts: &Facts) -> Result<Description> {
        let Self { current, hosts, mut interface } = self;
        let (Some(name), Some(names)) = (&current.value, &hosts.value) else {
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
            tasks: Told::known(tasks, &hosts.origin),
            node_rank: Told::known(rank as u32, rank_origin),
            rename_host: *name != facts.hostname,
            node_name: current,
            interface,
            ..Description::default()
        })
    }
}

fn from_variables(probe: &mut Probe) -> Hosts {
    let facts = probe.facts;
    let told =
        |name: &str| Told::<String>::new(facts.var(name).map(String::from), Origin::variable(name));
    probe.require(told("SM_CURRENT_HOST"));
    let hosts = probe.require(told("SM_HOSTS")).and_then(|text| {
        let hosts = serde_json::from_str::<Vec<String>>(&text).ok();
        if hosts.is_none() {
            let found = excerpt(&text);
            probe.problems.add(format!("SM_HOSTS: expected a JSON list of names, found {found}"));
        }
        hosts
    });
    let hosts = Told::new(hosts, Origin::variable("SM_HOSTS"));
    Hosts { current: told("SM_CURRENT_HOST"), hosts, interface: told("SM_NETWORK_INTERFACE_NAME") }
}
