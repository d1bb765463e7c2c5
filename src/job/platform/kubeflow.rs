//! Kubeflow's training operator, Trainer and MPI operator.

use serde::Deserialize;

use super::description::{Description, Task, Told};
use super::variables::{Var, told};
use super::{MAX_NODES, Probe, environment, identity, tf_config};
use crate::base::cluster::Role;
use crate::job::settings::value::{MAX_NPROC, Nproc, Value, expected, number_in};
use crate::job::settings::{Address, Framework};
use crate::os::host::Facts;

const HOSTFILE: &str = "/etc/mpi/hostfile";

type Kind = fn(&mut Probe, &Variables) -> Description;

#[derive(Default, Deserialize)]
struct Variables {
    pet_nnodes: Var<NodeRange>,
    pet_node_rank: Var<u32>,
    pet_nproc_per_node: Var<Nproc>,
    pet_master_addr: Var<Address>,
    pet_master_port: Var<u16>,
    pet_rdzv_endpoint: Var<Address>,
    master_addr: Var<Address>,
    master_port: Var<u16>,
    rank: Var<u32>,
    world_size: Var<u32>,
    paddle_master: Var<Address>,
    paddle_nnodes: Var<u32>,
    paddle_job_id: Var<String>,
    paddle_server_num: Var<u32>,
    paddle_trainer_num: Var<u32>,
    jax_num_processes: Var<u32>,
    jax_process_id: Var<u32>,
    jax_coordinator_address: Var<Address>,
    coordinator_address: Var<Address>,
    coordinator_port: Var<u16>,
    process_id: Var<u32>,
    num_processes: Var<u32>,
    dmlc_tracker_uri: Var<Address>,
    dmlc_tracker_port: Var<u16>,
    dmlc_task_id: Var<u32>,
    dmlc_num_worker: Var<u32>,
    worker_addrs: Var<Vec<Address>>,
}

/// `N`, or `MIN:MAX` for an elastic job.
#[derive(Clone, Copy)]
struct NodeRange(u32, u32);

impl Value for NodeRange {
    fn parse(text: &str) -> Result<Self, String> {
        let (least, most) = text.split_once(':').unwrap_or((text, text));
        let least = number_in(least, 1..=MAX_NODES)?;
        Ok(Self(least, number_in(most, least..=MAX_NODES)?))
    }
}

fn kind(facts: &Facts) -> Option<Kind> {
    let is_set = |name| facts.var(name).is_some();
    let is_master_pod = |host: &str| host.ends_with("-master-0");
    Some(match () {
        () if is_set("TF_CONFIG") => |probe, _| tf_config::describe(probe, "TF_CONFIG"),
        () if is_set("PET_NNODES") => pytorch,
        () if is_set("PADDLE_MASTER") && is_set("PADDLE_NNODES") => paddle,
        () if is_set("JAX_NUM_PROCESSES") => trainer_jax,
        () if is_set("COORDINATOR_ADDRESS") => jax_job,
        () if is_set("DMLC_TRACKER_URI") => trainer_xgboost,
        () if facts.var("MASTER_ADDR").is_some_and(is_master_pod) => master_and_workers,
        () if is_set("K_MPI_JOB_ROLE") || facts.exists(HOSTFILE) => mpi,
        () => return None,
    })
}

pub fn is_present(facts: &Facts) -> bool {
    facts.var("KUBERNETES_SERVICE_HOST").is_some() && kind(facts).is_some()
}

pub fn describe(probe: &mut Probe) -> Description {
    let vars = probe.variables();
    kind(probe.facts).unwrap_or(pytorch)(probe, &vars)
}

/// torchrun's `PET_` variables mean the same outside Kubeflow.
pub(super) fn torchrun(probe: &mut Probe) -> Description {
    let vars = probe.variables();
    pytorch(probe, &vars)
}

