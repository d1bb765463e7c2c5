//! Starts the first attempt's Python processes while the node joins and stages.

use async_trait::async_trait;

use super::step::{Node, Step};
use crate::base::outcome::Outcome;
use crate::job::plan::Assignment;
use crate::node::launcher::Launch;
use crate::node::process::command::Command;

pub struct Preload;

#[async_trait(?Send)]
impl Step for Preload {
    async fn prepare(&self, Node { job, tools, spawner, command, .. }: &Node) -> Outcome {
        spawner.standbys.open(&tools.rank_files()?.dir)?;
        let likely = Assignment::provisional(job, &command.borrow());
        let likely = Assignment { files: tools.runtime_files(), ..likely };
        let Launch { plan, env, .. } = Launch::new(job, tools, likely, Default::default())?;
        for process in &plan.processes {
            let expected = spawner.as_started(Command::of(process, job, env.clone()));
            if let Err(why) = spawner.standbys.warm(expected).await {
                spawner.standbys.start_cold(&why);
                break;
            }
        }
        Ok(())
    }

    fn prepares_in_parallel(&self) -> bool {
        true
    }

    async fn finish(&self, node: &Node, _: bool) -> Outcome {
        node.spawner.standbys.close();
        Ok(())
    }
}
