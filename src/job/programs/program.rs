//! All that trainit knows about one program.

use std::path::{Path, PathBuf};

use super::fit::Fit;
use super::options::{Options, Syntax};
use crate::base::error::Result;
use crate::job::framework::{Framework, Given};

#[derive(Debug)]
pub struct KnownProgram {
    /// What messages call it.
    pub name: &'static str,
    /// A second word is a subcommand.
    pub(super) executables: &'static [&'static str],
    /// Its names for `python -m`.
    pub(super) modules: &'static [&'static str],
    /// The kernel names of the processes that stand between it and its ranks.
    pub(super) daemons: &'static [&'static str],
    /// The same for one that runs as `python -m`.
    pub(super) daemon_module: Option<&'static str>,
    /// A framework whose variables it needs, besides the default ones.
    pub framework: Option<Framework>,
    pub(super) syntax: Syntax,
    /// The configuration file that it reads when it runs in this folder.
    pub(super) config_file: fn(&Options, &Path, Given) -> Option<PathBuf>,
    /// Whether one call starts the ranks of every node, and not just of its own.
    pub(super) spans_nodes: fn(&Options) -> bool,
    pub(super) names_hosts: fn(&Options) -> bool,
    /// Whether its ranks may meet elsewhere than at the job's base port.
    pub(super) has_own_port: fn(&Options) -> bool,
    /// Whether it would start one rank however many GPUs there are, unless trainit tells it.
    pub(super) needs_to_be_told: fn(&Options) -> bool,
    /// How many ranks a node its options ask for, given the number of nodes.
    pub(super) ranks_a_node: fn(&Options, u32) -> Option<u32>,
    /// Whether the ranks are still one job if each of them runs this call.
    pub(super) can_be_one_rank: fn(&Fit) -> bool,
    pub(super) fit: fn(&mut Fit) -> Result<()>,
}

impl KnownProgram {
    /// The defaults, for a program that starts one node's ranks.
    pub(super) const fn new(name: &'static str, fit: fn(&mut Fit) -> Result<()>) -> Self {
        Self {
            name,
            executables: &[],
            modules: &[],
            daemons: &[],
            daemon_module: None,
            framework: None,
            syntax: Syntax::with_switches(""),
            config_file: |_, _, _| None,
            spans_nodes: |_| false,
            names_hosts: |_| false,
            has_own_port: |_| true,
            needs_to_be_told: |_| false,
            ranks_a_node: |_, _| None,
            can_be_one_rank: |_| false,
            fit,
        }
    }
}
