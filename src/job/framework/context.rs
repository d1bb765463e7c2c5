//! What a framework's module works from, and where it puts its variables.

use std::fmt::Display;
use std::path::Path;

use super::layout::{Layout, Task};
use crate::base::cluster::Placement;
use crate::base::sourced::{Sourced, Vars};

/// What kind of process the variables are for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Rank(Placement),
    /// A command that starts this node's ranks.
    Node,
    /// A command that starts every node's ranks, and may pass its variables on to them all.
    Job,
    /// A server, controller or evaluator.
    Service,
}

/// The value that a variable would have if trainit left it alone.
type Given<'a> = &'a dyn Fn(&str) -> Option<String>;

pub struct Context<'a> {
    pub layout: &'a Layout<'a>,
    pub scope: Scope,
    pub task: &'a Task<'a>,
    pub given: Given<'a>,
    pub gpus: u32,
    /// The node has no accelerator of any kind.
    pub has_only_cpus: bool,
    /// The ranks that a launcher should start on this node.
    pub launcher_procs: u32,
    /// Set only the variables that a platform's own launcher would.
    pub is_drop_in: bool,
    pub job_id: Option<&'a str>,
    pub attempt: u32,
    pub max_restarts: u32,
    pub error_file: Option<&'a Path>,
    /// The user named the leader or the port in a setting, which outranks an inherited variable.
    pub leader_is_set: bool,
    pub port_is_set: bool,
    /// The user changed the platform's cluster, so an inherited description of it is stale.
    pub cluster_is_set: bool,
}

/// Collects variables under one origin.
pub struct Out<'a> {
    pub vars: &'a mut Vars,
    pub origin: &'a str,
    pub given: Given<'a>,
}

impl Out<'_> {
    /// For what only trainit can know, such as a rank: an inherited value counts pods, or is stale.
    pub fn set(&mut self, name: &str, value: impl Display) {
        self.vars.insert(name.into(), Sourced::new(value.to_string(), self.origin));
    }

    /// For a choice that the user may have made already.
    pub fn offer(&mut self, name: &str, value: impl Display) {
        match (self.given)(name) {
            Some(given) => drop(self.vars.insert(name.into(), Sourced::new(given, "already set"))),
            None => self.set(name, value),
        }
    }

    pub fn offer_unless(&mut self, overruled: bool, name: &str, value: impl Display) {
        if overruled { self.set(name, value) } else { self.offer(name, value) }
    }
}
