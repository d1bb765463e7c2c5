//! Plain Kubernetes: LeaderWorkerSet, Indexed Job, JobSet and StatefulSet.

use super::description::Description;
use super::environment;
use super::reader::{Reader, any_is_set, variables};
use crate::base::sourced::Lookup;
use crate::job::settings::Address;
use crate::os::host::{Facts, first_label};

variables! {
    struct Variables {
        lws_leader_address: Address => leader,
        lws_group_size: u32 => nnodes,
        lws_worker_index: u32 => node_rank,
        job_completion_index: u32 => node_rank,
        /// JobSet's labels `job-global-index` and `global-replicas`, if the user maps them.
        job_global_index: u32,
        job_global_replicas: u32,
    }
}

pub fn is_present(facts: &Facts) -> bool {
    any_is_set(facts, &["LWS_LEADER_ADDRESS", "JOB_COMPLETION_INDEX", "KUBERNETES_SERVICE_HOST"])
}

pub fn describe(reader: &mut Reader) -> Description {
    let vars = Variables::read(reader);
    if any_is_set(reader.facts, &["LWS_LEADER_ADDRESS", "LWS_GROUP_SIZE", "LWS_WORKER_INDEX"]) {
        let leader = vars.lws_leader_address;
        let job_id = leader.value.clone().map(|leader| leader.host);
        let group = Description::ranked(vars.lws_worker_index, vars.lws_group_size, leader);
        return Description { job_id, ..group };
    }
    let is_indexed = reader.is_set(&vars.job_completion_index);
    match reader.nnodes {
        nnodes if environment::is_present(reader.facts) && (nnodes.is_none() || !is_indexed) => {
            environment::describe(reader)
        }
        Some(nnodes) if vars.job_global_index.value.is_some() => job_set(reader, vars, nnodes),
        None if is_indexed && is_mpi_worker(reader) => {
            Description { managed: true, ..indexed(reader, vars.job_completion_index) }
        }
        _ if is_indexed => indexed(reader, vars.job_completion_index),
        // A StatefulSet has no marker, and many pods' names happen to end in digits.
        Some(2..) => indexed(reader, reader.pod_rank()),
        _ => Description::default(),
    }
}

/// Kubeflow Trainer gives the hostfile and every variable to an MPI job's launcher. Its workers,
/// named `<job>-node-0-<index>`, only get the job's keys, as a Secret in some user's `.ssh`.
fn is_mpi_worker(reader: &Reader) -> bool {
    let facts = reader.facts;
    let has_keys = || {
        let users = facts.list("/home").into_iter().map(|user| format!("/home/{user}"));
        let mut homes = users.chain(["/root".into()]).chain(facts.var("HOME").map(String::from));
        homes.any(|home| facts.exists(&format!("{home}/.ssh/..data/authorized_keys")))
    };
    reader.runs_sshd()
        || (reader.pod_index().is_some_and(|(stem, _)| stem.ends_with("-node-0")) && has_keys())
}

/// Pods named `<job>-<index>` under one headless Service. The user gives their number.
pub fn indexed(reader: &Reader, index: Lookup<u32>) -> Description {
    // With host networking the name is the machine's, and says nothing about the job.
    let stem =
        reader.pod_index().filter(|&(_, own)| Some(own) == index.value).map(|(stem, _)| stem);
    let leader = peer(reader, stem.map(|stem| format!("{stem}-0")));
    Description { leader, job_id: stem.map(String::from), node_rank: index, ..Default::default() }
}

/// Pods named `<set>-<replicated job>-<job index>-<index>`, in child Jobs of one size.
fn job_set(reader: &mut Reader, vars: Variables, nnodes: u32) -> Description {
    reader.require(&vars.job_global_replicas);
    let Lookup { value, origin } = vars.job_global_replicas;
    let jobs = value.unwrap_or(1);
    if nnodes.checked_rem(jobs) != Some(0) {
        reader.problems.add(format!("{origin} is {jobs}, which does not divide {nnodes} nodes"));
        return Description::default();
    }
    let earlier = vars.job_global_index.value.unwrap_or(0).saturating_mul(nnodes / jobs);
    let stem = reader.pod_index().and_then(|(stem, _)| stem.rsplit_once('-')).map(|(stem, _)| stem);
    let leader = peer(reader, stem.map(|stem| format!("{stem}-0-0")));
    let node_rank = vars.job_completion_index.map(|index| earlier.saturating_add(index));
    Description { leader, node_rank, ..Description::default() }
}

/// Another pod under this one's Service. No variable has the subdomain, but `/etc/hosts` does.
fn peer(reader: &Reader, pod: Option<String>) -> Lookup<Address> {
    let own = first_label(reader.name);
    let names = [reader.name.to_owned()].into_iter().chain(reader.facts.aliases());
    let mut subdomains = names.filter_map(|name| {
        let subdomain = name.strip_prefix(own)?.strip_prefix('.')?;
        subdomain.split('.').next().map(String::from)
    });
    let host = pod.and_then(|pod| Some(format!("{pod}.{}", subdomains.next()?)));
    let origin = "this pod's name and its subdomain in /etc/hosts";
    Lookup::new(host.map(Address::without_port), origin)
}
