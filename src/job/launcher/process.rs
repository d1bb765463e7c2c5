//! `--launcher process`: each node starts its own ranks, as torchrun would.

use super::rules::{Launcher, StartedBy, each_rank};
use crate::job::programs::Place;

pub const LAUNCHER: Launcher = Launcher {
    name: "process",
    started_by: StartedBy::Trainit,
    needs_remote_shell: false,
    runs_once_a_node: false,
    processes: |layout, _| each_rank(layout, layout.first.world_size),
    place_of_program: |layout, could_run| match layout.first.local_size {
        // As a node's only process, the command can start the node's ranks itself.
        ..=1 => (Place::OnEachNode, vec![could_run; layout.num_nodes as usize]),
        ranks => (Place::AsEachRank, vec![ranks; layout.num_nodes as usize]),
    },
    scope_of_logins: |_| None,
    rank_variable: |_, _| None,
};
