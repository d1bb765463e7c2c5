//! Plain Kubernetes: LeaderWorkerSet, Indexed Job, JobSet and StatefulSet.

use serde::Deserialize;

use super::description::{Description, Told};
use super::variables::{Var, told};
use super::{Probe, environment};
use crate::job::settings::Address;
use crate::os::host::{Facts, first_label};

#[derive(Default, Deserialize)]
struct Variables {
    lws_leader_address: Var<Address>,
    lws_group_size: Var<u32>,
    lws_worker_index: Var<u32>,
    job_completion_index: Var<u32>,
    /// JobSet's labels `job-global-index` and `global-replicas`, if the user maps them.
    job_global_index: Var<u32>,
    job_global_replicas: Var<u32>,
}

pub fn is_present(facts: &Facts) -> bool {
    let markers = ["LWS_LEADER_ADDRESS", "JOB_COMPLETION_INDEX", "KUBERNETES_SERVICE_HOST"];
    markers.iter().any(|name| facts.var(name).is_some())
}

pub fn describe(probe: &mut Probe) -> Description {
    let vars: Variables = probe.variables();
    let is_set = |name: &str| probe.facts.var(name).is_some();
    if ["LWS_LEADER_ADDRESS", "LWS_GROUP_SIZE", "LWS_WORKER_INDEX"].into_iter().any(is_set) {
        return Description {
            job_id: told!(vars.lws_leader_address).value.map(|leader| leader.host),
            leader: told!(vars.lws_leader_address),
            num_nodes: told!(vars.lws_group_size),
            node_rank: told!(vars.lws_worker_index),
            ..Description::default()
        };
    }
    let is_indexed = is_set("JOB_COMPLETION_INDEX");
    match probe.nnodes {
        nnodes if environment::is_present(probe.facts) && (nnodes.is_none() || !is_indexed) => {
            environment::describe(probe)
        }
        Some(nnodes) if vars.job_global_index.is_some() => job_set(probe, &vars, nnodes),
        None if is_indexed && is_mpi_worker(probe) => {
            Description { managed: true, ..indexed(probe, told!(vars.job_completion_index)) }
        }
        _ if is_indexed => indexed(probe, told!(vars.job_completion_index)),
        // A StatefulSet has no marker, and many pods' names happen to end in digits.
        Some(2..) => indexed(probe, probe.told_pod_index()),
        _ => Description::one_node(),
    }
}

/// Kubeflow Trainer gives the hostfile and every variable to an MPI job's launcher. Its workers,
/// named `<job>-node-0-<index>`, only get the job's keys, as a Secret in some user's `.ssh`.
fn is_mpi_worker(probe: &Probe) -> bool {
    let facts = probe.facts;
    let has_keys = || {
        let users = facts.list("/home").into_iter().map(|user| format!("/home/{user}"));
        let mut homes = users.chain(["/root".into()]).chain(facts.var("HOME").map(String::from));
        homes.any(|home| facts.exists(&format!("{home}/.ssh/..data/authorized_keys")))
    };
    probe.runs_sshd
        || (probe.pod_index().is_some_and(|(stem, _)| stem.ends_with("-node-0")) && has_keys())
}

/// Pods named `<job>-<index>` under one headless Service. The user gives their number.
pub fn indexed(probe: &Probe, index: Told<u32>) -> Description {
    // With host networking the name is the machine's, and says nothing about the job.
    let stem = probe.pod_index().filter(|&(_, own)| Some(own) == index.value).map(|(stem, _)| stem);
    Description {
        leader: peer(probe, stem.map(|stem| format!("{stem}-0"))),
        job_id: stem.map(String::from),
        node_rank: index,
        ..Description::default()
    }
}

/// Pods named `<set>-<replicated job>-<job index>-<index>`, in child Jobs of one size.
fn job_set(probe: &mut Probe, vars: &Variables, nnodes: u32) -> Description {
    let jobs = probe.require(told!(vars.job_global_replicas)).unwrap_or(1);
    if nnodes.checked_rem(jobs) != Some(0) {
        probe
            .problems
            .add(format!("JOB_GLOBAL_REPLICAS is {jobs}, which does not divide {nnodes} nodes"));
        return Description::one_node();
    }
    let earlier = told!(vars.job_global_index).value.unwrap_or(0).saturating_mul(nnodes / jobs);
    let stem = probe.pod_index().and_then(|(stem, _)| stem.rsplit_once('-')).map(|(stem, _)| stem);
    Description {
        leader: peer(probe, stem.map(|stem| format!("{stem}-0-0"))),
        node_rank: told!(vars.job_completion_index).map(|index| earlier.saturating_add(index)),
        ..Description::default()
    }
}

/// Another pod under this one's Service. No variable has the subdomain, but `/etc/hosts` does.
fn peer(probe: &Probe, pod: Option<String>) -> Told<Address> {
    let own = first_label(probe.name);
    let names = [probe.name.to_owned()].into_iter().chain(probe.facts.aliases());
    let mut subdomains = names.filter_map(|name| {
        let subdomain = name.strip_prefix(own)?.strip_prefix('.')?;
        subdomain.split('.').next().map(String::from)
    });
    let host = pod.and_then(|pod| Some(format!("{pod}.{}", subdomains.next()?)));
    let origin = "this pod's name and its subdomain in /etc/hosts";
    Told::new(host.map(|host| Address { host, port: None }), origin)
}
