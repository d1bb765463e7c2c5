//! `--launcher node`: the command, such as torchrun, runs once a node and starts the ranks itself.

use super::rules::{Rules, StartedBy, ranks_of_each_node};
use crate::job::framework::{Layout, Scope};
use crate::job::programs::Place;

pub struct Node;

impl Rules for Node {
    fn ranks_started_by(&self) -> StartedBy {
        StartedBy::Command
    }

    fn processes(&self, _: &Layout, _: Option<u32>) -> Vec<Scope> {
        vec![Scope::Node]
    }

    fn place_of_program(&self, layout: &Layout, _: u32) -> (Place, Vec<u32>) {
        (Place::OnEachNode, ranks_of_each_node(layout))
    }
}
