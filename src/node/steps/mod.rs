//! What a node does before, between and after its attempts: one module for each step.

mod folders;
mod remote_shell;
mod reread_scripts;
pub mod setup;
mod staging;
mod stall_report;
mod stand_ins;
mod step;
mod termination_log;
mod upload;

use std::rc::Rc;

use futures::future::{join_all, try_join_all};

pub use self::step::{Node, Notice, Step};
use super::launcher::Launch;
use crate::base::outcome::{Failure, Outcome};
use crate::job::plan::Job;

#[derive(Clone)]
pub struct LifeCycle(Rc<[Box<dyn Step>]>);

impl LifeCycle {
    /// The steps of `job`, in order. `of_platform` is what a platform's own launcher adds.
    pub fn new(job: &Job, of_platform: Option<Box<dyn Step>>) -> Self {
        fn step(is_needed: bool, step: impl Step + 'static) -> Option<Box<dyn Step>> {
            is_needed.then(|| Box::new(step) as _)
        }
        let steps = [
            // Mistakes are found before any download.
            step(true, folders::CheckFolders),
            of_platform,
            step(!job.data.is_empty(), staging::Stage),
            // It may install mpirun or mount a store, so the next two wait for it.
            step(!job.setup.is_empty(), setup::RunSetup),
            step(job.needs_remote_shell(), remote_shell::StartRemoteShell),
            step(!job.outputs.is_empty(), upload::TryOutputs),
            step(true, upload::Upload::default()),
            step(job.may_get_new_scripts(), reread_scripts::RereadScripts),
            step(true, stand_ins::InstallStandIns),
            step(true, stall_report::ReportStall),
            step(true, termination_log::TerminationLog(job.node.termination_log.clone())),
        ];
        Self(steps.into_iter().flatten().collect())
    }

    pub async fn prepare(&self, node: &Node) -> Outcome {
        for group in self.0.chunk_by(|a, b| a.prepares_in_parallel() && b.prepares_in_parallel()) {
            try_join_all(group.iter().map(|step| step.prepare(node))).await?;
        }
        Ok(())
    }

    pub async fn before_attempt(&self, node: &Node, launch: &mut Launch) -> Outcome {
        for step in self.0.iter() {
            step.before_attempt(node, launch).await?;
        }
        Ok(())
    }

    pub async fn before_halt(&self, node: &Node, because: &Failure) {
        join_all(self.0.iter().map(|step| step.before_halt(node, because))).await;
    }

    pub async fn after_attempt(&self, node: &Node) {
        join_all(self.0.iter().map(|step| step.after_attempt(node))).await;
    }

    /// One step's failure does not cut the others short.
    pub async fn finish(&self, node: &Node, succeeded: bool) -> Outcome {
        join_all(self.0.iter().map(|step| step.finish(node, succeeded))).await.into_iter().collect()
    }

    pub fn notices(&self, has_failed: bool) -> impl Iterator<Item = Notice> {
        self.0.iter().filter_map(move |step| step.notice(has_failed))
    }
}
