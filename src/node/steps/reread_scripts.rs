//! Looks for launchers in the command's scripts again, now that data and set-up have brought them.

use async_trait::async_trait;

use super::step::{Node, Step};
use crate::base::error::Context;
use crate::base::outcome::Outcome;
use crate::node::process::off_loop;

pub struct RereadScripts;

#[async_trait(?Send)]
impl Step for RereadScripts {
    async fn prepare(&self, node: &Node) -> Outcome {
        let (job, command) = (node.job.clone(), node.command.borrow().clone());
        let command = off_loop::run(move || job.reread_scripts(command)).await;
        node.command.replace(command.or_infrastructure("reading the command's scripts")?);
        Ok(())
    }
}
