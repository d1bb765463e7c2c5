//! Signs that the job is not the one that the user has in mind.

use super::inherited::names_wrong_leader;
use super::inputs::Inputs;
use crate::base::cluster::Role;
use crate::job::launcher::{Launcher, StartedBy};

pub fn check_launcher_pod(inputs: &mut Inputs, launcher: Launcher) {
    let is_outside = inputs.me().role == Role::Controller && !inputs.me().joins;
    if is_outside && inputs.platform.managed && launcher.needs_remote_shell {
        let problem = "this pod is the launcher of a platform's own MPI job, whose workers do not run trainit";
        let hint = "run mpirun as the command, or use a job without the platform's MPI support";
        inputs.problems.advise(problem, hint);
    }
}

pub fn check_membership(inputs: &mut Inputs) {
    let Inputs { settings, local, .. } = *inputs;
    let me = inputs.me();
    if let Some(asked) = settings.role.as_ref().filter(|_| !me.joins && me.host.is_none()) {
        let role = asked.value;
        let advice = format!("list it in --hosts as {role}=HOST on every node");
        inputs.warnings.push(format!("the job lists no {role}, so this one runs alone; {advice}"));
    }

    if let Some(host) = me.host.as_ref().filter(|&host| local.is_assumed && host != "localhost") {
        let advice = "separate hosts by commas alone, and read a file as --hosts \"$(cat FILE)\"";
        if std::path::Path::new(host).is_file() {
            let problem =
                format!("`{host}` is a file, and as a host it would leave this node alone");
            return inputs.problems.advise(problem, advice);
        }
        inputs.warnings.push(format!(
            "the only host is `{host}`, which is not known as this node, so it runs alone; {advice}"
        ));
    }
}

/// For a job of several ranks, of which this node has `procs`.
pub fn check_inherited(inputs: &mut Inputs, procs: u32, launcher: Launcher) {
    let Inputs { settings, facts, platform, local, .. } = *inputs;
    let cluster = &local.cluster;
    if cluster.members.len() == 1 {
        let above = |(name, most): (&'static str, u32)| {
            Some((name, facts.var(name)?.parse().ok().filter(|&value: &u32| value > most)?))
        };
        let signs = [("WORLD_SIZE", procs), ("NODE_RANK", 0), ("PET_NODE_RANK", 0)];
        let sign = signs.into_iter().find_map(above);
        if let Some((name, value)) = sign.filter(|_| settings.nnodes.is_none()) {
            let advice = "to join a larger job, set MASTER_ADDR and RANK too, or pass --leader, --nnodes and --node-rank";
            let problem = format!("{name} is {value}, but this node runs alone");
            // A launcher, or a script that is the node's only process, may join the rest itself.
            if procs > 1 && launcher.is(StartedBy::Trainit) {
                let hint = format!("{advice}; to run alone, pass --nnodes 1");
                return inputs.problems.advise(problem, hint);
            }
            inputs.warnings.push(format!("{problem}; {advice}"));
        }
    } else if settings.hosts.is_some()
        && platform.leader.value.is_none()
        && let Some((inherited, first)) =
            facts.var("MASTER_ADDR").zip(cluster.members[0].host.as_deref())
        && inherited != first
        && !names_wrong_leader(inherited, settings, cluster)
    {
        inputs.warnings.push(format!(
            "MASTER_ADDR stays `{inherited}`, though `{first}` leads; unset it, or pass --leader"
        ));
    }
}
