//! Runs one scenario: starts the nodes, waits for each kill, and brings back what it ended.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::diary::{Checked, Diary};
use crate::judge::Judge;
use crate::killer::{Killer, Landed};
use crate::listener::Listener;
use crate::proxy;
use crate::scenario::{Aim, Kill, Place, Scenario, Victim};
use crate::script::{Progress, Script};
use crate::store::{Bucket, Store};
use crate::support::{DEADLINE, Process, free_ports, repo, run, trainit, unique};
use crate::tripwire::Tripwire;

/// For how long the ranks may train before a kill stops waiting for its moment.
const PATIENCE: Duration = Duration::from_secs(60);

/// The interpreter itself, as a wrapper on `PATH` may take longer to start than it does.
static PYTHON: LazyLock<String> = LazyLock::new(|| {
    let found = run(Command::new("python3").args(["-c", "import sys; print(sys.executable)"]));
    found.assert_success().stdout.trim_end().into()
});

pub struct Job {
    nodes: Vec<Option<Node>>,
    pub script: Arc<Script>,
    pub landed: Vec<Landed>,
    store: Option<Store>,
    leads: Listener,
    proxy: Option<Listener>,
    port: u16,
    lives: u64,
    pub root: TempDir,
}

struct Node {
    process: Process,
    /// How much of its log is in the diary.
    read: usize,
}

impl Job {
    pub fn new(scenario: Scenario, bucket: Option<&Arc<Bucket>>) -> Self {
        let root = tempfile::Builder::new().prefix("trainit-kills-").tempdir().unwrap();
        let (layout, path) = (scenario.layout, root.path().canonicalize().unwrap());
        for folder in ["tmp", "disks", "store"] {
            std::fs::create_dir(path.join(folder)).unwrap();
        }
        let diary = Arc::new(Diary::new());
        let killer = Arc::new(Killer::new(layout, diary.clone()));
        let (store, proxy) = match scenario.place {
            Place::Bucket => {
                let bucket = bucket.unwrap();
                let proxy = proxy::start(bucket.minio.port, killer.clone(), diary.clone());
                (Some(Store::Folder(bucket.clone(), unique("job"))), Some(proxy))
            }
            Place::LocalPath => (Some(Store::LocalPath(path.join("store/run"))), None),
            Place::NoUrl | Place::Nowhere => (None, None),
        };
        let disk = |node| if scenario.shared_disk { 0 } else { node };
        let dirs = (0..layout.nodes).map(|node| path.join(format!("disks/{}/out", disk(node))));
        let script = Arc::new(Script {
            dirs: dirs.collect(),
            judge: Mutex::new(Judge::new(&scenario, store.clone())),
            progress: Progress::default(),
            scenario,
            diary,
            killer,
        });
        let leader = script.clone();
        Self {
            nodes: (0..layout.nodes).map(|_| None).collect(),
            leads: Listener::start(move |link| leader.lead(link)),
            port: free_ports(2),
            landed: Vec::new(),
            lives: 0,
            script,
            store,
            proxy,
            root,
        }
    }

    pub fn run(&mut self) -> Checked {
        for kill in self.script.scenario.kills.clone() {
            self.suffer(kill)?;
        }
        self.finish()
    }

