//! TensorFlow: `TF_CONFIG`.

use indexmap::IndexMap;
use serde_json::json;

use super::{Context, Out, Scope};
use crate::cluster::Role;
use crate::error::Result;

pub fn set_vars(context: &Context, out: &mut Out) -> Result<()> {
    let Context { layout, task: own, .. } = *context;
    if context.scope == Scope::Job || own.role() == Role::Controller {
        return Ok(());
    }
    let mut cluster: IndexMap<Role, Vec<String>> = IndexMap::new();
    let mut own_task = None;
    for task in layout.tasks.iter().filter(|task| task.role() != Role::Controller) {
        // There is one chief, however many processes its node has.
        let role =
            if task.role() == Role::Chief && task.index > 0 { Role::Worker } else { task.role() };
        let entries = cluster.entry(role).or_default();
        if (task.role(), task.index) == (own.role(), own.index) {
            own_task = Some(json!({"type": role, "index": entries.len()}));
        }
        entries.push(task.endpoint()?);
    }
    // The platform's own has one task a pod.
    let multiplied = layout.trainers().count() > layout.num_nodes as usize;
    let config = json!({"cluster": cluster, "task": own_task});
    out.offer_unless(multiplied || context.cluster_is_set, "TF_CONFIG", config);
    Ok(())
}
