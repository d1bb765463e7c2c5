//! The scripts in `examples/checkpoints` are interrupted, and end with an unbroken run's weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use nix::sys::signal::{Signal, kill};
use tempfile::TempDir;

use crate::support::{
    Finished, Hdfs, Minio, Process, free_ports, need, path_with, repo, trainit, unique,
};
use crate::{DEADLINE, run};

/// As in `toy.py`.
const STEPS: u32 = 60;
const SAVE_EVERY: u32 = 4;
/// What the leader says at each commit.
const SAFE: &str = "is safe at";

struct Example {
    script: &'static str,
    prerequisite: &'static str,
    /// The script's flag for a save's path. Without one, it looks in `out` itself.
    resume_flag: Option<&'static str>,
    /// The file or folder in `out` that holds the last step.
    last_save: &'static str,
    unbroken_weights: OnceLock<String>,
}

const fn example(
    script: &'static str,
    prerequisite: &'static str,
    resume_flag: Option<&'static str>,
    last_save: &'static str,
) -> Example {
    Example { script, prerequisite, resume_flag, last_save, unbroken_weights: OnceLock::new() }
}

static TORCH_SAVE: Example = example("torch_save.py", "torch", None, "state.pt");
static DCP: Example = example("torch_dcp.py", "torch", Some("--resume"), "step-60");
static TRANSFORMERS: Example =
    example("hf_trainer.py", "trainers", Some("--resume_from_checkpoint"), "checkpoint-60");
static LIGHTNING: Example =
    example("lightning_module.py", "trainers", Some("--ckpt_path"), "epoch=14-step=60.ckpt");
static DEEPSPEED: Example = example("deepspeed_zero.py", "trainers", None, "global_step60");

impl Example {
    /// From a run without `--checkpoint`, which all of this example's tests share.
    fn unbroken_weights(&self) -> &str {
        self.unbroken_weights.get_or_init(|| {
            let ended = Job::new(self, None).start(0).wait(0);
            assert_eq!(steps(&ended[0].stdout), Vec::from_iter(1..=STEPS), "{}", ended[0]);
            weights(&ended[0]).into()
        })
    }
}

enum Store {
    Minio(Minio),
    /// The URL of a new folder.
    Hdfs(String),
}

impl Store {
    fn minio() -> Self {
        Self::Minio(Minio::start())
    }

    fn hdfs() -> Self {
        Self::Hdfs(format!("{}/{}", Hdfs::shared().url, unique("trainit-checkpoints")))
    }

    fn url(&self) -> &str {
        match self {
            Self::Minio(_) => "s3://bucket/run",
            Self::Hdfs(url) => url,
        }
    }

    fn trainit(&self) -> Command {
        let mut command = trainit();
        if let Self::Minio(minio) = self {
            minio.aim(&mut command);
        }
        command
    }
}

/// One command line, which every start uses.
struct Job<'a> {
    example: &'a Example,
    store: Option<Store>,
    flags: &'static [&'static str],
    program: &'static str,
    port: u16,
    disks: TempDir,
}

impl<'a> Job<'a> {
    fn new(example: &'a Example, store: Option<Store>) -> Self {
        let (port, disks) = (free_ports(2), tempfile::tempdir().unwrap());
        Self { example, store, flags: &[], program: "python", port, disks }
    }

    fn disk(&self, node: usize) -> PathBuf {
        self.disks.path().join(format!("node-{node}"))
    }

    /// On two nodes with empty disks. Each step lasts `step_seconds`.
    fn start(&self, step_seconds: u32) -> Nodes {
        let prefix = need(self.example.prerequisite);
        Nodes([0, 1].map(|node| {
            let disk = self.disk(node);
            if disk.exists() {
                std::fs::remove_dir_all(&disk).unwrap();
            }
            std::fs::create_dir_all(disk.join("tmp")).unwrap();
            let mut command = self.store.as_ref().map_or_else(trainit, Store::trainit);
            command.arg("--hosts=127.0.0.1,127.0.0.1").arg(format!("--node-rank={node}"));
            command.arg(format!("--gang-port={}", self.port));
            command.arg(format!("--base-port={}", self.port + 1));
            if let Some(store) = &self.store {
                command.arg(format!("--checkpoint=out={}", store.url()));
            }
            if let Some(flag) = self.example.resume_flag {
                command.arg(format!("--flags-from-env=TRAINIT_RESUME_FROM={flag}"));
            }
            command.args(self.flags).args(["--", self.program]);
            command.arg(repo("examples/checkpoints").join(self.example.script));
            command.current_dir(&disk).env("TMPDIR", disk.join("tmp"));
            command.env("PATH", path_with(&prefix)).env("STEP_SECONDS", step_seconds.to_string());
            command.env("HF_HUB_OFFLINE", "1").env("HF_HOME", &disk);
            // DeepSpeed compiles an operator at its first run.
            command.env("TORCH_EXTENSIONS_DIR", prefix.join("extensions"));
            Process::spawn(&mut command).deadline(DEADLINE)
        }))
    }

