//! Shares the node's downloads with the other nodes, for as long as one may need them.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::mpsc::UnboundedSender;

use super::step::{Node, Step};
use crate::base::outcome::Outcome;
use crate::data::{Route, SharingSetup};
use crate::gang::Report;
use crate::node::launcher::Launch;

/// Comes before any step prepares. `only_at` is the one address that the job's ports listen on.
pub fn begin(node: &Node, only_at: Option<IpAddr>, post: UnboundedSender<(usize, String)>) {
    let job = &node.job;
    let Some(gang) = &job.network.gang else { return };
    let chosen =
        job.facts.interfaces.iter().find(|it| job.network.interface.as_ref() == Some(&it.name));
    let address = chosen.and_then(|it| it.addresses.iter().copied().find(IpAddr::is_ipv4));
    let (me, leader) = (job.cluster.own_id(), job.cluster.hub);
    let reports = node.reports.clone();
    let sharing = node.data.share(SharingSetup {
        me,
        leader,
        name: node.spawner.label.clone(),
        is_on: gang.shares_downloads,
        expects_latecomers: job.may_restart(),
        needs_other_nodes: job.cluster.elastic.is_none_or(|size| size.min > 1),
        only_at,
        address: address.filter(|_| only_at.is_none()),
        // Nobody listens once the node is leaving.
        fail: Arc::new(move |why| drop(reports.send(Report::Failed(why.into())))),
        post,
    });
    if me == leader {
        let here = Ipv4Addr::LOCALHOST.into();
        sharing.admitted(Route { own: here, leader: here });
    }
}

pub struct LetGoOfDownloads;

#[async_trait(?Send)]
impl Step for LetGoOfDownloads {
    async fn before_attempt(&self, node: &Node, _: &mut Launch) -> Outcome {
        node.data.sharing().inspect(|sharing| sharing.attempt_begins());
        Ok(())
    }

    async fn finish(&self, node: &Node, _: bool) -> Outcome {
        node.data.sharing().inspect(|sharing| sharing.close());
        Ok(())
    }
}
