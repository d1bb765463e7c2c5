//! A store, any number of disks, and the jobs that run on them.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::kill;
use nix::sys::stat::Mode;

use crate::support::{
    Finished, Process, Signal, binary, free_ports, repo, run, trainit, unique, wait_until,
};

pub const MANIFESTS: &str = ".trainit-checkpoints/generations";
/// No test has more ranks.
const SEATS: usize = 4;

/// A disk is a folder of the site, and the working directory of the nodes that it is given to.
pub struct Site {
    /// `None` leaves `--checkpoint` without one.
    pub url: Option<String>,
    pub env: Vec<(String, String)>,
    /// Stands between trainit and the ranks' shell.
    pub launcher: Vec<String>,
    /// What a rank runs, with the functions of `rank.sh`.
    pub script: String,
    /// Holds the mount namespace in which the nodes run.
    mounts: Option<Process>,
    root: PathBuf,
    _dir: tempfile::TempDir,
}

impl Site {
    pub fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().canonicalize().unwrap();
        Self {
            url: Some(format!("{}/store", root.display())),
            env: Vec::new(),
            launcher: Vec::new(),
            script: "obey $NODE".into(),
            mounts: None,
            root,
            _dir: dir,
        }
    }

    pub fn set_env(&mut self, name: &str, value: impl ToString) {
        self.env.push((name.into(), value.to_string()));
    }

    /// Gives all later jobs a job file, with these further keys of `checkpoint`.
    pub fn describe_saves(&mut self, keys: &str) {
        let file = self.root.join(unique("job") + ".yaml");
        fs::write(&file, format!("checkpoint: {{dir: out, {keys}}}\n")).unwrap();
        self.set_env("TRAINIT_FILE", file.display());
    }

    /// Runs `script` in a mount namespace, in which all later nodes run too.
    pub fn mount(&mut self, script: &str) {
        let unshared = || {
            let mut command = Command::new("unshare");
            command.arg("--mount").current_dir(&self.root).envs(self.env.clone());
            command
        };
        if run(unshared().arg("true")).code != 0 {
            crate::support::cannot_run("mount namespaces are needed");
        }
        let script = format!("{script}\necho mounted; sleep 1000");
        let holder = Process::spawn(unshared().args(["sh", "-ec", &script]));
        holder.wait_for("mounted");
        self.mounts = Some(holder);
    }

    /// As the nodes see it.
    pub fn path(&self, name: &str) -> PathBuf {
        match &self.mounts {
            Some(holder) => format!("/proc/{}/cwd/{name}", holder.pid()).into(),
            None => self.root.join(name),
        }
    }

    /// With the site's mounts, and no other variables than the site's and a bare node's.
    fn inside(&self, program: &Path, dir: &Path) -> Command {
        let mut command = Command::new(if self.mounts.is_some() { "nsenter" } else { "env" });
        if let Some(holder) = &self.mounts {
            command.arg(format!("--mount=/proc/{}/ns/mnt", holder.pid())).arg("env");
        }
        command.arg("-C").arg(dir).arg(program).env_clear();
        command.envs(trainit().get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.envs(self.env.clone());
        command
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let ended = run(self.inside("sh".as_ref(), &self.root).args(["-ec", script]));
        ended.assert_success().stdout.trim_end().into()
    }

    /// Starts a node on each of the `disks`, as in `"a b"`, and waits for the ranks.
    #[track_caller]
    pub fn start(&self, disks: &str, options: &str) -> Job<'_> {
        let mut job = self.spawn(disks, options);
        job.next_attempt();
        job
    }

    pub fn spawn(&self, disks: &str, options: &str) -> Job<'_> {
        let mut job = self.plan(disks.split(' ').count(), options);
        disks.split(' ').enumerate().for_each(|(rank, disk)| job.add(rank, disk));
        job
    }

    /// A job of which no node runs yet.
    pub fn plan(&self, size: usize, options: &str) -> Job<'_> {
        let orders = self.root.join(unique("orders"));
        fs::create_dir(&orders).unwrap();
        let open_seat = |seat| {
            let fifo = orders.join(format!("seat-{seat}"));
            nix::unistd::mkfifo(&fifo, Mode::S_IRWXU).unwrap();
            File::options().read(true).write(true).open(fifo).unwrap()
        };
        Job {
            site: self,
            size,
            port: free_ports(8),
            options: options.into(),
            seats: (0..SEATS).map(open_seat).collect(),
            orders,
            sent: Cell::new(0),
            nodes: Vec::new(),
            replaced: Vec::new(),
            resumes_from: String::new(),
        }
    }

    /// A whole job that commits each of these steps as a generation.
    #[track_caller]
    pub fn train(&self, disks: &str, options: &str, steps: &[u32]) -> Vec<Finished> {
        let job = self.start(disks, options);
        for &step in steps {
            job.commit(step);
        }
        job.end()
    }

    /// A whole job in which every rank runs `script`.
    #[track_caller]
    pub fn run(&self, disks: &str, options: &str, script: &str) -> Vec<Finished> {
        let job = self.start(disks, options);
        job.on_all(script);
        job.end()
    }

    /// What the script sees on that disk.
    pub fn dir(&self, disk: &str) -> String {
        tree(&self.path(disk).join("out"))
    }

    /// What trainit has moved out of that disk's checkpoint folder as `torn` or `kept`.
    pub fn set_aside(&self, disk: &str, how: &str) -> Vec<String> {
        let folder = self.path(disk).join(".trainit-for-out.checkpoint").join(how);
        names(&folder).iter().map(|time| tree(&folder.join(time))).collect()
    }

    /// What another tool sees in a local store.
    pub fn plain_files(&self) -> String {
        tree(&self.path("store"))
    }

    /// The numbers of the manifests in a local store.
    pub fn generations(&self) -> Vec<u64> {
        let names = names(&self.path("store").join(MANIFESTS));
        names.iter().filter_map(|name| name.strip_suffix(".json")?.parse().ok()).collect()
    }

    /// What `trainit fetch` gives.
    #[track_caller]
    pub fn latest(&self) -> String {
        let dest = self.root.join(unique("fetched"));
        let url = self.url.as_ref().unwrap();
        run(trainit().envs(self.env.clone()).args(["fetch", url]).arg(&dest)).assert_success();
        tree(&dest)
    }

    /// What `--resume` gives a new machine.
    #[track_caller]
    pub fn generation(&self, number: u64) -> String {
        let disk = unique("new");
        self.run(&disk, &format!("--resume {number}"), "");
        self.dir(&disk)
    }
}

