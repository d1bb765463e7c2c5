//! `trainit doctor`, `status` and `report`.

#[path = "../support/mod.rs"]
mod support;

mod doctor;
mod report;
mod status;
