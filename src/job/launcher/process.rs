//! `--launcher process`: each node starts its own ranks, as torchrun would.

use super::rules::{Rules, StartedBy, each_rank};
use crate::job::framework::{Layout, Scope};
use crate::job::programs::Place;

pub struct Process;

impl Rules for Process {
    fn ranks_started_by(&self) -> StartedBy {
        StartedBy::Trainit
    }

    fn processes(&self, layout: &Layout, _: Option<u32>) -> Vec<Scope> {
        each_rank(layout, layout.first.world_size)
    }

    fn place_of_program(&self, layout: &Layout, could_run: u32) -> (Place, Vec<u32>) {
        let (place, ranks) = match layout.first.local_size {
            // As a node's only process, the command can start the node's ranks itself.
            ..=1 => (Place::OnEachNode, could_run),
            ranks => (Place::AsEachRank, ranks),
        };
        (place, vec![ranks; layout.num_nodes as usize])
    }
}
