//! What a node does before, between and after its attempts: one module for each step.

mod await_members;
mod checkpoint;
mod folders;
mod gpu_memory;
mod preload;
mod remote_shell;
mod reread_scripts;
pub mod setup;
pub mod sharing;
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
            step(!job.data.is_empty(), staging::Stage::new(job)),
            // It may install packages or mpirun, or mount a store, so the next ones wait for it.
            step(!job.setup.is_empty(), setup::RunSetup::default()),
            step(
                job.cluster.elastic.is_some() && job.me().role.trains(),
                await_members::AwaitMembers,
            ),
            step(job.preload.is_wanted(), preload::Preload),
            step(job.may_restart(), gpu_memory::AwaitGpuMemory::default()),
            step(job.needs_remote_shell(), remote_shell::StartRemoteShell),
            step(!job.outputs.is_empty(), upload::TryOutputs),
            job.checkpoint.clone().and_then(|it| step(true, checkpoint::KeepCheckpoints::new(it))),
            step(job.has_gang(), sharing::LetGoOfDownloads),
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

    pub async fn before_change(&self, leaving: &[usize]) {
        join_all(self.0.iter().map(|step| step.before_change(leaving))).await;
    }

    pub async fn between_attempts(&self, node: &Node) {
        join_all(self.0.iter().map(|step| step.between_attempts(node))).await;
    }

    pub fn stand_by(&self, node: &Node) {
        self.0.iter().for_each(|step| step.stand_by(node));
    }

    /// One step's failure does not cut the others short.
    pub async fn finish(&self, node: &Node, succeeded: bool) -> Outcome {
        join_all(self.0.iter().map(|step| step.finish(node, succeeded))).await.into_iter().collect()
    }

    pub fn hear(&self, event: &crate::data::PeerEvent) {
        self.0.iter().for_each(|step| step.hear(event));
    }

    pub fn notices(&self, has_failed: bool) -> impl Iterator<Item = Notice> {
        self.0.iter().filter_map(move |step| step.notice(has_failed))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use async_trait::async_trait;

    use super::*;
    use crate::base::error::Error;
    use crate::job::plan::{Assignment, Preset};
    use crate::job::settings::{Flags, Settings};
    use crate::node::process::spawn::Spawner;
    use crate::node::process::stop::Tree;
    use crate::os::host::Facts;
    use crate::os::init::tree::Family;

    /// Logs when each call begins and ends. `p` and `q` prepare in parallel, and `x` fails.
    struct Logged(char, Rc<RefCell<Vec<String>>>);

    impl Logged {
        async fn call(&self, moment: &str) -> Outcome {
            self.1.borrow_mut().push(format!("{moment}({}", self.0));
            tokio::task::yield_now().await;
            self.1.borrow_mut().push(format!("{})", self.0));
            if self.0 == 'x' { Err(Error::settings("x failed").into()) } else { Ok(()) }
        }
    }

    #[async_trait(?Send)]
    impl Step for Logged {
        async fn prepare(&self, _: &Node) -> Outcome {
            self.call("prepare").await
        }

        fn prepares_in_parallel(&self) -> bool {
            "pq".contains(self.0)
        }

        async fn before_attempt(&self, _: &Node, _: &mut Launch) -> Outcome {
            self.call("attempt").await
        }

        async fn before_halt(&self, _: &Node, _: &Failure) {
            drop(self.call("halt").await);
        }

        async fn after_attempt(&self, _: &Node) {
            drop(self.call("after").await);
        }

        async fn finish(&self, _: &Node, _: bool) -> Outcome {
            self.call("finish").await
        }
    }

    fn node() -> Node {
        let (mut flags, facts) = (Flags::default(), Facts::probe());
        flags.command.push("true".into());
        flags.set("platform", "none");
        let settings = Settings::load(&flags, &facts).unwrap();
        let job = Job::for_each_role(&settings, &facts, &Preset::default()).unwrap().remove(0);
        let tree = Tree::new(Family::of_this_process(), false);
        let (label, state, monitor) = Default::default();
        let spawner = Spawner::new(job.into(), label, tree, state, monitor);
        Node::new(
            spawner,
            tokio::sync::mpsc::unbounded_channel().0,
            tokio::sync::mpsc::unbounded_channel().0,
        )
    }

    #[tokio::test]
    async fn steps_are_called_in_order_or_together() {
        let (node, log) = (node(), Rc::default());
        let steps = |names: &str| {
            LifeCycle(
                names.chars().map(|name| Box::new(Logged(name, Rc::clone(&log))) as _).collect(),
            )
        };
        let calls = || log.take().join(" ");

        steps("pqap").prepare(&node).await.unwrap();
        assert_eq!(calls(), "prepare(p prepare(q p) q) prepare(a a) prepare(p p)");
        let failure = steps("xa").prepare(&node).await.unwrap_err();
        assert_eq!(calls(), "prepare(x x)");

        let assignment = Assignment::provisional(&node.job, &node.job.command);
        let mut launch =
            Launch::new(&node.job, &node.tools, assignment, Default::default()).unwrap();
        steps("pqxa").before_attempt(&node, &mut launch).await.unwrap_err();
        assert_eq!(calls(), "attempt(p p) attempt(q q) attempt(x x)");

        steps("xa").before_halt(&node, &failure).await;
        steps("xa").after_attempt(&node).await;
        steps("xa").finish(&node, true).await.unwrap_err();
        assert_eq!(calls(), "halt(x halt(a x) a) after(x after(a x) a) finish(x finish(a x) a)");
    }
}