pub struct Node {
    pub process: Process,
    dir: PathBuf,
    attempts: usize,
}

impl std::ops::Deref for Node {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

pub struct Job<'s> {
    pub nodes: Vec<Node>,
    /// The ranks' `TRAINIT_RESUME_FROM`, below the node's disk, or `nothing`.
    pub resumes_from: String,
    site: &'s Site,
    size: usize,
    port: u16,
    options: String,
    orders: PathBuf,
    seats: Vec<File>,
    sent: Cell<u32>,
    /// A test that fails shows their logs too.
    replaced: Vec<Node>,
}

impl Job<'_> {
    fn node(&self, rank: usize, disk: &str) -> Node {
        let (site, dir) = (self.site, self.site.root.join(disk));
        fs::create_dir_all(site.path(disk)).unwrap();
        let mut command = site.inside(binary(), &dir);
        command.env("NODE", rank.to_string()).env("ORDERS", &self.orders);
        command.env("FUNCTIONS", repo("tests/checkpoints/rank.sh"));
        let hosts = Vec::from_iter((1..=self.size).map(|node| format!("127.0.0.{node}")));
        let mut options = format!("--gang-port {} --base-port {}", self.port, self.port + 1);
        if self.options.contains("--hosts") {
            options += &format!(" --host-index {rank}");
        } else {
            options += &format!(" --hosts {} --node-rank {rank}", hosts.join(","));
        }
        command.args(options.split(' ')).args(self.options.split_whitespace());
        command.arg("--checkpoint");
        command.arg(site.url.as_ref().map_or("out".into(), |url| format!("out={url}")));
        command.arg("--").args(&site.launcher);
        command.args(["sh", "-c", &format!(". \"$FUNCTIONS\"; {}", site.script)]);
        Node { process: Process::spawn(&mut command), dir, attempts: 0 }
    }

    pub fn add(&mut self, rank: usize, disk: &str) {
        self.nodes.push(self.node(rank, disk));
    }

    pub fn leader(&self) -> &Process {
        &self.nodes[0]
    }

    /// Waits until every node's rank has started once more, and returns `resumes_from`.
    #[track_caller]
    pub fn next_attempt(&mut self) -> &str {
        let mut paths = Vec::new();
        for node in &mut self.nodes {
            node.attempts += 1;
            let line = node.wait_for_count(UP, node.attempts).swap_remove(node.attempts - 1);
            let path = line.split_once(UP).unwrap().1;
            let below = path.strip_prefix(&format!("{}/", node.dir.display()));
            assert!(below.is_some() || path == "nothing", "{path} is not on the node's disk");
            paths.push(below.unwrap_or(path).to_owned());
        }
        assert!(paths.iter().all(|path| *path == paths[0]), "the ranks differ: {paths:?}");
        self.resumes_from = paths.swap_remove(0);
        &self.resumes_from
    }

    /// Has a rank run `script`, and does not wait. Returns the file that appears after it.
    pub fn tell(&self, seat: usize, script: &str) -> PathBuf {
        let order = self.orders.join(self.sent.replace(self.sent.get() + 1).to_string());
        fs::write(&order, script).unwrap();
        (&self.seats[seat]).write_all(format!("{}\n", order.display()).as_bytes()).unwrap();
        order.with_extension("done")
    }

    #[track_caller]
    fn wait_until_done(&self, done: &Path) {
        let has_ended = || !self.nodes.iter().any(|node| node.is_running());
        wait_until("the rank has done it", || done.exists() || has_ended());
        assert!(done.exists(), "the job ended first");
    }

    #[track_caller]
    pub fn on(&self, seat: usize, script: &str) {
        self.wait_until_done(&self.tell(seat, script));
    }

    #[track_caller]
    pub fn on_all(&self, script: &str) {
        for done in Vec::from_iter((0..self.size).map(|seat| self.tell(seat, script))) {
            self.wait_until_done(&done);
        }
    }

    /// Each rank writes its file, and then the leader writes the marker.
    #[track_caller]
    pub fn save(&self, step: u32) {
        self.on_all(&format!("part {step}"));
        self.on(0, &format!("mark {step}"));
    }

    /// Returns the number of the generation.
    #[track_caller]
    pub fn commit(&self, step: u32) -> u64 {
        self.save(step);
        self.wait_until_safe(&format!("step-{step}"))
    }

    #[track_caller]
    pub fn wait_until_safe(&self, save: &str) -> u64 {
        number_after("generation ", &self.leader().wait_for(&format!("(`{save}`) is safe at")))
    }

    /// Needs `--log-level debug` if the job has a URL.
    #[track_caller]
    pub fn wait_until_whole(&self, save: &str) {
        self.leader().wait_for(&format!("`{save}` is whole"));
    }

    pub fn commits(&self) -> usize {
        self.leader().stderr().matches("is safe at").count()
    }

    pub fn signal_everything_on(&self, rank: usize, signal: Signal) {
        let node = &self.nodes[rank];
        // A short-lived process may have ended by itself.
        node.descendants().into_iter().chain([node.pid()]).for_each(|pid| _ = kill(pid, signal));
    }

    /// As a power cut would: no process gets to act on another's death.
    pub fn kill(&self, rank: usize) {
        self.signal_everything_on(rank, Signal::SIGSTOP);
        self.signal_everything_on(rank, Signal::SIGKILL);
        self.nodes[rank].wait();
    }

    /// Kills every node, the leader first so that it judges nothing more.
    pub fn kill_all(self) {
        (0..self.size).for_each(|rank| self.kill(rank));
    }

    /// Starts a killed node again with the same command.
    pub fn bring_back(&mut self, rank: usize, disk: &str) {
        let node = self.node(rank, disk);
        self.replaced.push(std::mem::replace(&mut self.nodes[rank], node));
    }

    pub fn let_ranks_exit(&self) {
        (0..self.size).for_each(|seat| drop(self.tell(seat, "exit 0")));
    }

    /// The ranks exit 0, and so must the job.
    #[track_caller]
    pub fn end(&self) -> Vec<Finished> {
        self.let_ranks_exit();
        self.ends_with(0, "")
    }

    #[track_caller]
    pub fn ends_with(&self, code: i32, saying: &str) -> Vec<Finished> {
        let ended = Vec::from_iter(self.nodes.iter().map(|node| node.wait()));
        for node in &ended {
            node.assert_code(code).assert_stderr_has(saying);
        }
        ended
    }

    /// The job fails before any rank has started.
    #[track_caller]
    pub fn is_refused(&self, code: i32, saying: &str) -> Vec<Finished> {
        for node in &self.nodes {
            wait_until("it starts or ends", || node.stdout().contains(UP) || !node.is_running());
            assert!(!node.stdout().contains(UP), "the script was started");
        }
        self.ends_with(code, saying)
    }
}

