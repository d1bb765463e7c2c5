//! Reads and writes HDFS over its own protocol.

pub mod namenodes;
pub mod open_files;
pub mod sink;
pub mod source;
