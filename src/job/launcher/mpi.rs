//! `--launcher mpi`: the leader runs mpirun, and the workers wait.

use super::rules::{Launcher, StartedBy, each_rank};
use crate::job::programs::Place;

pub const LAUNCHER: Launcher = Launcher {
    name: "mpi",
    started_by: StartedBy::Mpirun,
    needs_remote_shell: true,
    runs_once_a_node: false,
    processes: |layout, mpi_ranks| each_rank(layout, mpi_ranks.unwrap_or(layout.first.world_size)),
    place_of_program: |layout, ranks| (Place::AsEachRank, vec![ranks; layout.num_nodes as usize]),
    scope_of_logins: |_| None,
    rank_variable: |name, at| match name {
        "OMPI_COMM_WORLD_RANK" | "PMI_RANK" => Some(at.rank),
        "OMPI_COMM_WORLD_SIZE" | "PMI_SIZE" => Some(at.world_size),
        "OMPI_COMM_WORLD_LOCAL_RANK" | "MPI_LOCALRANKID" => Some(at.local_rank),
        "OMPI_COMM_WORLD_LOCAL_SIZE" | "MPI_LOCALNRANKS" => Some(at.local_size),
        _ => None,
    },
};
