//! Reads and writes HDFS with no Java: over its own protocol, or over WebHDFS.

pub mod file_system;
mod glob;
mod is_file_closed;
pub mod namenodes;
pub mod open_files;
pub mod rpc;
pub mod sink;
pub mod source;
mod turns;
pub mod web;
mod web_entries;
