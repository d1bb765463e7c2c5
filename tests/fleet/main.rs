//! `trainit fleet` against containers with real sshd, and the setup steps and monitoring it uses.

#[path = "../support/mod.rs"]
mod support;

mod checkpoint;
mod examples;
mod faults;
mod leftovers;
mod monitoring;
mod offline;
mod projects;
mod released;
mod runs;
mod safekeeping;
mod secrets;
mod setup;
mod site;
mod variables;
