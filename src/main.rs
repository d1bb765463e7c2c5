//! The entrypoint of a distributed training container.
#![allow(dead_code)]

mod cluster;
mod data;
mod error;
mod host;
mod local;
mod outcome;
mod plan;
mod secret;
mod setup;
mod supervise;

fn main() {}
