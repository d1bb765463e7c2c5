//! Programs that start ranks, such as torchrun and mpirun: how to find a call of one, and how to
//! fit that call to the job. `known` has the table of them.

mod call;
mod fit;
mod known;
mod options;
mod program;
mod scripts;
mod wrappers;

pub use self::call::Call;
pub use self::fit::{Place, Shape};
pub use self::known::{HOSTFILE, HYDRA_HOSTFILE, REMOTE_SHELL, is_daemon, is_program};
pub use self::scripts::{Hidden, hidden_in, program_and_script};
pub use self::wrappers::PythonCall;
