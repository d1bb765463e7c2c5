//! Which of the platforms' variables a setting stands in for. Those may be malformed or contradictory.

use crate::job::settings::Settings;

const SIZE: &[&str] = &[
    "AWS_BATCH_JOB_NUM_NODES",
    "AZUREML_NODE_COUNT",
    "DMLC_NUM_WORKER",
    "JAX_NUM_PROCESSES",
    "LWS_GROUP_SIZE",
    "NUM_PROCESSES",
    "PADDLE_NNODES",
    "PADDLE_TRAINERS_NUM",
    "PET_NNODES",
    "SKYPILOT_NUM_NODES",
    "SLURM_JOB_NUM_NODES",
    "SLURM_STEP_NUM_NODES",
    "WORLD_SIZE",
];
const RANK: &[&str] = &[
    "AWS_BATCH_JOB_NODE_INDEX",
    "DMLC_TASK_ID",
    "JAX_PROCESS_ID",
    "JOB_COMPLETION_INDEX",
    "LWS_WORKER_INDEX",
    "NODE_RANK",
    "PADDLE_TRAINER_ID",
    "PET_NODE_RANK",
    "PROCESS_ID",
    "RANK",
    "SKYPILOT_NODE_RANK",
    "SLURM_NODEID",
    "VC_TASK_INDEX",
    "VK_TASK_INDEX",
];
const LEADER: &[&str] = &[
    "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS",
    "AZ_BATCH_MASTER_NODE",
    "COORDINATOR_ADDRESS",
    "DMLC_TRACKER_URI",
    "JAX_COORDINATOR_ADDRESS",
    "LWS_LEADER_ADDRESS",
    "MASTER_ADDR",
    "PADDLE_MASTER",
    "PET_MASTER_ADDR",
    "PET_RDZV_ENDPOINT",
];
const PORT: &[&str] =
    &["COORDINATOR_PORT", "DMLC_TRACKER_PORT", "MASTER_PORT", "PADDLE_PORT", "PET_MASTER_PORT"];
const RANKS_A_NODE: &[&str] =
    &["PET_NPROC_PER_NODE", "SKYPILOT_NUM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"];

pub fn variables(settings: &Settings) -> Vec<&'static str> {
    let by_setting = [
        (settings.nnodes.is_some(), SIZE),
        (settings.node_rank.is_some(), RANK),
        (settings.leader.is_some(), LEADER),
        (sets_port(settings), PORT),
        (settings.nproc_per_node.is_some(), RANKS_A_NODE),
    ];
    by_setting
        .into_iter()
        .filter(|(is_set, _)| *is_set)
        .flat_map(|(_, names)| names)
        .copied()
        .collect()
}

/// By `--base-port`, or as part of `--leader`.
pub fn sets_port(settings: &Settings) -> bool {
    settings.base_port.is_some()
        || settings.leader.as_ref().is_some_and(|leader| leader.value.port.is_some())
}
