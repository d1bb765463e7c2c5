//! Running a command on another node: through its sshd, or through the control channel.

mod agent;
mod directory;
mod keys;
pub mod session;
mod sshd;

pub use self::agent::run as run_agent;
pub use self::directory::Directory;
pub use self::keys::Keys;
pub use self::sshd::{Sshd, run_login};
