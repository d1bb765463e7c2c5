//! An operator's machine and plain hosts, each a container.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Deserialize;

use crate::support::{Finished, Node, NodeSpec, Process, Rig, docker, repo, run, wait_until};

pub const PASSWORD: &str = "s3cret 'pass' $word";
/// Name, user, port and way of logging in, as in the examples. The users' shells differ too.
const HOSTS: [[&str; 4]; 3] = [
    ["node1", "ada", "22", "key"],
    ["node2", "bob", "2222", "key"],
    ["node3", "cleo", "2200", "password"],
];
const HOST_LINES: [&str; 3] = [
    "{address: node1, user: ada}",
    "{address: node2, user: bob, ssh-port: 2222}",
    "{address: node3, user: cleo, ssh-port: 2200}",
];

pub struct Site {
    pub hosts: Vec<Node>,
    /// Also the examples' `mirror`. It works in `/shared/work`.
    pub operator: Node,
    pub rig: Rig,
}

/// How `probe.py` was started.
#[derive(Debug, Deserialize)]
pub struct Probe {
    pub host: String,
    pub pid: u32,
    pub cwd: String,
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
}

impl Site {
    pub fn new(hosts: usize) -> Self {
        Self::with(hosts, |host| host)
    }

    pub fn with(hosts: usize, adapt: impl Fn(NodeSpec) -> NodeSpec) -> Self {
        let rig = Rig::new("image-fleet");
        rig.write("password", PASSWORD);
        for folder in ["probes", "work"].map(|name| rig.shared().join(name)) {
            fs::create_dir(&folder).unwrap();
            fs::set_permissions(folder, fs::Permissions::from_mode(0o777)).unwrap();
        }
        let keys = "ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id_ed25519 && cp ~/.ssh/*.pub /shared/key.pub";
        let operator = machine(&rig, "mirror")
            .options(["--init", "--workdir=/shared/work"])
            .entrypoint("sh")
            .args(["-c", &format!("{keys} && echo ready && exec sleep infinity")])
            .start();
        operator.wait_for("ready");
        let mut site = Self { hosts: Vec::new(), operator, rig };
        site.hosts = (0..hosts).map(|index| adapt(site.host(index)).start()).collect();
        site.hosts.iter().for_each(|host| drop(host.wait_for("Server listening")));
        site
    }

