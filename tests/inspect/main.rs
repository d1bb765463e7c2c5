//! `trainit doctor`, `status` and `report`.

#[path = "../support/mod.rs"]
mod support;

mod checkpoint;
mod doctor;
mod in_containers;
mod metrics;
mod released;
mod report;
mod status;
