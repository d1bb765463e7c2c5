//! Kubeflow's training operator, Trainer and MPI operator.

use super::description::{Description, MAX_NODES, Task};
use super::reader::{Reader, variables};
use super::{environment, identity, tf_config, torchrun};
use crate::base::cluster::Role;
use crate::base::sourced::Lookup;
use crate::job::framework::Framework;
use crate::job::settings::Address;
use crate::job::settings::value::{MAX_NPROC, Nproc, Value, expected, number_in};
use crate::os::host::Facts;

const HOSTFILE: &str = "/etc/mpi/hostfile";

/// The function that describes this kind of job.
fn kind(facts: &Facts) -> Option<fn(&mut Reader) -> Description> {
    let is_set = |name| facts.var(name).is_some();
    let is_master_pod = |host: &str| host.ends_with("-master-0");
    Some(match () {
        () if is_set("TF_CONFIG") => |reader| tf_config::describe(reader, "TF_CONFIG"),
        () if is_set("PET_NNODES") => torchrun::describe,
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

pub fn describe(reader: &mut Reader) -> Description {
    kind(reader.facts).unwrap_or(torchrun::describe)(reader)
}

variables! {
    struct Paddle in "PADDLE_" {
        master: Address => leader,
        nnodes: u32 => nnodes,
        job_id: String,
        server_num: u32,
        trainer_num: u32,
    }
}

fn paddle(reader: &mut Reader) -> Description {
    let vars = Paddle::read(reader);
    let (master, total) = (vars.master, vars.nnodes);
    let collective = Description {
        job_id: vars.job_id.value,
        node_rank: reader.pod_rank(),
        frameworks: vec![Framework::Paddle],
        ..Description::default()
    };
    let is_server = vars.server_num.value.is_some();
    let (Some(first), Some(pods @ 2..=MAX_NODES), true) =
        (master.value.clone(), total.value, is_server || vars.trainer_num.value.is_some())
    else {
        return Description { leader: master, num_nodes: total, ..collective };
    };

    // PADDLE_NNODES counts servers and workers together. Until they have met, assume the fewest
    // servers that this pod's own name allows.
    let own = collective.node_rank.value.filter(|_| is_server).unwrap_or(0);
    let servers =
        reader.nnodes.map_or(own.saturating_add(1), |workers| pods.saturating_sub(workers));
    if !(1..pods).contains(&servers) {
        let why = "too few for both servers and workers";
        reader.problems.add(format!("{} is {pods}, {why}", total.origin));
        return Description::default();
    }
    let mut tasks = vec![Task::unnamed(Role::Ps); servers as usize];
    tasks[0].host = Some(first.host);
    Description {
        tasks: Lookup::known(tasks, &master.origin),
        num_nodes: Lookup::known(pods - servers, "PADDLE_NNODES, less the servers known so far"),
        role: Some(if is_server { Role::Ps } else { Role::Worker }),
        base_port: Lookup::new(first.port, master.origin),
        open_total: reader.nnodes.is_none().then_some(pods),
        ..collective
    }
}

variables! {
    struct Jax in "JAX_" {
        num_processes: u32 => nnodes,
        process_id: u32 => node_rank,
        coordinator_address: Address => leader,
    }
}

fn trainer_jax(reader: &mut Reader) -> Description {
    let vars = Jax::read(reader);
    Description::ranked(vars.process_id, vars.num_processes, vars.coordinator_address)
}

variables! {
    struct JaxJob {
        num_processes: u32 => nnodes,
        process_id: u32 => node_rank,
        coordinator_address: Address => leader,
        coordinator_port: u16 => base_port,
    }
}

fn jax_job(reader: &mut Reader) -> Description {
    let vars = JaxJob::read(reader);
    let base_port = vars.coordinator_port.or(Lookup::known(6666, "JAXJob's default"));
    let job = Description::ranked(vars.process_id, vars.num_processes, vars.coordinator_address);
    Description { base_port, ..job }
}

variables! {
    struct Xgboost in "DMLC_" {
        tracker_uri: Address => leader,
        tracker_port: u16 => base_port,
        task_id: u32 => node_rank,
        num_worker: u32 => nnodes,
    }
}

fn trainer_xgboost(reader: &mut Reader) -> Description {
    let vars = Xgboost::read(reader);
    let (workers, gpus) = (vars.num_worker, reader.facts.gpus().max(1));
    if let Some(count) = workers.value.filter(|n| n % gpus != 0 && reader.nnodes.is_none()) {
        let origin = &workers.origin;
        reader.problems.add(format!("{origin} is {count}, no multiple of this node's {gpus} GPUs"));
    }
    let job =
        Description::ranked(vars.task_id, workers.map(|n| n.div_ceil(gpus)), vars.tracker_uri);
    Description { base_port: vars.tracker_port, ..job }
}

/// XGBoostJob, and PyTorchJob before 1.7.
fn master_and_workers(reader: &mut Reader) -> Description {
    let pods = environment::per_pod(reader);
    let Some(workers) = reader.variable::<Vec<Address>>("WORKER_ADDRS").value else { return pods };
    let all = Task::list(Role::Worker, pods.leader.value.iter().cloned().chain(workers));
    Description { tasks: Lookup::known(all, "MASTER_ADDR with WORKER_ADDRS"), ..pods }
}

/// The operator's launcher pod runs mpirun, and its workers run sshd.
fn mpi(reader: &mut Reader) -> Description {
    let mut lines = Vec::new();
    for line in reader.facts.read(HOSTFILE).unwrap_or_default().lines() {
        let line = line.split('#').next().unwrap_or_default().trim();
        match hostfile_line(line) {
            _ if line.is_empty() => {}
            Ok(line) => lines.push(line),
            Err(why) => reader.problems.add(format!("{HOSTFILE}: {why}")),
        }
    }
    let hosts: Vec<_> = lines.iter().map(|(address, _)| Some(address.host.as_str())).collect();
    let listed = identity::find(&hosts, &[reader.name], reader.facts).first().copied();
    let is_launcher =
        reader.facts.var("K_MPI_JOB_ROLE").map_or(listed.is_none(), |role| role == "launcher");
    let slots = lines.get(listed.unwrap_or(0)).and_then(|(_, slots)| slots.map(Nproc::Count));
    let tasks = Task::list(Role::Worker, lines.iter().map(|(address, _)| address.clone()));
    Description {
        role: (is_launcher && listed.is_none()).then_some(Role::Controller),
        node_rank: Lookup::new(listed.map(|place| place as u32), HOSTFILE).or(reader.pod_rank()),
        tasks: Lookup::new(Some(tasks).filter(|tasks| !tasks.is_empty()), HOSTFILE),
        nproc: Lookup::new(slots, HOSTFILE),
        // Workers know nothing of each other, so they form a gang only if the user counts them.
        managed: reader.nnodes.is_none(),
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
    Ok((Address::without_port(host), slots.or(port.map(u32::from))))
}