    pub fn host(&self, index: usize) -> NodeSpec {
        let [name, arguments @ ..] = HOSTS[index];
        // Volumes, because some storage drivers are slow to write and run a large binary.
        let machine = machine(&self.rig, name).options(["--volume=/home", "--volume=/var/tmp"]);
        machine.entrypoint("/programs/host.sh").args(arguments)
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.rig.shared().join("work").join(path)
    }

    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        self.rig.write(&format!("work/{path}"), content);
    }

    pub fn read(&self, path: impl AsRef<Path>) -> String {
        let path = self.path("").join(path);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
    }

    /// Writes `job.yaml` for the first hosts.
    pub fn job(&self, hosts: usize, rest: &str) {
        self.write("job.yaml", format!("hosts: [{}]\n{rest}\n", HOST_LINES[..hosts].join(", ")));
    }

    pub fn copy_example(&self, name: &str) {
        let example = repo(&format!("examples/fleet/{name}/."));
        run(Command::new("cp").arg("-r").arg(example).arg(self.path(""))).assert_success();
    }

    /// A shell command on the operator's machine, which must succeed.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        self.operator.exec(["sh", "-ec", script]).assert_success().stdout.clone()
    }

    /// A shell command on a host, as root, which must succeed.
    #[track_caller]
    pub fn on(&self, host: usize, script: &str) -> String {
        self.hosts[host].exec(["sh", "-ec", script]).assert_success().stdout.clone()
    }

    /// Starts `trainit fleet` with a password file, and notes its pid for `signal`.
    pub fn start(&self, args: &[&str]) -> Process {
        let script =
            r#"echo $$ >/tmp/pid; exec trainit fleet --password-file /shared/password "$@""#;
        Process::spawn(docker(["exec", &self.operator.id, "sh", "-c", script, "sh"]).args(args))
    }

    /// `line` is split at spaces.
    #[track_caller]
    pub fn fleet(&self, line: &str) -> Finished {
        self.start(&line.split(' ').collect::<Vec<_>>()).wait()
    }

    /// On a terminal, where the password is typed. All that it shows is in `stdout`.
    #[track_caller]
    pub fn fleet_on_a_terminal(&self, line: &str) -> Finished {
        let typist = ["python3", "/programs/typist.py", "trainit", "fleet"];
        self.operator.exec(typist.into_iter().chain(line.split(' ')))
    }

    /// Signals the latest `trainit fleet`.
    pub fn signal(&self, name: &str) {
        self.shell(&format!("kill -{name} $(cat /tmp/pid)"));
    }

    /// Waits for this many probes and forgets them. They come by host, then by arguments.
    pub fn probes(&self, count: usize) -> Vec<Probe> {
        let reports = || {
            let entries = fs::read_dir(self.rig.shared().join("probes")).unwrap().flatten();
            entries.filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'))
        };
        wait_until(&format!("{count} probes are up"), || reports().count() >= count);
        let take = |entry: fs::DirEntry| {
            let text = fs::read_to_string(entry.path()).unwrap();
            fs::remove_file(entry.path()).unwrap();
            serde_json::from_str(&text).unwrap()
        };
        let mut probes: Vec<Probe> = reports().map(take).collect();
        probes.sort_by(|a, b| (&a.host, &a.argv).cmp(&(&b.host, &b.argv)));
        assert_eq!(probes.len(), count, "{probes:#?}");
        probes
    }

    pub fn let_probes_end(&self) {
        self.rig.write("exit", "");
    }

    pub fn hold_probes(&self) {
        fs::remove_file(self.rig.shared().join("exit")).unwrap();
    }

    /// Waits until the hosts' users have no process left.
    #[track_caller]
    pub fn assert_hosts_are_idle(&self) {
        for host in &self.hosts {
            let is_idle = || host.exec(["pgrep", "-u", "ada,bob,cleo"]).code == 1;
            wait_until(&format!("{} is idle", host.name), is_idle);
        }
    }

    pub fn results(&self) -> Vec<BTreeMap<String, String>> {
        rows(&self.path("results.csv"))
    }

    /// The record of the run in the last row of the results.
    pub fn last_record(&self) -> PathBuf {
        self.path(self.results().last().unwrap()["record"].trim_start_matches("/shared/work/"))
    }
}

pub fn rows(csv: &Path) -> Vec<BTreeMap<String, String>> {
    csv::Reader::from_path(csv).unwrap().deserialize().map(Result::unwrap).collect()
}

fn machine(rig: &Rig, name: &str) -> NodeSpec {
    rig.node(name).mount(repo("tests/fleet/programs"), "/programs")
}

/// The host's row in the closing table, with single spaces and without its time.
#[track_caller]
pub fn row(finished: &Finished, host: &str) -> String {
    let (_, table) = finished.stdout.rsplit_once("RESULT").unwrap_or_else(|| panic!("{finished}"));
    let line = table.lines().find(|line| line.starts_with(&format!("{host} ")));
    let mut cells: Vec<_> =
        line.unwrap_or_else(|| panic!("{finished}")).split_whitespace().collect();
    cells.remove(2);
    cells[1..].join(" ")
}

#[track_caller]
pub fn assert_rows(finished: &Finished, starts: &[&str]) {
    for (index, start) in starts.iter().enumerate() {
        let row = row(finished, HOSTS[index][0]);
        assert!(row.starts_with(start), "{row:?} should start with {start:?}: {finished}");
    }
}
