//! The table of known programs. A new one is a module here and a line in `ALL`.

mod accelerate;
mod deepspeed;
mod fabric;
pub mod mpi;
mod paddle;
mod torchrun;

use super::program::KnownProgram;

pub const ALL: &[KnownProgram] = &[
    torchrun::TORCHRUN,
    accelerate::ACCELERATE,
    deepspeed::DEEPSPEED,
    fabric::FABRIC,
    paddle::PADDLE,
    mpi::MPIRUN,
    mpi::HOROVODRUN,
];

/// Whether an executable of this name may be a known program.
pub fn is_program(name: &str) -> bool {
    let mut spellings = ALL.iter().flat_map(|known| known.executables);
    spellings.any(|spelling| spelling.split(' ').next() == Some(name))
}

/// Whether a process with this kernel name and command line is the daemon of a known program.
pub fn is_daemon(name: &str, argv: &[String]) -> bool {
    let is_run = |module: &str| argv.iter().take(4).any(|word| word == module);
    ALL.iter().any(|it| it.daemons.contains(&name) || it.daemon_module.is_some_and(is_run))
}
