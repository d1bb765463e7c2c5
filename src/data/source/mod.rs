//! Lists a source, and reads its objects.

pub mod input;
mod listing;
mod markers;
pub mod parts;
mod shards;

pub use self::listing::{Item, Source};
