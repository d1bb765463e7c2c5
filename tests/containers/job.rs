//! The job that most tests disturb: `rank.py` on two nodes of two ranks each.

use std::fs;

use crate::support::{Finished, Node, NodeSpec, Rig, repo, wait_until};

pub const LEADER: &str = "node-a";
pub const WORKER: &str = "node-b";
pub const RANKS: u32 = 4;

/// Makes each `fn NAME(Job)` into the tests `NAME::process` and `NAME::mpi`.
macro_rules! for_each_launcher {
    ($($(#[$attribute:meta])* $name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            $(#[$attribute])*
            fn process() {
                let job = super::Job::new("process", "image-mpi");
                super::$name(job);
            }

            #[test]
            $(#[$attribute])*
            fn mpi() {
                let job = super::Job::new("mpi", "image-mpi");
                super::$name(job);
            }
        }
    )+};
}

pub struct Job {
    pub rig: Rig,
    pub launcher: &'static str,
    /// trainit's options.
    pub settings: Vec<String>,
    /// `rank.py`'s options.
    pub program: Vec<String>,
}

impl Job {
    pub fn new(launcher: &'static str, image: &str) -> Self {
        let settings = [format!("--launcher={launcher}"), "--nproc-per-node=2".into()].into();
        let collective = if launcher == "mpi" { "mpi" } else { "none" };
        let program = vec![format!("--collective={collective}")];
        Self { rig: Rig::new(image), launcher, settings, program }
    }

    pub fn set(mut self, setting: impl Into<String>) -> Self {
        self.settings.push(setting.into());
        self
    }

    pub fn pass(mut self, option: &str) -> Self {
        self.program.push(option.into());
        self
    }

    /// A node with trainit as PID 1.
    pub fn node(&self, name: &str) -> NodeSpec {
        self.rig
            .node(name)
            .mount(repo("tests/containers"), "/tests")
            .env("TRAINIT_HOSTS", format!("{LEADER},{WORKER}"))
            .args(&self.settings)
            .args(["--", "python3", "/tests/rank.py"])
            .args(&self.program)
    }

    /// A node whose end `assert_ends` can check.
    pub fn watched(&self, name: &str) -> NodeSpec {
        self.node(name).args(["--stray"]).entrypoint("/tests/watch.sh")
    }

    /// Starts the leader and the worker, and waits until every rank trains.
    pub fn train(&self, spec: impl Fn(&Self, &str) -> NodeSpec) -> [Node; 2] {
        let nodes = [LEADER, WORKER].map(|name| spec(self, name).start());
        self.wait_until_training(&nodes);
        nodes
    }

    /// Waits for every rank to start, or to start again since the last call.
    #[track_caller]
    pub fn wait_until_training(&self, nodes: &[Node]) {
        for rank in 0..RANKS {
            let marker = self.rig.shared().join(format!("training-{rank}"));
            wait_until(&format!("rank {rank} trains"), || {
                assert!(nodes.iter().all(|node| node.is_running()), "a node ended before training");
                fs::remove_file(&marker).is_ok()
            });
        }
    }

    /// Has a rank run this Python code.
    pub fn order(&self, rank: u32, code: &str) {
        self.rig.write_at_once(&format!("order-{rank}"), code);
    }

    /// Lets the ranks end successfully.
    pub fn finish(&self) {
        self.rig.write("finish", "");
    }

    /// Checks that every rank ran to its end, once, and that every node succeeded.
    #[track_caller]
    pub fn assert_succeeds(&self, nodes: &[Node]) -> Vec<Finished> {
        self.finish();
        let ends: Vec<_> = nodes.iter().map(|node| node.wait().assert_success().clone()).collect();
        let output: String = ends.iter().map(|end| end.stdout.as_str()).collect();
        for rank in 0..RANKS {
            assert_eq!(output.matches(&format!("rank {rank} finished")).count(), 1, "{output}");
        }
        ends
    }
}

/// trainit's closing report.
#[track_caller]
pub fn verdict(end: &Finished) -> &str {
    match end.stderr.rfind(": error: ") {
        Some(start) => &end.stderr[start..],
        None => panic!("no closing report: {end}"),
    }
}

/// Checks a node's code, and that its closing report holds each part of `cause`.
#[track_caller]
pub fn assert_fails(node: &Node, code: i32, cause: &[&str]) -> Finished {
    let end = node.wait();
    end.assert_code(code);
    for part in cause {
        assert!(verdict(&end).contains(part), "the report lacks {part:?}: {end}");
    }
    end
}

/// Like `assert_fails` for a watched node, which must also leave no process or key behind.
#[track_caller]
pub fn assert_ends(node: &Node, code: i32, cause: &[&str]) -> Finished {
    assert_fails(node, code, cause).assert_stdout_has("left behind: []").clone()
}
