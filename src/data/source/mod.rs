//! Lists a source, and reads its objects.

mod checkpoint;
mod checks;
pub mod input;
mod listing;
mod markers;
pub mod parts;
mod shards;

pub use self::checkpoint::wrong_checksum;
pub use self::listing::{Item, Source};
