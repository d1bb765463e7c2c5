//! What a launcher decides.

use crate::base::cluster::Placement;
use crate::job::framework::{Layout, Scope};
use crate::job::programs::Place;

/// Who decides when and where a rank starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StartedBy {
    Trainit,
    /// The user's command, which runs once for a node or once for the job.
    Command,
    /// An mpirun that trainit runs on the leader.
    Mpirun,
}

#[derive(Debug, Clone, Copy)]
pub struct Launcher {
    /// Its word in `--launcher`.
    pub name: &'static str,
    pub(super) started_by: StartedBy,
    /// Whether the leader runs commands on the other nodes.
    pub needs_remote_shell: bool,
    /// Whether the command runs on every node, and starts the ranks of that node alone.
    pub runs_once_a_node: bool,
    /// The copies of the command that a training node runs.
    pub processes: fn(&Layout, mpi_ranks: Option<u32>) -> Vec<Scope>,
    /// Where a program such as torchrun runs if the command calls it, and how many ranks it
    /// should start on each node. `could_run` is how many this node has room for.
    pub place_of_program: fn(&Layout, could_run: u32) -> (Place, Vec<u32>),
    /// The scope whose variables a remote command gets on this training node, besides the node's.
    pub scope_of_logins: fn(&Layout) -> Option<Scope>,
    /// The value of a variable that the launcher itself gives to a rank, so that no plan lists it.
    pub rank_variable: fn(&str, Placement) -> Option<u32>,
}

impl Launcher {
    pub fn is(self, started_by: StartedBy) -> bool {
        self.started_by == started_by
    }
}

/// This node's ranks, in a job whose first `world_size` slots are filled.
pub fn each_rank(layout: &Layout, world_size: u32) -> Vec<Scope> {
    let first = layout.first;
    let here = layout.me.procs.min(world_size.saturating_sub(first.rank));
    let local_size = first.local_size - (layout.me.procs - here);
    let place = |offset| {
        let (rank, local_rank) = (first.rank + offset, first.local_rank + offset);
        Scope::Rank(Placement { rank, world_size, local_rank, local_size })
    };
    (0..here).map(place).collect()
}

pub fn ranks_of_each_node(layout: &Layout) -> Vec<u32> {
    layout.trainers().map(|task| task.peer.procs).collect()
}
