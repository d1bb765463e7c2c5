//! `--launcher leader`: the command runs on the leader alone, and `ssh HOST` reaches every worker.

use super::rules::{Launcher, StartedBy, ranks_of_each_node};
use crate::job::framework::Scope;
use crate::job::programs::Place;

pub const LAUNCHER: Launcher = Launcher {
    name: "leader",
    started_by: StartedBy::Command,
    needs_remote_shell: true,
    runs_once_a_node: false,
    processes: |layout, _| Vec::from_iter((layout.me.member.node_rank == 0).then_some(Scope::Job)),
    place_of_program: |layout, _| (Place::OnTheLeader, ranks_of_each_node(layout)),
    // The leader's command starts ranks here by `ssh`, and may not pass its variables on.
    scope_of_logins: |layout| (layout.me.member.node_rank > 0).then_some(Scope::Job),
    rank_variable: |_, _| None,
};
