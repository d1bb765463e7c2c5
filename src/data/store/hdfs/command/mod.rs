//! Reads and writes through the image's `hadoop` command.

mod pool;
pub mod program;
pub mod sink;
pub mod source;
mod writing;
