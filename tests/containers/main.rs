//! Whole jobs in real containers.

#[path = "../support/mod.rs"]
mod support;

mod rig;
