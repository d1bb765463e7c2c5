//! Signs that the job is not the one that the user has in mind.

use super::Deciding;
use super::inherited::names_wrong_leader;
use crate::base::cluster::Cluster;
use crate::base::error::Error;
use crate::job::platform::Site;

impl Deciding<'_> {
    pub(super) fn warn_of_other_clusters(&mut self, site: &Site, managed: bool) {
        let Self { settings, said, .. } = *self;
        let me = &site.cluster.members[site.cluster.me];
        if said.elastic && !managed && settings.nnodes.is_none() {
            let advice =
                "the job is elastic, but trainit waits for its largest size; pass --nnodes";
            self.warnings.push(format!("{advice}, or run torchrun as the command"));
        }

        if let Some(asked) = settings.role.as_ref().filter(|_| !me.joins && me.host.is_none()) {
            let role = asked.value;
            let advice = format!("list it in --hosts as {role}=HOST on every node");
            self.warnings
                .push(format!("the job lists no {role}, so this one runs alone; {advice}"));
        }

        if let Some(host) = me.host.as_ref().filter(|&host| site.is_assumed && host != "localhost")
        {
            let advice =
                "separate hosts by commas alone, and read a file as --hosts \"$(cat FILE)\"";
            if std::path::Path::new(host).is_file() {
                let problem =
                    format!("`{host}` is a file, and as a host it would leave this node alone");
                return self.problems.push(Error::settings(problem).hint(advice));
            }
            self.warnings.push(format!("the only host is `{host}`, which is not known as this node, so it runs alone; {advice}"));
        }
    }

    /// For a job of several ranks, of which this node has `procs`.
    pub(super) fn warn_of_inherited_clusters(
        &mut self,
        cluster: &Cluster,
        procs: u32,
        starts_ranks: bool,
    ) {
        let Self { settings, facts, said, .. } = *self;
        if cluster.members.len() == 1 {
            let above = |(name, most): (&'static str, u32)| {
                facts
                    .var(name)?
                    .parse()
                    .ok()
                    .filter(|&value: &u32| value > most)
                    .map(|value| (name, value))
            };
            let signs = [("WORLD_SIZE", procs), ("NODE_RANK", 0), ("PET_NODE_RANK", 0)];
            let sign = signs.into_iter().find_map(above);
            if let Some((name, value)) = sign.filter(|_| settings.nnodes.is_none()) {
                let advice = "to join a larger job, set MASTER_ADDR and RANK too, or pass --leader, --nnodes and --node-rank";
                let problem = format!("{name} is {value}, but this node runs alone");
                // A launcher, or a script that is the node's only process, may join the rest itself.
                if procs > 1 && starts_ranks {
                    let hint = format!("{advice}; to run alone, pass --nnodes 1");
                    return self.problems.push(Error::settings(problem).hint(hint));
                }
                self.warnings.push(format!("{problem}; {advice}"));
            }
        } else if settings.hosts.is_some()
            && said.leader.value.is_none()
            && let Some((inherited, first)) =
                facts.var("MASTER_ADDR").zip(cluster.members[0].host.as_deref())
            && inherited != first
            && !names_wrong_leader(inherited, settings, cluster)
        {
            self.warnings.push(format!("MASTER_ADDR stays `{inherited}`, though `{first}` leads; unset it, or pass --leader"));
        }
    }
}
