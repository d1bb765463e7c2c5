//! Starts an attempt's processes on this node, as the job's launcher asks.

mod attempt;
mod helpers;
mod launch;
mod mpirun;
mod remote;
mod rendezvous;
pub mod stand_in;
mod tools;
mod workload;

pub use self::attempt::Event;
pub use self::launch::Launch;
pub use self::mpirun::BETTER_CAUSE_WAIT;
pub use self::tools::{Tools, try_sshd};
pub use self::workload::Workload;
