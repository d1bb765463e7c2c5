//! Whole jobs in real containers.

#[path = "../support/mod.rs"]
mod support;

#[macro_use]
mod job;

mod demos;
mod downloads;
mod elastic;
mod faults;
mod getting_started;
mod images;
mod mpi;
mod pid1;
mod reports;
mod restarts;
mod rig;
mod training;
