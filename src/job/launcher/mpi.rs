//! `--launcher mpi`: the leader runs mpirun, and the workers wait.

use super::rules::{Rules, StartedBy, each_rank};
use crate::base::cluster::Placement;
use crate::job::framework::{Layout, Scope};
use crate::job::programs::Place;

pub struct Mpi;

impl Rules for Mpi {
    fn ranks_started_by(&self) -> StartedBy {
        StartedBy::Mpirun
    }

    fn processes(&self, layout: &Layout, mpi_ranks: Option<u32>) -> Vec<Scope> {
        each_rank(layout, mpi_ranks.unwrap_or(layout.first.world_size))
    }

    fn place_of_program(&self, layout: &Layout, could_run: u32) -> (Place, Vec<u32>) {
        (Place::AsEachRank, vec![could_run; layout.num_nodes as usize])
    }

    fn needs_remote_shell(&self) -> bool {
        true
    }

    fn rank_variable(&self, name: &str, at: Placement) -> Option<u32> {
        match name {
            "OMPI_COMM_WORLD_RANK" | "PMI_RANK" => Some(at.rank),
            "OMPI_COMM_WORLD_SIZE" | "PMI_SIZE" => Some(at.world_size),
            "OMPI_COMM_WORLD_LOCAL_RANK" | "MPI_LOCALRANKID" => Some(at.local_rank),
            "OMPI_COMM_WORLD_LOCAL_SIZE" | "MPI_LOCALNRANKS" => Some(at.local_size),
            _ => None,
        }
    }
}
