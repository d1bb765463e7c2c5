//! The examples for Slurm and Kubernetes, against a real Slurm and a real API server.

#[path = "../support/mod.rs"]
mod support;

mod kubernetes;
mod slurm;