    /// Each rank trained the steps after `saved` and no others, and got the unbroken run's weights.
    #[track_caller]
    fn assert_went_on_from(&self, saved: u32, ended: &[Finished; 2]) {
        for node in ended {
            assert_eq!(steps(&node.stdout), Vec::from_iter(saved + 1..=STEPS), "{node}");
            assert_eq!(weights(node), self.example.unbroken_weights(), "{node}");
        }
    }

    /// The store's latest generation has each node's files of the last save.
    #[track_caller]
    fn assert_last_save_is_stored(&self) {
        let (store, fetched) = (self.store.as_ref().unwrap(), self.disks.path().join("fetched"));
        run(store.trainit().args(["fetch", store.url()]).arg(&fetched)).assert_success();
        let stored = files(&fetched.join(self.example.last_save));
        let on_disk = |node| files(&self.disk(node).join("out").join(self.example.last_save));
        // Where the name is reused, a worker still has the file that it resumed from.
        let (mut written, of_worker) = (on_disk(0), on_disk(1));
        assert!(!written.is_empty(), "the leader has no {}", self.example.last_save);
        of_worker.into_iter().for_each(|(name, bytes)| _ = written.entry(name).or_insert(bytes));
        assert_eq!(Vec::from_iter(stored.keys()), Vec::from_iter(written.keys()));
        assert!(stored == written, "the stored {} has other bytes", self.example.last_save);
    }
}

struct Nodes([Process; 2]);

impl Nodes {
    fn leader(&self) -> &Process {
        &self.0[0]
    }

    #[track_caller]
    fn wait(&self, code: i32) -> [Finished; 2] {
        let ended = self.0.each_ref().map(Process::wait);
        for node in &ended {
            node.assert_code(code);
            // Shown if the test fails later: the cause is often in an earlier run's log.
            eprintln!("{node}");
        }
        ended
    }

    /// As at a power cut: all are frozen first, so that none acts on another's death.
    fn lose(self) -> [Finished; 2] {
        let family = |node: &Process| node.descendants().into_iter().chain([node.pid()]);
        let all: Vec<_> = self.0.iter().flat_map(family).collect();
        for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
            // A helper program may have ended by itself.
            all.iter().for_each(|&pid| _ = kill(pid, signal));
        }
        self.wait(137)
    }
}

fn steps(stdout: &str) -> Vec<u32> {
    let step = |line: &str| line.split_once(": step ")?.1.strip_suffix(" done")?.parse().ok();
    stdout.lines().filter_map(step).collect()
}

/// The SHA-256 of the final weights' bytes.
#[track_caller]
fn weights(node: &Finished) -> &str {
    let digest = node.stdout.lines().find_map(|line| Some(line.split_once(": weights ")?.1));
    digest.unwrap_or_else(|| panic!("no weights: {node}"))
}

/// A file, or a folder's files, by name.
fn files(save: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = match std::fs::read_dir(save) {
        Ok(entries) => entries.map(|entry| entry.unwrap().path()).collect(),
        Err(_) => Vec::from_iter(save.exists().then(|| save.to_owned())),
    };
    let read = |path: &PathBuf| (path.file_name().unwrap().into(), std::fs::read(path).unwrap());
    paths.iter().map(read).collect()
}

fn resumes_on_fresh_nodes(job: Job) {
    // First, so that DeepSpeed is never killed while it compiles.
    job.example.unbroken_weights();
    let nodes = job.start(1);
    // By the third, a script that keeps two saves has deleted one.
    nodes.leader().wait_for_count(SAFE, 3);
    let [lost, _] = nodes.lose();
    let reached = *steps(&lost.stdout).last().unwrap();
    assert!(reached < STEPS, "training was over before the kill: {lost}");
    lost.assert_stderr_has("this is a first run");

    let ended = job.start(0).wait(0);
    ended[0].assert_stderr_has("resuming from");
    let saved = steps(&ended[0].stdout)[0] - 1;
    assert!((3 * SAVE_EVERY..=reached).contains(&saved), "lost at {reached}: {}", ended[0]);
    job.assert_went_on_from(saved, &ended);
    job.assert_last_save_is_stored();
}

