//! The generations at a checkpoint's URL.

pub mod download;
pub mod objects;