const UP: &str = "up, resuming from ";

#[track_caller]
pub fn number_after(words: &str, text: &str) -> u64 {
    let rest = text.split_once(words).unwrap_or_else(|| panic!("no {words:?} in {text}")).1;
    rest.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse().unwrap()
}

/// Sorted. None if the folder is not there.
pub fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.map(|it| it.file_name().into_string().unwrap()));
    names.sort();
    names
}

/// As `file=text link->target empty/`, without trainit's bookkeeping. A large file shows as its
/// letters and its size, as in `x*512K`.
pub fn tree(root: &Path) -> String {
    let is_users = |it: &walkdir::DirEntry| !it.file_name().as_bytes().starts_with(b".trainit");
    let walk = walkdir::WalkDir::new(root).min_depth(1).sort_by_file_name();
    // What is removed during the walk is left out.
    let entries = walk.into_iter().filter_entry(is_users).flatten().filter_map(|entry| {
        let path = entry.path();
        let name = path.strip_prefix(root).unwrap().as_os_str().as_bytes().escape_ascii();
        if entry.file_type().is_symlink() {
            return Some(format!("{name}->{}", fs::read_link(path).ok()?.display()));
        }
        if entry.file_type().is_dir() {
            return fs::read_dir(path).ok()?.next().is_none().then(|| format!("{name}/"));
        }
        let bytes = fs::read(path).ok()?;
        if bytes.len() < 1024 {
            return Some(format!("{name}={}", bytes.trim_ascii_end().escape_ascii()));
        }
        let mut letters =
            Vec::from_iter(bytes.chunks(1024).flat_map(|it| [it[0], it[it.len() - 1]]));
        letters.dedup();
        Some(format!("{name}={}*{}K", letters.escape_ascii(), bytes.len() / 1024))
    });
    Vec::from_iter(entries).join(" ")
}