    /// Runs the job until the kill has landed, and its victims have ended.
    pub fn suffer(&mut self, kill: Kill) -> Checked {
        let script = self.script.clone();
        let landed = self.run_until_killed(kill)?;
        self.landed.push(landed);
        let ended: Vec<_> = match landed.victim {
            Victim::Node(node) => vec![node],
            Victim::Rank(_) => Vec::new(),
            Victim::AllNodes | Victim::Stop(_) => (0..self.nodes.len()).collect(),
        };
        let codes = self.wait_for_exits(&ended)?;
        if matches!(landed.victim, Victim::Stop(_)) && landed.all_ranks_ran {
            if codes.iter().any(|code| *code != codes[0] || ![0, 143].contains(code)) {
                return Err(format!("after a stop the nodes exited with {codes:?}"));
            }
            self.note_last_save();
        }
        if !ended.is_empty() {
            script.progress.attempts.lock().unwrap().clear();
        }
        let all_ended = ended.len() == self.nodes.len();
        let mut judge = script.judge.lock().unwrap();
        if let Some(contents) = judge.check_store()? {
            if all_ended {
                judge.check_plain_files(&contents)?;
            }
            for node in ended.into_iter().filter(|node| kill.fresh_disks >> node & 1 == 1) {
                if !script.scenario.shared_disk || (all_ended && node == 0) {
                    script.diary.note(format!("node {node} gets a fresh disk"));
                    std::fs::remove_dir_all(self.disk(node)).unwrap();
                }
            }
        }
        Ok(())
    }

    fn run_until_killed(&mut self, kill: Kill) -> Checked<Landed> {
        let script = self.script.clone();
        let (killer, progress) = (script.killer.clone(), &script.progress);
        let _tripwire = match kill.aim {
            Aim::ChangingUrl => Some("store"),
            Aim::Preparing => Some("disks"),
            _ => None,
        }
        .map(|folder| {
            Tripwire::start(&self.root.path().join(folder), move || {
                if kill.aim == Aim::ChangingUrl || !killer.has_ranks() {
                    killer.pass(kill.aim);
                }
            })
        });
        let starts = progress.starts.load(SeqCst);
        self.start_missing_nodes();
        script.diary.note(format!("next: {kill:?}"));
        script.killer.arm(Some(kill));
        let comes_at_once = matches!(kill.aim, Aim::Restoring | Aim::Preparing);
        let patience = if comes_at_once { Duration::ZERO } else { PATIENCE };
        let mut started = None;
        self.wait("the kill has landed", |job| {
            // Looked at first, as a node that has exited may be the kill's doing.
            let exited = job.nodes.iter().flatten().position(|node| !node.process.is_running());
            let is_armed = script.killer.armed().is_some();
            if let Some(node) = exited.filter(|_| is_armed) {
                return Err(format!("node {node} exited by itself"));
            }
            if progress.starts.load(SeqCst) > starts
                && started.get_or_insert_with(Instant::now).elapsed() >= patience
            {
                script.killer.aim_at_a_save();
            }
            Ok(script.killer.take_landed())
        })
    }

    /// Lets the job start once more, save and succeed.
    pub fn finish(&mut self) -> Checked {
        let script = self.script.clone();
        let progress = &script.progress;
        let starts = progress.starts.load(SeqCst);
        self.start_missing_nodes();
        self.wait("the job has started again", |job| {
            match job.nodes.iter().flatten().position(|node| !node.process.is_running()) {
                Some(node) => Err(format!("node {node} exited by itself")),
                None => Ok((progress.starts.load(SeqCst) > starts).then_some(())),
            }
        })?;
        progress.should_finish.store(true, SeqCst);
        let codes = self.wait_for_exits(&Vec::from_iter(0..self.nodes.len()))?;
        if codes.iter().any(|code| *code != 0) || !self.note_last_save() {
            return Err(format!("the job did not finish: its nodes exited with {codes:?}"));
        }
        let mut judge = script.judge.lock().unwrap();
        if let Some(contents) = judge.check_store()? {
            judge.check_plain_files(&contents)?;
            judge.check_tidy_store(&contents)?;
        }
        (0..self.nodes.len()).try_for_each(|node| judge.check_tidy_disk(self.disk(node)))
    }

    /// Returns whether the ranks ended with a save.
    fn note_last_save(&self) -> bool {
        let save = self.script.progress.ended_with.lock().unwrap().take();
        save.inspect(|save| self.script.judge.lock().unwrap().ended_with(*save)).is_some()
    }

    fn disk(&self, node: usize) -> &Path {
        self.script.dirs[node].parent().unwrap()
    }

