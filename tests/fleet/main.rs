//! `trainit fleet` against containers with real sshd, and the setup steps and monitoring it uses.

#[path = "../support/mod.rs"]
mod support;

mod examples;
mod faults;
mod monitoring;
mod offline;
mod runs;
mod safekeeping;
mod setup;
mod site;
