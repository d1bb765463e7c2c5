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

impl Scope {
    pub fn placement(self) -> Option<Placement> {
        if let Self::Rank(placement) = self { Some(placement) } else { None }
    }
}

/// Gives the value that a process would inherit for a variable.
pub type Given<'a> = &'a dyn Fn(&str) -> Option<String>;

/// What decides the variables that trainit adds for frameworks and for this machine.
#[derive(Debug, Clone)]
pub struct Tuning {
    /// Whether to add network and thread variables.
    pub covers_machine: bool,
    /// Set only the variables that a platform's own launcher would.
    pub is_drop_in: bool,
    /// Also zero where nothing needs the count.
    pub gpus: u32,
    /// The node has no accelerator of any kind.
    pub has_only_cpus: bool,
    /// What the platform has granted.
    pub cpus: Option<u32>,
}

/// What a setting has fixed, and so outranks an inherited variable or a program's own option.
#[derive(Debug, Clone)]
pub struct IsSet {
    pub cluster: bool,
    pub leader: bool,
    pub port: bool,
    pub ranks: bool,
    pub frameworks: bool,
}

pub struct Context<'a> {
    pub layout: &'a Layout<'a>,
    pub scope: Scope,
    pub task: &'a Task<'a>,
    pub given: Given<'a>,
    pub tuning: &'a Tuning,
    pub is_set: &'a IsSet,
    /// The ranks that a program such as torchrun should start on this node.
    pub could_run: u32,
    pub job_id: Option<&'a str>,
    pub attempt: u32,
    pub max_restarts: u32,
    pub error_file: Option<&'a Path>,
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
