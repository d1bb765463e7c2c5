//! Reads the environment, `/proc`, `/sys`, cgroups and interfaces.

mod cgroup;
mod cpu;
mod devices;
mod facts;
mod identity;
pub mod inherited;
mod names;
mod nss;
mod ports;
mod programs;
pub mod shortages;
pub mod token;
pub mod usage;
pub mod vendor_tools;

pub use self::facts::{Facts, decode_lossy, interfaces, read_text};
pub use self::identity::{boot_id, root_identity};
pub use self::names::first_label;
pub use self::nss::use_builtin_lookups;
pub use self::ports::{claim_port, connections, listeners};
pub use self::programs::{DEFAULT_PATH, is_executable, programs_on};
