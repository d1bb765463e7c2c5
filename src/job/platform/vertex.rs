//! Google Cloud's Vertex AI custom jobs.

use super::description::Description;
use super::reader::{Reader, any_is_set};
use super::tf_config;
use crate::base::cluster::Role;
use crate::os::host::Facts;

pub fn is_present(facts: &Facts) -> bool {
    any_is_set(facts, &["CLUSTER_SPEC", "CLOUD_ML_JOB_ID"])
}

pub fn describe(reader: &mut Reader) -> Description {
    let variable = reader.facts.var("CLUSTER_SPEC").map_or("TF_CONFIG", |_| "CLUSTER_SPEC");
    let mut description = tf_config::describe(reader, variable);
    // Pool 2 may be Google's Reduction Server, which never runs trainit.
    for task in description.tasks.value.iter_mut().flatten() {
        task.joins = task.role != Role::Ps;
    }
    Description { job_id: reader.facts.var("CLOUD_ML_JOB_ID").map(String::from), ..description }
}
