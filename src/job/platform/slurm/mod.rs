//! Slurm steps and batch scripts.

mod lists;

use self::lists::{HostList, TaskCounts};
use super::description::{Copies, Description, Task};
use super::reader::{Reader, any_is_set, variables};
use crate::base::cluster::Role;
use crate::base::sourced::{Lookup, Origin};
use crate::job::settings::value::Nproc;
use crate::os::host::Facts;

const NODE_NAME: &str = "SLURMD_NODENAME";
/// Jobs share nodes and are granted no port, so each takes a block by its id: one port for the
/// gang and the rest for the framework. The blocks end below the kernel's ephemeral range.
const FIRST_PORT: u64 = 10_000;
const BLOCKS: u64 = 600;
const PORTS_A_BLOCK: u64 = 32;
/// Keeps a job's steps away from the blocks of the jobs submitted just after it.
const BLOCKS_A_STEP: u64 = 229;
/// The batch script and `salloc`'s shell have step ids from here up.
const FIRST_PSEUDO_STEP: u32 = 0xffff_fff0;

variables! {
    struct Variables in "SLURM_" {
        job_id: u32,
        jobid: u32,
        step_id: String,
        step_nodelist: HostList,
        job_nodelist: HostList,
        nodelist: HostList,
        step_num_nodes: u32 => nnodes,
        job_num_nodes: u32 => nnodes,
        nodeid: u32 => node_rank,
        step_tasks_per_node: TaskCounts,
        tasks_per_node: TaskCounts,
        step_num_tasks: u32,
        ntasks: u32,
        localid: u32,
        gpus_on_node: u32 => nproc_per_node,
        cpus_per_task: u32,
    }
}

pub fn is_present(facts: &Facts) -> bool {
    any_is_set(facts, &["SLURM_JOB_ID", "SLURM_JOBID"])
}

pub fn describe(reader: &mut Reader) -> Description {
    let vars = Variables::read(reader);
    let step_id = vars.step_id.value.as_ref().map(|id| id.parse().unwrap_or(u32::MAX));
    let step = step_id.or(vars.step_nodelist.value.as_ref().map(|_| 0));
    let step = step.filter(|&step: &u32| step < FIRST_PSEUDO_STEP);

    let of_job = vars.job_nodelist.or(vars.nodelist);
    let (hosts, num_nodes) = match vars.step_nodelist.value {
        Some(_) => (vars.step_nodelist, vars.step_num_nodes),
        None => (of_job, vars.job_num_nodes),
    };
    let nodes = hosts.value.as_ref().map_or(0, |hosts| hosts.0.len());
    let name: Lookup<String> = reader.variable(NODE_NAME);
    let mut listed = hosts.value.iter().flat_map(|hosts| &hosts.0);
    let place = listed.position(|at| Some(&at.host) == name.value.as_ref()).map(|at| at as u32);
    let place = Lookup::new(place, format!("the place of {NODE_NAME} in {}", hosts.origin));
    reader.must_agree(&vars.nodeid, &place);
    let mut warnings = Vec::new();
    if step.is_none() && nodes > 1 && reader.nnodes != Some(1) {
        let others = nodes - 1;
        warnings.push(format!(
            "this is Slurm's batch script, which runs on one node, and nothing starts the other \
             {others}; put `srun` before trainit"
        ));
    }

    let counts = vars.step_tasks_per_node.or(vars.tasks_per_node);
    let total = vars.step_num_tasks.or(vars.ntasks);
    let per_node = step.and_then(|_| tasks_per_node(reader, counts, total, nodes, &hosts.origin));

    let job = vars.job_id.or(vars.jobid);
    let block = u64::from(job.value.unwrap_or(0)) + u64::from(step.unwrap_or(0)) * BLOCKS_A_STEP;
    let port = (FIRST_PORT + block % BLOCKS * PORTS_A_BLOCK) as u16;
    // With GPUs bound to tasks, a task sees fewer than the node has, and its own list decides.
    let sees_all = reader.facts.var_or_empty("CUDA_VISIBLE_DEVICES").is_none();
    Description {
        job_id: job.value.map(|job| step.map_or(job.to_string(), |step| format!("{job}.{step}"))),
        copies: per_node.map(|per_node| Copies { per_node, local_rank: vars.localid }),
        leader: Lookup::new(None, &hosts.origin),
        tasks: hosts.map(|hosts| Task::list(Role::Worker, hosts.0)),
        num_nodes,
        node_rank: vars.nodeid,
        node_name: name,
        gang_port: Lookup::known(port, &job.origin),
        base_port: Lookup::known(port + 1, &job.origin),
        nproc: vars.gpus_on_node.and_then(|n| (n > 0 && sees_all).then_some(Nproc::Count(n))),
        nproc_counts_gpus: true,
        cpus: vars.cpus_per_task.value,
        shared_hosts: true,
        warnings,
        ..Description::default()
    }
}

/// How often srun starts the command on each node. `None` if it is once on all of them.
fn tasks_per_node(
    reader: &mut Reader,
    counts: Lookup<TaskCounts>,
    total: Lookup<u32>,
    nodes: usize,
    list: &Origin,
) -> Option<Vec<u32>> {
    let Some(TaskCounts(per_node)) = counts.value.clone() else {
        if total.value.is_some_and(|tasks| tasks as usize > nodes) && nodes > 0 {
            reader.require(&counts);
        }
        return None;
    };
    let listed = Lookup::new((nodes > 0).then_some(nodes), format!("the node count of {list}"));
    reader
        .must_agree(&listed, &Lookup::known(per_node.len(), format!("that of {}", counts.origin)));
    let sum = Lookup::known(per_node.iter().sum::<u32>(), format!("the sum of {}", counts.origin));
    reader.must_agree(&total, &sum);
    per_node.iter().any(|&tasks| tasks > 1).then_some(per_node)
}
