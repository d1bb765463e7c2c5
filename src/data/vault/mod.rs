//! The generations at a checkpoint's URL.

pub mod download;
mod handle;
mod history;
pub mod objects;
pub mod together;

pub use self::handle::{Found, Vault};
pub use self::history::{Begun, Upcoming};
