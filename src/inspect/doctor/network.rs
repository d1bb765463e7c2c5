//! Interfaces, names and the control port. Only look-ups leave the machine.

use std::net::IpAddr;
use std::time::Duration;

use futures::stream::{self, StreamExt};

use super::{Findings, Verdict};
use crate::gang;
use crate::job::plan::Job;

const LOOK_UP_DEADLINE: Duration = Duration::from_secs(10);
const LOOK_UPS_AT_ONCE: usize = 64;

pub async fn check(job: &Job, found: &mut Findings) {
    interfaces(job, found);

    let own = &job.facts.hostname;
    match resolve(own).await {
        Some(address) => found.ok("own name", format!("`{own}` is {address}")),
        None => found.add(
            Verdict::Warning,
            "own name",
            format!("`{own}` does not resolve, and some frameworks look it up"),
            "add it to /etc/hosts: `docker run --add-host`, or `hostAliases` in the pod",
        ),
    }

    let Some(gang) = &job.gang else { return };
    let peers = job.cluster.members.iter().filter_map(|member| member.host.as_deref());
    let look_ups = stream::iter(peers).map(async |host| (host, resolve(host).await));
    let answers: Vec<_> = look_ups.buffered(LOOK_UPS_AT_ONCE).collect().await;
    let unknown: Vec<_> =
        answers.iter().filter(|(_, address)| address.is_none()).map(|(host, _)| *host).collect();
    match unknown.is_empty() {
        true => found.ok("peer names", format!("all {} listed hosts resolve", answers.len())),
        false => found.add(
            Verdict::Warning,
            "peer names",
            format!("no address for {}", unknown.join(", ")),
            "a name appears only once its node runs; in Kubernetes it needs a headless Service with \
             `publishNotReadyAddresses: true`",
        ),
    }

    if job.cluster.me == job.cluster.hub {
        match gang::listen(gang::loopback_of(job.me().host.as_deref()), gang.port) {
            Ok(_) => found.ok("control port", format!("{} is free", gang.port)),
            Err(error) => found.add(
                Verdict::Warning,
                "control port",
                format!("cannot listen on {}: {error}", gang.port),
                "unless this job is already running, choose another with --gang-port",
            ),
        }
    }
}

fn interfaces(job: &Job, found: &mut Findings) {
    let routable = |address: &&IpAddr| match address {
        IpAddr::V4(address) => !address.is_loopback(),
        IpAddr::V6(address) => !address.is_loopback() && !address.is_unicast_link_local(),
    };
    let listed: Vec<_> = (job.facts.interfaces.iter())
        .filter_map(|interface| {
            let (name, address) = (&interface.name, interface.addresses.iter().find(routable)?);
            let rdma = job.facts.rdma_port(name).map(|_| ", RDMA").unwrap_or_default();
            Some(format!("{name} ({address}{rdma})"))
        })
        .collect();
    let spans_machines =
        job.gang.is_some() && gang::loopback_of(job.me().host.as_deref()).is_none();
    match &job.interface {
        Some(chosen) if job.facts.interface(chosen).is_none() => found.add(
            Verdict::problem_if(spans_machines),
            "interfaces",
            format!("there is no `{chosen}`; there is {}", listed.join(", ")),
            "name one of these with --interface",
        ),
        _ if listed.is_empty() => found.add(
            Verdict::problem_if(spans_machines),
            "interfaces",
            "only loopback has an address, so no other node can be reached",
            "attach the container to a network",
        ),
        _ => found.ok("interfaces", listed.join(", ")),
    }
}

async fn resolve(host: &str) -> Option<IpAddr> {
    Some(tokio::time::timeout(LOOK_UP_DEADLINE, gang::resolve(host, 0)).await.ok()??.first()?.ip())
}
