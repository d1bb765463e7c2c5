//! TensorFlow: `TF_CONFIG`.

use indexmap::IndexMap;
use serde_json::json;

use super::context::{Context, Out, Scope};
use super::layout::Task;
use crate::base::cluster::{Role, is_local_host};
use crate::base::error::Result;

pub fn set_vars(context: &Context, out: &mut Out) -> Result<()> {
    let Context { layout, task: own, .. } = *context;
    if context.scope == Scope::Job || own.role() == Role::Controller {
        return Ok(());
    }
    let mut cluster: IndexMap<Role, Vec<String>> = IndexMap::new();
    let mut own_task = None;
    for task in layout.tasks.iter().filter(|task| task.role() != Role::Controller) {
        // There is one chief, however many processes its node has.
        let is_extra = task.role() == Role::Chief && task.index > 0;
        let role = if is_extra { Role::Worker } else { task.role() };
        let entries = cluster.entry(role).or_default();
        if (task.role(), task.index) == (own.role(), own.index) {
            own_task = Some(json!({"type": role, "index": entries.len()}));
        }
        entries.push(task.endpoint()?);
    }
    // An inherited `TF_CONFIG` has one task for each node, which is too few for several ranks.
    let multiplied = layout.trainers().count() > layout.num_nodes as usize;
    let config = json!({"cluster": cluster, "task": own_task});
    let is_stale = multiplied || context.is_set.cluster || context.is_set.leader;
    out.offer_unless(is_stale || has_stray_loopback(context), "TF_CONFIG", config);
    Ok(())
}

/// Whether the given `TF_CONFIG` lists loopback, in a job that has other hosts.
fn has_stray_loopback(context: &Context) -> bool {
    let given = (context.given)("TF_CONFIG").unwrap_or_default();
    let is_local = |endpoint: &str| {
        let (host, port) = endpoint.rsplit_once(':').unwrap_or_default();
        port.parse::<u16>().is_ok() && is_local_host(host.trim_matches(['[', ']']))
    };
    let is_remote = |task: &Task| task.host().is_ok_and(|host| !is_local_host(host));
    given.split('"').any(is_local) && context.layout.tasks.iter().any(is_remote)
}
