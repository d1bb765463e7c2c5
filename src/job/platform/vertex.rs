//! Google Cloud's Vertex AI custom jobs.

use super::description::Description;
use super::{Probe, tf_config};
use crate::base::cluster::Role;
use crate::os::host::Facts;

pub fn is_present(facts: &Facts) -> bool {
    ["CLUSTER_SPEC", "CLOUD_ML_JOB_ID"].iter().any(|name| facts.var(name).is_some())
}

pub fn describe(probe: &mut Probe) -> Description {
    let variable =
        if probe.facts.var("CLUSTER_SPEC").is_some() { "CLUSTER_SPEC" } else { "TF_CONFIG" };
    let mut description = tf_config::describe(probe, variable);
    // Pool 2 may be Google's Reduction Server, which never runs trainit.
    for task in description.tasks.value.iter_mut().flatten() {
        task.joins = task.role != Role::Ps;
    }
    Description { job_id: probe.facts.var("CLOUD_ML_JOB_ID").map(String::from), ..description }
}
