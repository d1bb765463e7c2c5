//! `TF_CONFIG` as input, and Vertex AI's `CLUSTER_SPEC`, which has the same shape.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::Deserialize;

use super::description::{Description, Task};
use super::reader::Reader;
use crate::base::cluster::{Role, is_local_host};
use crate::base::error::excerpt;
use crate::base::sourced::{Lookup, Origin};
use crate::job::framework::Framework;
use crate::job::settings::Address;
use crate::job::settings::value::Value;

#[derive(Deserialize)]
struct Config {
    #[serde(default)]
    cluster: IndexMap<String, Entries>,
    task: Option<OwnTask>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a list of `host:port` texts for each task type")]
enum Entries {
    All(Vec<String>),
    /// With dynamic workers, a pod is told only of itself.
    Some(#[expect(dead_code, reason = "only its shape is checked")] BTreeMap<String, String>),
}

#[derive(Deserialize)]
struct OwnTask {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    index: u32,
}

pub fn describe(reader: &mut Reader, variable: &str) -> Description {
    let text = reader.facts.var(variable).unwrap_or("{}");
    read(text, &Origin::variable(variable)).unwrap_or_else(|why| {
        reader.problems.add(format!("{variable}: {why}"));
        Description::default()
    })
}

fn role(kind: &str) -> Result<Role, String> {
    match kind {
        "chief" | "master" | "workerpool0" => Ok(Role::Chief),
        "worker" | "workerpool1" => Ok(Role::Worker),
        "ps" | "workerpool2" => Ok(Role::Ps),
        "evaluator" | "workerpool3" => Ok(Role::Evaluator),
        _ => Err(format!("unknown task type {}", excerpt(kind))),
    }
}

fn read(text: &str, origin: &Origin) -> Result<Description, String> {
    let config: Config = serde_json::from_str(text).map_err(|error| error.to_string())?;
    let mut tasks = Vec::new();
    let dynamic = config.cluster.values().any(|entries| matches!(entries, Entries::Some(_)));
    for (kind, entries) in &config.cluster {
        let Entries::All(entries) = entries else { continue };
        for entry in entries {
            tasks.push(Task::at(role(kind)?, Address::parse(entry)?));
        }
    }
    if tasks.is_empty() && !dynamic {
        return match config.task.filter(|task| task.index > 0) {
            Some(task) => Err(format!("`task.index` is {}, but there is no `cluster`", task.index)),
            None => Ok(Description::default()),
        };
    }
    let task = config.task.ok_or("it has a `cluster` but no `task`")?;
    let own = role(&task.kind)?;
    let count = |role| tasks.iter().filter(|task| task.role == role).count() as u32;
    // An evaluator is outside the training group, so the cluster need not list it.
    let unlisted = (dynamic && own == Role::Worker) || (own == Role::Evaluator && count(own) == 0);
    if task.index >= count(own) && !unlisted {
        let (index, count) = (task.index, count(own));
        return Err(format!("`task.index` is {index}, but `cluster` lists {count} of type {own}"));
    }
    let chiefs = if own == Role::Worker { count(Role::Chief) } else { 0 };
    // TensorFlow lets a job have servers and no listed trainers, as with dynamic workers.
    let managed = dynamic || !tasks.iter().any(|task| task.role.trains());
    let first = tasks.iter().filter(|task| task.role.trains()).min_by_key(|task| task.role);
    let leader = first.and_then(|t| Some(Address { host: t.host.clone()?, port: t.port }));
    if managed {
        tasks.retain(|task| !task.role.trains());
    }
    // Loopback among real hosts would send each node to itself, so the variable is then rewritten
    // once the nodes have met.
    let local = tasks.iter().filter(|task| task.host.as_deref().is_some_and(is_local_host)).count();
    let is_mixed = (1..tasks.len()).contains(&local);
    Ok(Description {
        frameworks: Vec::from_iter(is_mixed.then_some(Framework::Tensorflow)),
        base_port: Lookup::new(leader.as_ref().and_then(|leader| leader.port), origin),
        leader: Lookup::new(leader, origin),
        tasks: Lookup::known(tasks, origin),
        role: Some(own),
        node_rank: Lookup::known(task.index.saturating_add(chiefs), origin),
        managed,
        ..Description::default()
    })
}
