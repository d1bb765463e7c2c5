//! What a node does before, between and after its attempts.

pub mod setup;
