//! Writes what fits a known program to the attempt: its files, and stand-ins for a script's calls.

use async_trait::async_trait;

use super::step::{Node, Step};
use crate::base::outcome::Outcome;
use crate::node::launcher::{Launch, stand_in};
use crate::node::process::off_loop;

pub struct InstallStandIns;

#[async_trait(?Send)]
impl Step for InstallStandIns {
    async fn before_attempt(&self, node: &Node, launch: &mut Launch) -> Outcome {
        let Launch { assignment, plan, env, .. } = launch;
        stand_in::write_files(&plan.files)?;
        let Some((shape, files)) = plan.shape.as_ref().zip(node.tools.rank_files().ok()) else {
            return Ok(());
        };
        let mut names = Vec::new();
        for name in assignment.command.calls.hidden.programs() {
            // A script may ask whether a launcher is installed, and do without it.
            names.extend(off_loop::program(env, name).await?.map(|_| name));
        }
        if !names.is_empty() {
            stand_in::install(&names, shape, &files.dir, env)?;
        }
        Ok(())
    }
}
