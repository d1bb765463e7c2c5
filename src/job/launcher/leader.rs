//! `--launcher leader`: the command runs on the leader alone, and `ssh HOST` reaches every worker.

use super::rules::{Rules, StartedBy, ranks_of_each_node};
use crate::job::framework::{Layout, Scope};
use crate::job::programs::Place;

pub struct Leader;

impl Rules for Leader {
    fn ranks_started_by(&self) -> StartedBy {
        StartedBy::Command
    }

    fn processes(&self, layout: &Layout, _: Option<u32>) -> Vec<Scope> {
        Vec::from_iter((layout.me.member.node_rank == 0).then_some(Scope::Job))
    }

    fn place_of_program(&self, layout: &Layout, _: u32) -> (Place, Vec<u32>) {
        (Place::OnTheLeader, ranks_of_each_node(layout))
    }

    fn needs_remote_shell(&self) -> bool {
        true
    }

    /// The leader's command starts ranks here by `ssh`, and may not pass its variables on.
    fn scope_of_logins(&self, layout: &Layout) -> Option<Scope> {
        (layout.me.member.node_rank > 0).then_some(Scope::Job)
    }
}