fn pytorch(probe: &mut Probe, vars: &Variables) -> Description {
    let range = told!(vars.pet_nnodes);
    let elastic = range.value.is_some_and(|NodeRange(least, most)| least < most);
    let num_nodes = range.map(|NodeRange(_, most)| most);
    let nproc = told!(vars.pet_nproc_per_node);
    probe.must_agree(&told!(vars.pet_node_rank), &told!(vars.rank));
    // A word such as `auto` counts as 1 in the operator's product.
    let each = if let Some(Nproc::Count(each)) = nproc.value { each } else { 1 };
    let is_judged = !elastic && !probe.is_overruled(&nproc.origin);
    if is_judged && told!(vars.world_size).value != num_nodes.value {
        let product = num_nodes.value.map(|nodes| nodes * each);
        let product = Told::new(product, "PET_NNODES times PET_NPROC_PER_NODE");
        probe.must_agree(&told!(vars.world_size), &product);
    }

    let mut node_rank = told!(vars.pet_node_rank).or(told!(vars.rank));
    let mut leader = told!(vars.pet_master_addr).or(told!(vars.master_addr));
    // A job with no master replica is told neither, and has only workers.
    let first_worker = probe.pod_index().filter(|(stem, _)| stem.ends_with("-worker"));
    if node_rank.value.is_none() && leader.value.is_none() {
        let host = first_worker.map(|(stem, _)| Address { host: format!("{stem}-0"), port: None });
        if host.is_some() {
            node_rank = probe.told_pod_index();
        }
        leader = leader.or(told!(vars.pet_rdzv_endpoint)).or(Told::new(host, "the host name"));
    }
    let default_port = Told::new(first_worker.map(|_| 23456), "PyTorchJob's default");
    let given_port =
        Told::new(leader.value.as_ref().and_then(|leader| leader.port), &leader.origin);
    let base_port = told!(vars.pet_master_port).or(told!(vars.master_port)).or(given_port);
    let base_port = base_port.or(default_port);
    Description {
        node_rank,
        num_nodes,
        leader,
        base_port,
        nproc,
        elastic,
        ..Description::default()
    }
}

fn paddle(probe: &mut Probe, vars: &Variables) -> Description {
    let (master, total) = (told!(vars.paddle_master), told!(vars.paddle_nnodes));
    let collective = Description {
        job_id: told!(vars.paddle_job_id).value,
        node_rank: probe.told_pod_index(),
        frameworks: vec![Framework::Paddle],
        ..Description::default()
    };
    let is_server = vars.paddle_server_num.is_some();
    let (Some(first), Some(pods @ 2..=MAX_NODES), true) =
        (master.value.clone(), total.value, is_server || vars.paddle_trainer_num.is_some())
    else {
        return Description { leader: master, num_nodes: total, ..collective };
    };

    // PADDLE_NNODES counts servers and workers together. Until they have met, assume the fewest
    // servers that this pod's own name allows.
    let own = collective.node_rank.value.filter(|_| is_server).unwrap_or(0);
    let servers =
        probe.nnodes.map_or(own.saturating_add(1), |workers| pods.saturating_sub(workers));
    if !(1..pods).contains(&servers) {
        probe
            .problems
            .add(format!("PADDLE_NNODES is {pods}, too few for both servers and workers"));
        return Description::one_node();
    }
    let mut tasks = vec![Task::unnamed(Role::Ps); servers as usize];
    tasks[0].host = Some(first.host);
    Description {
        tasks: Told::known(tasks, &master.origin),
        num_nodes: Told::known(pods - servers, "PADDLE_NNODES, less the servers known so far"),
        role: Some(if is_server { Role::Ps } else { Role::Worker }),
        base_port: Told::new(first.port, master.origin),
        open_total: probe.nnodes.is_none().then_some(pods),
        ..collective
    }
}

fn trainer_jax(_: &mut Probe, vars: &Variables) -> Description {
    Description {
        node_rank: told!(vars.jax_process_id),
        num_nodes: told!(vars.jax_num_processes),
        leader: told!(vars.jax_coordinator_address),
        ..Description::default()
    }
}

