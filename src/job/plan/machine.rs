//! Variables that follow from the machine: its network, its CPUs and its proxies.

use std::net::IpAddr;

use crate::job::framework::{Layout, Out};
use crate::os::host::Facts;

/// The kernel refuses any one variable over 128 KiB.
const MAX_PROXY_EXCEPTIONS: usize = 64 << 10;

/// Points NCCL, Gloo and UCX at the interface that reaches the peers.
pub fn network(facts: &Facts, interface: &str, out: &mut Out) {
    // NCCL reads names as prefixes, so `eth1` would take in `eth10` too.
    let is_prefix =
        facts.interfaces.iter().any(|i| i.name != interface && i.name.starts_with(interface));
    out.offer(
        "NCCL_SOCKET_IFNAME",
        format_args!("{}{interface}", if is_prefix { "=" } else { "" }),
    );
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
pub fn threads(facts: &Facts, granted: Option<u32>, processes: u32, out: &mut Out) {
    let fair =
        granted.map_or_else(|| facts.cpus() / processes, |cpus| cpus.min(facts.cpus())).max(1);
    if processes > 1 || fair < facts.visible_cpus() {
        out.offer("OMP_NUM_THREADS", fair);
    }
}

/// gRPC, and so TensorFlow and JAX, would send the traffic between nodes through a proxy.
pub fn proxy_exceptions(layout: &Layout, out: &mut Out) {
    let proxies = ["http_proxy", "https_proxy", "grpc_proxy", "HTTP_PROXY", "HTTPS_PROXY"];
    if proxies.iter().all(|name| (out.given)(name).is_none()) {
        return;
    }
    let mut peers = indexmap::IndexSet::new();
    let mut length = 0;
    for host in
        layout.tasks.iter().flat_map(|task| [task.host().map(String::from), task.ip()]).flatten()
    {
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