#[test]
fn torch_save_resumes_from_minio() {
    resumes_on_fresh_nodes(Job::new(&TORCH_SAVE, Some(Store::minio())));
}

macro_rules! cases {
    ($($name:ident: $example:ident, $store:ident;)*) => {$(
        #[test]
        #[ignore = "heavy: three jobs import a large framework"]
        fn $name() {
            resumes_on_fresh_nodes(Job::new(&$example, Some(Store::$store())));
        }
    )*};
}

cases! {
    torch_save_resumes_from_hdfs: TORCH_SAVE, hdfs;
    dcp_resumes_from_minio: DCP, minio;
    dcp_resumes_from_hdfs: DCP, hdfs;
    transformers_resumes_from_minio: TRANSFORMERS, minio;
    transformers_resumes_from_hdfs: TRANSFORMERS, hdfs;
    lightning_resumes_from_minio: LIGHTNING, minio;
    lightning_resumes_from_hdfs: LIGHTNING, hdfs;
    deepspeed_resumes_from_minio: DEEPSPEED, minio;
    deepspeed_resumes_from_hdfs: DEEPSPEED, hdfs;
}

#[test]
#[ignore = "heavy: three jobs import PyTorch"]
fn dcp_resumes_with_torchrun_as_the_command() {
    resumes_on_fresh_nodes(Job { program: "torchrun", ..Job::new(&DCP, Some(Store::minio())) });
}

/// The Trainer leaves a worker only its random state, and never deletes that.
#[test]
#[ignore = "heavy: three attempts import a large framework"]
fn transformers_restarts_after_a_crash_and_fills_neither_disk_nor_bucket() {
    let job = Job { flags: &["--max-restarts=1"], ..Job::new(&TRANSFORMERS, Some(Store::minio())) };
    let nodes = job.start(1);
    nodes.leader().wait_for_count(SAFE, 2);
    kill(nodes.0[1].descendants_named("python")[0], Signal::SIGKILL).unwrap();
    let ended = nodes.wait(0);
    for node in &ended {
        let saved_steps = steps(&node.stdout).into_iter().filter(|&step| step <= 2 * SAVE_EVERY);
        assert!(saved_steps.eq(1..=2 * SAVE_EVERY), "saved steps were trained again: {node}");
        assert_eq!(weights(node), TRANSFORMERS.unbroken_weights(), "{node}");
    }
    ended[0].assert_stderr_has("resuming from");
    job.assert_last_save_is_stored();

    let names = |node| {
        let entries = std::fs::read_dir(job.disk(node).join("out")).unwrap();
        BTreeSet::from_iter(entries.map(|entry| entry.unwrap().file_name()))
    };
    assert_eq!(names(0), ["checkpoint-56", "checkpoint-60"].map(Into::into).into());
    assert_eq!(names(1), names(0));
    let Some(Store::Minio(minio)) = &job.store else { unreachable!() };
    let objects = minio.list("run");
    // Three generations are kept, and each holds two saves.
    let count = objects.iter().filter(|path| path.ends_with("/rng_state_1.pth")).count();
    assert!((2..=6).contains(&count), "{objects:#?}");
}

#[test]
#[ignore = "heavy: three jobs import a large framework"]
fn the_save_that_transformers_makes_at_sigterm_reaches_the_store() {
    let job = Job::new(&TRANSFORMERS, Some(Store::minio()));
    // Each rank saves at its first chance 3 s after the signal. Long steps make that the same one.
    let nodes = job.start(8);
    let stopped_at = SAVE_EVERY + 1;
    nodes.0.iter().for_each(|node| drop(node.wait_for(&format!("step {stopped_at} done"))));
    nodes.0[1].signal(Signal::SIGTERM);
    nodes.wait(143)[0].assert_stderr_has(&format!("(`checkpoint-{stopped_at}`) {SAFE}"));
    job.assert_went_on_from(stopped_at, &job.start(0).wait(0));
}
