//! Jobs in real containers, on a network of their own that reaches nothing else.
//!
//! ```ignore
//! let rig = Rig::new("image-mpi");
//! let [a, b] = ["a", "b"].map(|name| rig.node(name).args(["--hosts=a,b", "--", "true"]).start());
//! b.wait().assert_success();
//! ```

use std::fs;
use std::net::Ipv4Addr;
use std::ops::Deref;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use tempfile::TempDir;

use super::{Finished, Process, Signal, binary, need, repo, run, unique, wait_until};

/// Where every node finds the binary under test.
pub const TRAINIT: &str = "/usr/local/bin/trainit";
/// Marks what the tests made, should a killed run leave some behind.
const LABEL: &str = "--label=trainit-lab";
/// Without ARP a node addresses frames to itself, and no peer knows its new address.
const CUT: &str = "ip link set dev eth0 address 02:00:00:00:00:01 arp off";

/// The image that the recipe `scripts/lab/NAME.sh` builds.
pub fn image(name: &str) -> String {
    fs::read_to_string(need(name).join("image")).unwrap().trim().into()
}

pub fn docker<S: AsRef<std::ffi::OsStr>>(args: impl IntoIterator<Item = S>) -> Command {
    let mut command = Command::new("docker");
    command.args(args);
    command
}

pub struct Rig {
    image: String,
    network: Arc<Network>,
}

/// Nodes hold it too, so that it is removed last.
struct Network {
    name: String,
    subnet: u8,
    hosts: Mutex<Vec<String>>,
    shared: TempDir,
}

impl Rig {
    /// `recipe` gives the nodes' image: `image-mpi`, `image-mpi-no-ssh`, `image-base`,
    /// `image-busybox`, `image-scratch` or any other that calls `image`.
    pub fn new(recipe: &str) -> Self {
        Self { image: image(recipe), network: Arc::new(Network::create()) }
    }

    /// The address that the node of this name has, or will have.
    pub fn address(&self, name: &str) -> Ipv4Addr {
        let mut hosts = self.network.hosts.lock().unwrap();
        let index = hosts.iter().position(|host| host == name).unwrap_or_else(|| {
            hosts.push(name.into());
            hosts.len() - 1
        });
        Ipv4Addr::new(10, 213, self.network.subnet, 10 + index as u8)
    }

    /// A folder that every node can write, as `/shared`.
    pub fn shared(&self) -> &Path {
        self.network.shared.path()
    }

    /// Writes an executable file that the nodes see as `/shared/PATH`.
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.shared().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        path
    }

    /// Like `write`, for a file that a running program may read at any moment.
    pub fn write_at_once(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::rename(self.write(&unique("draft"), content), self.shared().join(name)).unwrap();
    }

    /// A container whose host name and DNS name is `name`, and whose entrypoint is trainit.
    pub fn node(&self, name: &str) -> NodeSpec {
        // With loopback as the upstream server, a look-up never leaves this machine.
        // Older engines then drop the query for an unknown name, so do not wait long for it.
        let placement = vec![
            format!("--network={}", self.network.name),
            format!("--network-alias={name}"),
            format!("--ip={}", self.address(name)),
            format!("--hostname={name}"),
            "--dns=127.0.0.1".into(),
            "--dns-option=timeout:1".into(),
            "--dns-option=attempts:1".into(),
        ];
        let spec = NodeSpec {
            name: name.into(),
            image: self.image.clone(),
            placement,
            options: Vec::new(),
            args: Vec::new(),
            network: self.network.clone(),
        };
        spec.entrypoint(TRAINIT)
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .mount(binary(), TRAINIT)
            .option(format!("--volume={}:/shared", self.shared().display()))
    }

    /// Starts HDFS at `hdfs://hdfs:8020`, with a copy of the local `folder` as `/data`.
    pub fn hdfs(&self, folder: &Path) -> Node {
        let mut node = self
            .node("hdfs")
            .image(&image("image-base"))
            .mount(need("hadoop"), "/opt/hadoop")
            .mount(repo("scripts"), "/opt/scripts")
            .mount(folder, "/seed")
            .env("HADOOP_PREFIX", "/opt/hadoop")
            .env("HADOOP_CONF_DIR", "/hdfs/conf")
            .option("--tmpfs=/hdfs")
            .entrypoint("/opt/scripts/hdfs")
            .args(["-a", "hdfs", "/hdfs"])
            .start();
        node.process.deadline = super::hdfs::START_DEADLINE;
        node.wait_for("ready hdfs://");
        node.exec(["/opt/hadoop/bin/hadoop", "fs", "-put", "/seed", "/data"]).assert_success();
        node
    }
}

