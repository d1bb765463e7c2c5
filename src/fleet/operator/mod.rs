//! The operator's side of the fleet: the job, its hosts, and the steps that commands share.

pub mod build;
pub mod collect;
pub mod host_plan;
pub mod hosts;
pub mod job;
pub mod lookup;
pub mod provision;
pub mod scripts;
pub mod verdict;
pub mod watch;
