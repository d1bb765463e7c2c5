//! `--launcher node`: the command, such as torchrun, runs once a node and starts the ranks itself.

use super::rules::{Launcher, StartedBy, ranks_of_each_node};
use crate::job::framework::Scope;
use crate::job::programs::Place;

pub const LAUNCHER: Launcher = Launcher {
    name: "node",
    started_by: StartedBy::Command,
    needs_remote_shell: false,
    runs_once_a_node: true,
    processes: |_, _| vec![Scope::Node],
    place_of_program: |layout, _| (Place::OnEachNode, ranks_of_each_node(layout)),
    scope_of_logins: |_| None,
    rank_variable: |_, _| None,
};
