//! Passes downloads from node to node, so that the store sends about one copy.
//!
//! The nodes that want a source stand in a line, which the leader keeps (`lines`). Each reads from
//! the node before it (`reader`), and the first from the store. A node keeps what has arrived on a
//! `shelf`, and fetches on behalf of a node that is ahead of it (`supply`). Any read may fall back on
//! a node further up, and in the end on the store (`suppliers`, `trial`).

mod door;
mod exchange;
mod fetch;
mod files;
mod hearing;
mod lines;
mod link;
mod memory;
mod messages;
mod pins;
mod reader;
mod sealed;
mod shared;
mod sharing;
mod shelf;
#[cfg(test)]
mod simulation;
mod spool;
mod stock;
mod suppliers;
mod supply;
mod tap;
mod trial;
mod wire;

pub use self::exchange::Route;
pub use self::files::Files;
pub use self::shared::Shared;
pub use self::sharing::{Sharing, SharingSetup};
pub use self::spool::spooled_bytes;
pub use self::tap::Tap;
