//! `trainit local`

use super::run::require_command;
use crate::base::error::{Error, Result};
use crate::job::plan::{Job, Preset};
use crate::job::settings::{Flags, Settings};
use crate::os::host::Facts;

/// Every node is a process with its own sockets and pipes.
const MAX_NODES: i64 = 1024;
/// A rehearsal decides these itself.
const CLUSTER_SETTINGS: &[&str] =
    &["platform", "hosts", "leader", "nnodes", "node-rank", "role", "host-index"];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// How many nodes to rehearse
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_NODES))]
    nodes: u32,
    #[command(flatten)]
    flags: Flags,
}

pub fn run(Args { nodes, flags }: Args, facts: &Facts) -> Result<u8> {
    if let Some((name, _)) = flags.given.iter().find(|(name, _)| CLUSTER_SETTINGS.contains(name)) {
        let message = format!("`trainit local` makes its own cluster, so it takes no --{name}");
        return Err(Error::settings(message));
    }
    // Checked once here, so that a mistake is reported once and not by every node.
    crate::fleet::local::rehearse(nodes, flags.to_args(), |first| {
        let facts = facts.with_env(&first.env);
        let jobs =
            Job::for_each_role(&Settings::load(&flags, &facts)?, &facts, &Preset::default())?;
        jobs.iter().try_for_each(require_command)
    })
}
