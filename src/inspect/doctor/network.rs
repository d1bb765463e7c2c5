//! Interfaces, names and the control port. Only look-ups leave the machine.

use std::net::IpAddr;
use std::time::Duration;

use futures::stream::{self, StreamExt};

use super::findings::{Findings, Verdict};
use crate::gang;
use crate::job::plan::Job;

const LOOK_UP_DEADLINE: Duration = Duration::from_secs(10);
const LOOK_UPS_AT_ONCE: usize = 64;
const NAME_REMEDY: &str = "a name appears only once its node runs; in Kubernetes it needs a \
    headless Service with `publishNotReadyAddresses: true`";

pub async fn check(job: &Job, found: &mut Findings) {
    interfaces(job, found);

    let own = &job.facts.hostname;
    match resolve(own).await {
        Some(address) => found.ok("own name", format!("`{own}` is {address}")),
        None => {
            let detail = format!("`{own}` does not resolve, and some frameworks look it up");
            let remedy =
                "add it to /etc/hosts: `docker run --add-host`, or `hostAliases` in the pod";
            found.warn("own name", detail, remedy);
        }
    }

    let Some(port) = job.gang_port() else { return };
    let peers = job.cluster.members.iter().filter_map(|member| member.host.as_deref());
    let look_ups = stream::iter(peers).map(async |host| (host, resolve(host).await));
    let answers: Vec<_> = look_ups.buffered(LOOK_UPS_AT_ONCE).collect().await;
    let unknown: Vec<_> =
        answers.iter().filter(|(_, address)| address.is_none()).map(|(host, _)| *host).collect();
    match unknown.is_empty() {
        true => found.ok("peer names", format!("all {} listed hosts resolve", answers.len())),
        false => {
            found.warn("peer names", format!("no address for {}", unknown.join(", ")), NAME_REMEDY)
        }
    }

    if job.cluster.me == job.cluster.hub {
        match gang::listen(gang::loopback_of(job.me().host.as_deref()), port) {
            Ok(_) => found.ok("control port", format!("{port} is free")),
            Err(error) => {
                let remedy = "unless this job is already running, choose another with --gang-port";
                found.warn("control port", format!("cannot listen on {port}: {error}"), remedy);
            }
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
    let spans_machines = job.has_gang() && gang::loopback_of(job.me().host.as_deref()).is_none();
    let (detail, remedy) = match (&job.network.interface, listed.join(", ")) {
        (Some(chosen), listed) if job.facts.interface(chosen).is_none() => (
            format!("there is no `{chosen}`; there is {listed}"),
            "name one of these with --interface",
        ),
        (_, listed) if listed.is_empty() => {
            let detail = "only loopback has an address, so no other node can be reached";
            (detail.into(), "attach the container to a network")
        }
        (_, listed) => return found.ok("interfaces", listed),
    };
    found.add(Verdict::problem_if(spans_machines), "interfaces", detail, remedy);
}

async fn resolve(host: &str) -> Option<IpAddr> {
    Some(tokio::time::timeout(LOOK_UP_DEADLINE, gang::resolve(host, 0)).await.ok()??.first()?.ip())
}
