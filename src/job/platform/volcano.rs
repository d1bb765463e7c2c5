//! Volcano jobs, with any of the `svc`, `env`, `pytorch`, `tensorflow` and `mpi` plugins.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::description::{Description, Task, Told};
use super::variables::{Var, told};
use super::{Probe, environment, kubernetes, tf_config};
use crate::base::cluster::Role;
use crate::base::sourced::Origin;
use crate::job::settings::Address;
use crate::job::settings::value::Value;
use crate::os::host::Facts;

const HOST_FILES: &str = "/etc/volcano";

#[derive(Default, Deserialize)]
struct Variables {
    vc_task_index: Var<u32>,
    vk_task_index: Var<u32>,
    mpi_host: Var<Vec<Address>>,
}

pub fn is_present(facts: &Facts) -> bool {
    facts.var("VC_TASK_INDEX").is_some() || !lists(facts).is_empty()
}

pub fn describe(probe: &mut Probe) -> Description {
    let said = by_plugin(probe);
    Description { managed: said.managed || probe.runs_sshd, ..said }
}

fn by_plugin(probe: &mut Probe) -> Description {
    let facts = probe.facts;
    if facts.var("TF_CONFIG").is_some() {
        return tf_config::describe(probe, "TF_CONFIG");
    }
    let vars: Variables = probe.variables();
    let tasks = tasks(probe);
    if ["MASTER_ADDR", "RANK"].iter().all(|name| facts.var(name).is_some()) {
        let pods = environment::per_pod(probe);
        // The plugin counts only its master and worker tasks, and the job may have others.
        let is_whole = |tasks: &Vec<Task>| {
            Some(tasks.len() as u32) == pods.num_nodes.value
                && tasks.iter().all(|task| task.role == Role::Worker)
                && tasks[0].host.as_ref() == pods.leader.value.as_ref().map(|leader| &leader.host)
        };
        let tasks =
            if tasks.value.as_ref().is_some_and(is_whole) { tasks } else { Told::default() };
        // Only the workers' pods show whether `--wait-master-enabled` is on.
        return Description { tasks, awaited_port: pods.base_port.value, ..pods };
    }
    if vars.mpi_host.is_some() {
        // Only the master has it, and its command is mpirun.
        let tasks = told!(vars.mpi_host).map(|hosts| Task::list(Role::Worker, hosts));
        let role = Some(Role::Controller);
        return Description { tasks, role, managed: true, ..Description::default() };
    }
    if tasks.value.is_none() {
        return kubernetes::indexed(probe, told!(vars.vc_task_index).or(told!(vars.vk_task_index)));
    }
    Description { tasks, ..Description::default() }
}

/// For each task, by its name in upper case: where its hosts are listed, and the list.
fn lists(facts: &Facts) -> BTreeMap<String, (String, String)> {
    let files = facts.list(HOST_FILES).into_iter().filter_map(|file| {
        let task = file.strip_suffix(".host")?.to_uppercase().replace('-', "_");
        let path = format!("{HOST_FILES}/{file}");
        Some((task, (path.clone(), facts.read(&path)?)))
    });
    let variables = facts.vars().filter_map(|(name, hosts)| {
        let task = name.strip_prefix("VC_")?.strip_suffix("_HOSTS")?;
        Some((task.into(), (name.into(), hosts.into())))
    });
    files.chain(variables).collect()
}

fn tasks(probe: &mut Probe) -> Told<Vec<Task>> {
    let mut lists: Vec<_> = lists(probe.facts).into_iter().collect();
    let first = ["CHIEF", "MASTER", "WORKER"];
    lists
        .sort_by_key(|(task, _)| first.iter().position(|name| name == task).unwrap_or(first.len()));
    let (mut tasks, mut origins) = (Vec::new(), Vec::new());
    for (task, (origin, text)) in lists {
        let role = match task.as_str() {
            "PS" => Role::Ps,
            "EVALUATOR" => Role::Evaluator,
            "CHIEF" => Role::Chief,
            _ => Role::Worker,
        };
        let hosts = Vec::<Address>::parse(&text);
        let hosts = hosts.map_err(|why| probe.problems.add(format!("{origin}: {why}"))).ok();
        let counter = format!("VC_{task}_NUM");
        let count = probe.facts.var(&counter).map(u32::parse).transpose();
        let count = count.map_err(|why| probe.problems.add(format!("{counter}: {why}")));
        let listed = Told::new(
            hosts.as_ref().map(|hosts| hosts.len() as u32),
            format!("the length of {origin}"),
        );
        probe.must_agree::<u32>(
            &Told::new(count.ok().flatten(), Origin::variable(counter)),
            &listed,
        );
        tasks.extend(Task::list(role, hosts.unwrap_or_default()));
        origins.push(origin);
    }
    Told::new(Some(tasks).filter(|tasks| !tasks.is_empty()), origins.join(", "))
}
