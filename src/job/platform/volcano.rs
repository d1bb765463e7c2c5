//! Volcano jobs, with any of the `svc`, `env`, `pytorch`, `tensorflow` and `mpi` plugins.

use std::collections::BTreeMap;

use super::description::{Description, Task};
use super::reader::{Reader, variables};
use super::{environment, kubernetes, tf_config};
use crate::base::cluster::Role;
use crate::base::sourced::{Lookup, Origin};
use crate::job::settings::Address;
use crate::os::host::Facts;

const HOST_FILES: &str = "/etc/volcano";

variables! {
    struct Variables {
        vc_task_index: u32 => node_rank,
        vk_task_index: u32 => node_rank,
        mpi_host: Vec<Address>,
    }
}

pub fn is_present(facts: &Facts) -> bool {
    facts.var("VC_TASK_INDEX").is_some() || !lists(facts).is_empty()
}

pub fn describe(reader: &mut Reader) -> Description {
    let description = by_plugin(reader);
    Description { managed: description.managed || reader.runs_sshd(), ..description }
}

fn by_plugin(reader: &mut Reader) -> Description {
    let facts = reader.facts;
    if facts.var("TF_CONFIG").is_some() {
        return tf_config::describe(reader, "TF_CONFIG");
    }
    let vars = Variables::read(reader);
    let tasks = tasks(reader);
    if ["MASTER_ADDR", "RANK"].iter().all(|name| facts.var(name).is_some()) {
        let pods = environment::per_pod(reader);
        // The plugin counts only its master and worker tasks, and the job may have others.
        let is_whole = |tasks: &Vec<Task>| {
            Some(tasks.len() as u32) == pods.num_nodes.value
                && tasks.iter().all(|task| task.role == Role::Worker)
                && tasks[0].host.as_ref() == pods.leader.value.as_ref().map(|leader| &leader.host)
        };
        let tasks =
            if tasks.value.as_ref().is_some_and(is_whole) { tasks } else { Lookup::default() };
        // With `--wait-master-enabled`, workers wait for this port, and the master cannot tell.
        return Description { tasks, awaited_port: pods.base_port.value, ..pods };
    }
    if vars.mpi_host.value.is_some() {
        // Only the master has it, and its command is mpirun.
        let tasks = vars.mpi_host.map(|hosts| Task::list(Role::Worker, hosts));
        let role = Some(Role::Controller);
        return Description { tasks, role, managed: true, ..Description::default() };
    }
    if tasks.value.is_none() {
        return kubernetes::indexed(reader, vars.vc_task_index.or(vars.vk_task_index));
    }
    Description { tasks, ..Description::default() }
}

/// For each task, by its name in upper case: where its hosts are listed, and the list.
fn lists(facts: &Facts) -> BTreeMap<String, (Origin, String)> {
    let files = facts.list(HOST_FILES).into_iter().filter_map(|file| {
        let task = file.strip_suffix(".host")?.to_uppercase().replace('-', "_");
        let path = format!("{HOST_FILES}/{file}");
        Some((task, (path.as_str().into(), facts.read(&path)?)))
    });
    let variables = facts.vars().filter_map(|(name, hosts)| {
        let task = name.strip_prefix("VC_")?.strip_suffix("_HOSTS")?;
        Some((task.into(), (Origin::variable(name), hosts.into())))
    });
    files.chain(variables).collect()
}

fn tasks(reader: &mut Reader) -> Lookup<Vec<Task>> {
    let mut lists: Vec<_> = lists(reader.facts).into_iter().collect();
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
        let hosts: Option<Vec<Address>> = reader.parse(&text, &origin);
        let count = reader.variable(&format!("VC_{task}_NUM"));
        let length = hosts.as_ref().map(|hosts| hosts.len() as u32);
        reader.must_agree(&count, &Lookup::new(length, format!("the length of {origin}")));
        tasks.extend(Task::list(role, hosts.unwrap_or_default()));
        origins.push(origin);
    }
    let origin = origins.into_iter().reduce(|all, next| format!("{all}, {next}").into());
    Lookup::new(Some(tasks).filter(|tasks| !tasks.is_empty()), origin.unwrap_or_default())
}