impl Network {
    fn create() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let shared = tempfile::tempdir().unwrap();
        fs::set_permissions(shared.path(), fs::Permissions::from_mode(0o777)).unwrap();
        let name = unique("trainit");
        // Fixed addresses need a named subnet, and Docker refuses one that is taken.
        for _ in 0..=u8::MAX {
            let subnet = (std::process::id() * 37 + NEXT.fetch_add(1, Ordering::Relaxed)) as u8;
            let range = format!("--subnet=10.213.{subnet}.0/24");
            let made = run(&mut docker(["network", "create", "--internal", LABEL, &range, &name]));
            if !made.stderr.contains("overlap") {
                made.assert_success();
                return Self { name, subnet, hosts: Mutex::default(), shared };
            }
        }
        panic!("every test subnet is taken; see `docker network ls --filter label=trainit-lab`");
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        run(&mut docker(["network", "rm", &self.name]));
    }
}

#[derive(Clone)]
#[must_use]
pub struct NodeSpec {
    name: String,
    image: String,
    placement: Vec<String>,
    options: Vec<String>,
    args: Vec<String>,
    network: Arc<Network>,
}

impl NodeSpec {
    pub fn image(mut self, image: &str) -> Self {
        self.image = image.into();
        self
    }

    /// An option of `docker create`, as one word: `--user=12345`. Of two, the later wins.
    pub fn option(mut self, option: impl Into<String>) -> Self {
        self.options.push(option.into());
        self
    }

    pub fn options<S: Into<String>>(self, options: impl IntoIterator<Item = S>) -> Self {
        options.into_iter().fold(self, Self::option)
    }

    pub fn entrypoint(self, program: &str) -> Self {
        self.option(format!("--entrypoint={program}"))
    }

    pub fn env(self, name: &str, value: impl std::fmt::Display) -> Self {
        self.option(format!("--env={name}={value}"))
    }

    /// Mounts a local file or folder read-only.
    pub fn mount(self, local: impl AsRef<Path>, inside: &str) -> Self {
        self.option(format!("--volume={}:{inside}:ro", local.as_ref().display()))
    }

