//! Variables that follow from the machine: its network, its CPUs and its proxies.

use std::net::IpAddr;

use super::job::Job;
use crate::base::sourced::Vars;
use crate::job::framework::{Framework, Layout, Out};
use crate::os::host::Facts;

/// The kernel refuses any one variable over 128 KiB.
const MAX_PROXY_EXCEPTIONS: usize = 64 << 10;

/// Those to add to `node_env`.
pub fn vars(job: &Job, interface: Option<&str>, layout: &Layout, node_env: &Vars) -> Vars {
    let (mut vars, given) = (Vars::new(), &|name: &str| job.given(node_env, name));
    if let Some(interface) = interface {
        let origin = &format!("interface {interface}");
        network(&job.facts, interface, &mut Out { vars: &mut vars, origin, given });
    }
    // Paddle runs model replicas instead of threads, and warns at more than one.
    if !job.uses(Framework::Paddle) {
        let out = &mut Out { vars: &mut vars, origin: "a fair share of the CPUs", given };
        let granted = job.tuning.cpus.map(|cpus| cpus / job.ranks.count.max(1));
        threads(&job.facts, granted, layout.neighbours(), out);
    }
    if job.cluster.members.len() > 1 {
        proxy_exceptions(layout, &mut Out { vars: &mut vars, origin: "the peers", given });
    }
    vars.retain(|name, set| node_env.get(name).is_none_or(|node| node.value != set.value));
    vars
}

/// Points NCCL, Gloo and UCX at the interface that reaches the peers.
fn network(facts: &Facts, interface: &str, out: &mut Out) {
    // NCCL reads names as prefixes, so `eth1` would take in `eth10` too.
    let is_prefix =
        facts.interfaces.iter().any(|i| i.name != interface && i.name.starts_with(interface));
    let exactly = if is_prefix { "=" } else { "" };
    out.offer("NCCL_SOCKET_IFNAME", format_args!("{exactly}{interface}"));
    out.offer("GLOO_SOCKET_IFNAME", interface);
    out.offer("TP_SOCKET_IFNAME", interface);
    let addresses = facts.interface(interface).map_or(&[][..], |interface| &interface.addresses);
    if !addresses.is_empty() && addresses.iter().all(IpAddr::is_ipv6) {
        out.offer("NCCL_SOCKET_FAMILY", "AF_INET6");
    }
    let adapters = facts.rdma_devices().len();
    match facts.rdma_port(interface) {
        Some(rdma) => {
            // Of several adapters, UCX gives each rank the nearest, and stripes large messages.
            if adapters <= 1 {
                out.offer("UCX_NET_DEVICES", format_args!("{}:{}", rdma.device, rdma.port));
            }
            out.offer("RDMA_DEVICE", rdma.device);
            out.offer("RDMA_DEVICE_PORT", rdma.port);
        }
        // Naming a plain interface would keep UCX off the RDMA adapters that the node does have.
        None if adapters == 0 => out.offer("UCX_NET_DEVICES", interface),
        None => {}
    }
}

/// Left alone, every process starts a thread for each core it sees, whatever the quota.
fn threads(facts: &Facts, granted: Option<u32>, processes: u32, out: &mut Out) {
    let fair =
        granted.map_or_else(|| facts.cpus() / processes, |cpus| cpus.min(facts.cpus())).max(1);
    if processes > 1 || fair < facts.visible_cpus() {
        out.offer("OMP_NUM_THREADS", fair);
    }
}

/// gRPC, and so TensorFlow and JAX, would send the traffic between nodes through a proxy.
fn proxy_exceptions(layout: &Layout, out: &mut Out) {
    let proxies = ["http_proxy", "https_proxy", "grpc_proxy", "HTTP_PROXY", "HTTPS_PROXY"];
    if proxies.iter().all(|name| (out.given)(name).is_none()) {
        return;
    }
    let mut peers = indexmap::IndexSet::new();
    let mut length = 0;
    let hosts = layout.tasks.iter().flat_map(|task| [task.host().map(String::from), task.ip()]);
    for host in hosts.flatten() {
        let more = host.len() + 1;
        if length < MAX_PROXY_EXCEPTIONS && peers.insert(host) {
            length += more;
        }
    }
    let peers = Vec::from_iter(peers).join(",");
    let either = (out.given)("no_proxy").or_else(|| (out.given)("NO_PROXY"));
    let for_grpc = (out.given)("no_grpc_proxy").map(|_| "no_grpc_proxy");
    for name in ["no_proxy", "NO_PROXY"].into_iter().chain(for_grpc) {
        match (out.given)(name).or(either.clone()) {
            Some(all) if all == "*" => {}
            Some(listed) => out.set(name, format_args!("{listed},{peers}")),
            None => out.set(name, &peers),
        }
    }
}
