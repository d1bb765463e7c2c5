//! The table of known programs.

pub use self::mpi::{HOSTFILE, HYDRA_HOSTFILE, REMOTE_SHELL};
use super::program::KnownProgram;

/// Declares each module, and lists the programs in it.
macro_rules! known {
    ($($module:ident => $($program:ident)+,)*) => {
        $(mod $module;)*
        pub const ALL: &[KnownProgram] = &[$($($module::$program,)+)*];
    };
}

known! {
    torchrun => TORCHRUN,
    accelerate => ACCELERATE,
    deepspeed => DEEPSPEED,
    fabric => FABRIC,
    paddle => PADDLE,
    mpi => MPIRUN HOROVODRUN,
}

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
