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

pub trait Rules: Sync {
    fn ranks_started_by(&self) -> StartedBy;

    /// The copies of the command that a training node runs. `mpi_ranks` is the total that the
    /// user gave mpirun.
    fn processes(&self, layout: &Layout, mpi_ranks: Option<u32>) -> Vec<Scope>;

    /// Where a program such as torchrun runs if the command calls it, and how many ranks it
    /// should start on each node. `could_run` is how many this node has room for.
    fn place_of_program(&self, layout: &Layout, could_run: u32) -> (Place, Vec<u32>);

    /// Whether the leader runs commands on the other nodes.
    fn needs_remote_shell(&self) -> bool {
        false
    }

    /// The scope whose variables a remote command gets on this training node, besides the node's.
    fn scope_of_logins(&self, _layout: &Layout) -> Option<Scope> {
        None
    }

    /// The value of a variable that the launcher itself gives to a rank, so that no plan lists it.
    fn rank_variable(&self, _name: &str, _at: Placement) -> Option<u32> {
        None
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