fn jax_job(_: &mut Probe, vars: &Variables) -> Description {
    Description {
        node_rank: told!(vars.process_id),
        num_nodes: told!(vars.num_processes),
        leader: told!(vars.coordinator_address),
        base_port: told!(vars.coordinator_port).or(Told::known(6666, "JAXJob's default")),
        ..Description::default()
    }
}

fn trainer_xgboost(probe: &mut Probe, vars: &Variables) -> Description {
    let workers = told!(vars.dmlc_num_worker);
    let gpus = probe.facts.gpus().max(1);
    if let Some(count) = workers.value.filter(|count| count % gpus != 0 && probe.nnodes.is_none()) {
        probe
            .problems
            .add(format!("DMLC_NUM_WORKER is {count}, no multiple of this node's {gpus} GPUs"));
    }
    Description {
        node_rank: told!(vars.dmlc_task_id),
        num_nodes: workers.map(|count| count.div_ceil(gpus)),
        leader: told!(vars.dmlc_tracker_uri),
        base_port: told!(vars.dmlc_tracker_port),
        ..Description::default()
    }
}

/// XGBoostJob, and PyTorchJob before 1.7.
fn master_and_workers(probe: &mut Probe, vars: &Variables) -> Description {
    let pods = environment::per_pod(probe);
    let with_master =
        |workers| Task::list(Role::Worker, pods.leader.value.iter().cloned().chain(workers));
    let listed = told!(vars.worker_addrs).value.map(with_master);
    let tasks =
        listed.map_or_else(Told::default, |all| Told::known(all, "MASTER_ADDR with WORKER_ADDRS"));
    Description { tasks, ..pods }
}

/// The operator's launcher pod runs mpirun, and its workers run sshd.
fn mpi(probe: &mut Probe, _: &Variables) -> Description {
    let mut lines = Vec::new();
    for line in probe.facts.read(HOSTFILE).unwrap_or_default().lines() {
        let line = line.split('#').next().unwrap_or_default().trim();
        match hostfile_line(line) {
            _ if line.is_empty() => {}
            Ok(line) => lines.push(line),
            Err(why) => probe.problems.add(format!("{HOSTFILE}: {why}")),
        }
    }
    let hosts: Vec<_> = lines.iter().map(|(address, _)| Some(address.host.as_str())).collect();
    let listed = identity::find(&hosts, &[probe.name], probe.facts).first().copied();
    let is_launcher =
        probe.facts.var("K_MPI_JOB_ROLE").map_or(listed.is_none(), |role| role == "launcher");
    let slots = lines.get(listed.unwrap_or(0)).and_then(|(_, slots)| slots.map(Nproc::Count));
    let tasks = Task::list(Role::Worker, lines.iter().map(|(address, _)| address.clone()));
    Description {
        role: (is_launcher && listed.is_none()).then_some(Role::Controller),
        node_rank: Told::new(listed.map(|place| place as u32), HOSTFILE).or(probe.told_pod_index()),
        tasks: Told::new(Some(tasks).filter(|tasks| !tasks.is_empty()), HOSTFILE),
        nproc: Told::new(slots, HOSTFILE),
        // Workers are told nothing of each other, so only the user can make a gang of them.
        managed: probe.nnodes.is_none(),
        ..Description::default()
    }
}

/// `host slots=N` for Open MPI, or `host:N` for the others.
fn hostfile_line(line: &str) -> Result<(Address, Option<u32>), String> {
    let mut fields = line.split_whitespace();
    let Address { host, port } = Address::parse(fields.next().unwrap_or_default())?;
    let slots = fields.find_map(|field| field.strip_prefix("slots="));
    let slots = slots.map(|slots| number_in(slots, 1..=MAX_NPROC)).transpose();
    let slots = slots.map_err(|_| expected("`host slots=N`", line))?;
    Ok((Address { host, port: None }, slots.or(port.map(u32::from))))
}