    /// Mounts a prerequisite where it was installed, and puts its programs first on `PATH`.
    pub fn with_prefix(self, prefix: &Path) -> Self {
        let inside = prefix.to_str().unwrap();
        let path = format!("{inside}/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
        self.mount(prefix, inside).env("PATH", path)
    }

    /// Shares another node's network namespace and host name, as under host networking.
    pub fn beside(mut self, other: &Node) -> Self {
        other.wait_until_started();
        self.placement = vec![format!("--network=container:{}", other.id)];
        self
    }

    /// Appends arguments for the entrypoint.
    pub fn args<S: Into<String>>(mut self, args: impl IntoIterator<Item = S>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    #[track_caller]
    pub fn start(self) -> Node {
        let id = self.create();
        Node { process: attach(&id, &self.name), name: self.name, id, _network: self.network }
    }

    /// Starts it as `docker run -it` does. What is written to the file is typed.
    #[track_caller]
    pub fn start_on_terminal(mut self) -> (Node, fs::File) {
        self.options.push("-it".into());
        let id = self.create();
        let terminal = nix::pty::openpty(None, None).unwrap();
        let mut start = docker(["start", "--attach", "--interactive", &id]);
        let process = Process::spawn_with_stdin(&mut start, terminal.slave);
        (Node { process, name: self.name, id, _network: self.network }, terminal.master.into())
    }

    #[track_caller]
    fn create(&self) -> String {
        let id = unique(&format!("trainit-{}", self.name));
        let mut create = docker(["create", LABEL, "--name", &id]);
        create.args(&self.placement).args(&self.options).arg(&self.image).args(&self.args);
        run(&mut create).assert_success();
        id
    }
}

fn attach(id: &str, name: &str) -> Process {
    Process::spawn(&mut docker(["start", "--attach", id])).label(format!("node {name}"))
}

/// A container, removed on drop. It has the methods of `Process`: `wait_for`, `wait`, `stdout`...
pub struct Node {
    pub name: String,
    /// Docker's name for it.
    pub id: String,
    process: Process,
    _network: Arc<Network>,
}

impl Deref for Node {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl Node {
    /// Signals PID 1 alone, as a platform does.
    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        self.wait_until_started();
        let sent = run(&mut docker(["kill", "--signal", signal.as_str(), &self.id]));
        assert!(sent.code == 0, "{sent}\n{}", self.process);
    }

    /// Kills every process in it, and waits until they are gone.
    #[track_caller]
    pub fn kill(&self) -> Finished {
        self.signal(Signal::SIGKILL);
        self.wait()
    }

    /// Starts an ended container again, with its files and address. Its output starts afresh.
    #[track_caller]
    pub fn restart(&mut self) {
        self.wait();
        self.process = attach(&self.id, &self.name);
    }

    /// Drops its traffic both ways. Its link stays up and no connection is reset.
    #[track_caller]
    pub fn cut_off(&self) {
        self.change_network(CUT);
    }

    /// One helper cuts and mends, so that a slow Docker does not make the cut longer.
    #[track_caller]
    pub fn cut_off_for(&self, seconds: u32) {
        self.change_network(&format!("{CUT}; sleep {seconds}; {}", self.mend_command()));
    }

    /// Undoes `cut_off`.
    #[track_caller]
    pub fn reconnect(&self) {
        self.change_network(&self.mend_command());
    }

    #[track_caller]
    fn mend_command(&self) -> String {
        self.wait_until_started();
        let address = self.inspect("{{range .NetworkSettings.Networks}}{{.MacAddress}}{{end}}");
        format!("ip link set dev eth0 address {address} arp on")
    }

    #[track_caller]
    fn change_network(&self, script: &str) {
        self.wait_until_started();
        let tools = image("image-busybox");
        let network = format!("--network=container:{}", self.id);
        let mut helper = docker(["run", "--rm", LABEL, "--cap-add=NET_ADMIN", &network, &tools]);
        run(helper.args(["sh", "-ec", script])).assert_success();
    }

    #[track_caller]
    pub fn exec<S: AsRef<std::ffi::OsStr>>(&self, argv: impl IntoIterator<Item = S>) -> Finished {
        self.wait_until_started();
        run(docker(["exec", &self.id]).args(argv))
    }

    /// A text file of the container, running or ended.
    pub fn read(&self, path: &str) -> Option<String> {
        let folder = tempfile::tempdir().unwrap();
        let copy = folder.path().join("copy");
        run(docker(["cp", &format!("{}:{path}", self.id)]).arg(&copy));
        fs::read_to_string(copy).ok()
    }

    /// A Go template over `docker inspect`, such as `{{.State.OOMKilled}}`.
    #[track_caller]
    pub fn inspect(&self, template: &str) -> String {
        let found = run(&mut docker(["inspect", "--format", template, &self.id]));
        found.assert_success().stdout.trim().into()
    }

    #[track_caller]
    pub fn wait_until_started(&self) {
        wait_until(&format!("{} has started", self.name), || {
            !self.is_running() || self.inspect("{{.State.Running}}") == "true"
        });
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        run(&mut docker(["rm", "--force", "--volumes", &self.id]));
    }
}
