//! Loopback among real hosts: it names one node only to that node itself.

use super::{Assembly, Node};
use crate::base::cluster::is_local_host;
use crate::base::error::Error;
use crate::base::sourced::Origin;

impl Assembly<'_> {
    /// Leaves it to the join to say where such nodes are. The hub has to be found without one.
    pub(super) fn unlist_loopback(
        &mut self,
        nodes: &mut [Node],
        hub: usize,
        me: usize,
        list: &Origin,
    ) {
        let mut hosts = nodes.iter().filter_map(|node| node.task.host.as_deref());
        let Some(other) = hosts.find(|host| !is_local_host(host)) else { return };
        if let Some(host) = nodes[hub].task.host.as_deref().filter(|host| is_local_host(host))
            // A platform may tell only the leader to use loopback, but all get the user's list.
            && (hub != me || self.settings.hosts.is_some())
        {
            let message =
                format!("{list} puts the leader at `{host}`, where `{other}` cannot reach it");
            let hint = "name it as the other nodes know it, in the list or with --leader";
            self.problems.push(Error::settings(message).hint(hint));
        }
        for (_, node) in nodes.iter_mut().enumerate().filter(|(place, _)| *place != hub) {
            node.task.host.take_if(|host| is_local_host(host));
        }
    }
}
