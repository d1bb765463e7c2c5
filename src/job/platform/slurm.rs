//! Slurm steps and batch scripts.

use serde::Deserialize;

use super::Probe;
use super::description::{Copies, Description, Task, Told};
use super::hostlist::{HostList, TaskCounts};
use super::variables::{Var, told};
use crate::base::cluster::Role;
use crate::base::sourced::Origin;
use crate::job::settings::value::Nproc;
use crate::os::host::Facts;

/// Jobs share nodes and are granted no port, so each takes a block by its id: one port for the
/// gang and the rest for the framework. The blocks end below the kernel's ephemeral range.
const FIRST_PORT: u64 = 10_000;
const BLOCKS: u64 = 600;
const PORTS_A_BLOCK: u64 = 32;
/// Keeps a job's steps away from the blocks of the jobs submitted just after it.
const BLOCKS_A_STEP: u64 = 229;
/// The batch script and `salloc`'s shell have step ids from here up.
const FIRST_PSEUDO_STEP: u32 = 0xffff_fff0;

#[derive(Default, Deserialize)]
struct Variables {
    slurm_job_id: Var<u32>,
    slurm_jobid: Var<u32>,
    slurm_step_id: Var<String>,
    slurm_step_nodelist: Var<HostList>,
    slurm_job_nodelist: Var<HostList>,
    slurm_nodelist: Var<HostList>,
    slurm_step_num_nodes: Var<u32>,
    slurm_job_num_nodes: Var<u32>,
    slurmd_nodename: Var<String>,
    slurm_nodeid: Var<u32>,
    slurm_step_tasks_per_node: Var<TaskCounts>,
    slurm_tasks_per_node: Var<TaskCounts>,
    slurm_step_num_tasks: Var<u32>,
    slurm_ntasks: Var<u32>,
    slurm_localid: Var<u32>,
    slurm_gpus_on_node: Var<u32>,
    slurm_cpus_per_task: Var<u32>,
}

pub fn is_present(facts: &Facts) -> bool {
    ["SLURM_JOB_ID", "SLURM_JOBID"].iter().any(|name| facts.var(name).is_some())
}

pub fn describe(probe: &mut Probe) -> Description {
    let vars: Variables = probe.variables();
    let step_id = told!(vars.slurm_step_id).value.map(|id| id.parse().unwrap_or(u32::MAX));
    let step = step_id.or(vars.slurm_step_nodelist.as_ref().map(|_| 0));
    let step = step.filter(|&step: &u32| step < FIRST_PSEUDO_STEP);

    let of_job = told!(vars.slurm_job_nodelist).or(told!(vars.slurm_nodelist));
    let (hosts, num_nodes) = match vars.slurm_step_nodelist {
        Some(_) => (told!(vars.slurm_step_nodelist), told!(vars.slurm_step_num_nodes)),
        None => (of_job, told!(vars.slurm_job_num_nodes)),
    };
    let nodes = hosts.value.as_ref().map_or(0, |hosts| hosts.0.len());
    let name = told!(vars.slurmd_nodename);
    let mut listed = hosts.value.iter().flat_map(|hosts| &hosts.0);
    let place = listed.position(|at| Some(&at.host) == name.value.as_ref()).map(|at| at as u32);
    let place = Told::new(place, format!("the place of SLURMD_NODENAME in {}", hosts.origin));
    probe.must_agree(&told!(vars.slurm_nodeid), &place);
    let mut warnings = Vec::new();
    if step.is_none() && nodes > 1 && probe.nnodes != Some(1) {
        warnings.push(format!(
            "this is Slurm's batch script, which runs on one node, and nothing starts the other {}; \
             put `srun` before trainit",
            nodes - 1
        ));
    }

    let job = told!(vars.slurm_job_id).or(told!(vars.slurm_jobid));
    let block = u64::from(job.value.unwrap_or(0)) + u64::from(step.unwrap_or(0)) * BLOCKS_A_STEP;
    let port = (FIRST_PORT + block % BLOCKS * PORTS_A_BLOCK) as u16;
    let gpus = told!(vars.slurm_gpus_on_node);
    // With GPUs bound to tasks, a task sees fewer than the node has, and its own list decides.
    let gpu_count =
        gpus.value.filter(|&n| n > 0 && probe.facts.var_or_empty("CUDA_VISIBLE_DEVICES").is_none());
    Description {
        job_id: job.value.map(|job| step.map_or(job.to_string(), |step| format!("{job}.{step}"))),
        copies: step.and_then(|_| copies(probe, &vars, nodes, &hosts.origin)),
        leader: Told::new(None, &hosts.origin),
        tasks: hosts.map(|hosts| Task::list(Role::Worker, hosts.0)),
        num_nodes,
        node_rank: told!(vars.slurm_nodeid),
        node_name: name,
        gang_port: Told::known(port, &job.origin),
        base_port: Told::known(port + 1, &job.origin),
        nproc: Told::new(gpu_count.map(Nproc::Count), gpus.origin),
        nproc_counts_gpus: true,
        cpus: told!(vars.slurm_cpus_per_task).value,
        shared_hosts: true,
        warnings,
        ..Description::default()
    }
}

/// srun starts the command once for each task.
fn copies(probe: &mut Probe, vars: &Variables, nodes: usize, list: &Origin) -> Option<Copies> {
    let counts = told!(vars.slurm_step_tasks_per_node).or(told!(vars.slurm_tasks_per_node));
    let total = told!(vars.slurm_step_num_tasks).or(told!(vars.slurm_ntasks));
    let Some(TaskCounts(per_node)) = counts.value.clone() else {
        if total.value.is_some_and(|tasks| tasks as usize > nodes) && nodes > 0 {
            probe.require(counts);
        }
        return None;
    };
    let listed = Told::new((nodes > 0).then_some(nodes), format!("the node count of {list}"));
    probe.must_agree(&listed, &Told::known(per_node.len(), format!("that of {}", counts.origin)));
    let sum = Told::known(per_node.iter().sum::<u32>(), format!("the sum of {}", counts.origin));
    probe.must_agree(&total, &sum);
    let several = per_node.iter().any(|&tasks| tasks > 1);
    several.then(|| Copies { per_node, local_rank: told!(vars.slurm_localid) })
}
