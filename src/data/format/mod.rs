//! Tells kinds of archive and compression apart, by name and by content.

pub mod codec;
pub mod encoding;
pub mod endings;
pub mod foreign;
mod lz4;
pub mod sniff;
pub mod tar_header;
mod trailer;