    fn start_missing_nodes(&mut self) {
        for node in 0..self.nodes.len() {
            if self.nodes[node].is_none() {
                self.lives += 1;
                let mut command = self.command(node);
                std::fs::create_dir_all(self.disk(node)).unwrap();
                self.script.diary.note(format!("node {node} starts"));
                self.script.killer.add_node(node, self.lives, || {
                    let process = Process::spawn(&mut command);
                    self.nodes[node].insert(Node { process, read: 0 }).process.pid()
                });
            }
        }
    }

    fn command(&self, node: usize) -> Command {
        let Scenario { layout, place, keep_generations, habits, .. } = self.script.scenario;
        let hosts: Vec<_> = (1..=layout.nodes).map(|node| format!("127.0.0.{node}")).collect();
        let mut command = trainit();
        command.current_dir(self.disk(node)).env("LIFE", self.lives.to_string());
        // A killed node leaves its runtime files there.
        command.env("TMPDIR", self.root.path().join("tmp"));
        command.args([
            format!("--hosts={}", hosts.join(",")),
            format!("--node-rank={node}"),
            format!("--nproc-per-node={}", layout.ranks_per_node),
            format!("--gang-port={}", self.port),
            format!("--base-port={}", self.port + 1),
            "--max-restarts=20".into(),
        ]);
        if let Some(store) = &self.store {
            command.arg(format!("--checkpoint=out={}", store.url()));
            command.arg(format!("--keep-checkpoints={keep_generations}"));
        } else if place == Place::NoUrl {
            command.arg("--checkpoint=out");
        }
        if let (Some(Store::Folder(bucket, _)), Some(proxy)) = (&self.store, &self.proxy) {
            let endpoint = format!("http://127.0.0.1:{}", proxy.port);
            bucket.minio.aim(&mut command).env("AWS_ENDPOINT_URL", endpoint);
        }
        command.args(["--log-level=debug", "--", &PYTHON, "-IS"]).arg(repo("tests/kills/rank.py"));
        command.args([self.leads.port.to_string(), habits.saves_on_sigterm.to_string()]);
        command
    }

    fn wait_for_exits(&mut self, nodes: &[usize]) -> Checked<Vec<i32>> {
        fn process(job: &Job, node: usize) -> &Process {
            &job.nodes[node].as_ref().unwrap().process
        }
        self.wait(&format!("nodes {nodes:?} have exited"), |job| {
            Ok(nodes.iter().all(|&node| !process(job, node).is_running()).then_some(()))
        })?;
        let codes = nodes.iter().map(|&node| process(self, node).wait().code).collect();
        self.read_logs();
        nodes.iter().for_each(|&node| self.nodes[node] = None);
        Ok(codes)
    }

    fn wait<T>(
        &mut self,
        what: &str,
        mut look: impl FnMut(&Self) -> Checked<Option<T>>,
    ) -> Checked<T> {
        let began = Instant::now();
        while began.elapsed() < DEADLINE {
            self.read_logs();
            self.script.diary.so_far()?;
            if let Some(found) = look(self)? {
                return Ok(found);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        Err(format!("gave up waiting until {what}"))
    }

    fn read_logs(&mut self) {
        for (number, node) in self.nodes.iter_mut().enumerate() {
            let Some(Node { process, read }) = node else { continue };
            let log = process.stderr();
            for line in log[*read..].split_inclusive('\n').filter(|line| line.ends_with('\n')) {
                *read += line.len();
                self.script.diary.note(format!("  node {number}: {}", line.trim_end()));
                self.script.judge.lock().unwrap().read_log(line);
            }
        }
    }

    /// Ends the nodes, and keeps their disks with the diary. Returns where.
    pub fn keep_evidence(mut self) -> PathBuf {
        self.script.killer.arm(None);
        self.read_logs();
        self.nodes.clear();
        let story = format!("{:#?}\n{}", self.script.scenario, self.script.diary.text());
        std::fs::write(self.root.path().join("diary"), story).unwrap();
        self.root.keep()
    }
}
