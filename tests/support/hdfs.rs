//! A real HDFS on loopback.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::time::Duration;

use hdfs_native::WriteOptions;
use hdfs_native::sync::{Client, ClientBuilder};

use super::{Process, free_ports, need, repo, run, unique};

/// Three Java programs have to start, which takes minutes on a crowded machine.
pub(super) const START_DEADLINE: Duration = Duration::from_secs(400);

pub struct Hdfs {
    /// `hdfs://host:port`, with no slash at the end.
    pub url: String,
    /// The prefix that holds `bin/hadoop`.
    pub hadoop: PathBuf,
    /// Holds `conf/`, `data/`, and each server's `.log` and `.pid`. `None` for an existing cluster.
    pub dir: Option<PathBuf>,
    servers: Option<Process>,
}

impl Hdfs {
    /// One cluster for this test binary: the one at `TRAINIT_TEST_HDFS`, else a new one.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<Hdfs> = OnceLock::new();
        let hadoop = need("hadoop");
        SHARED.get_or_init(|| match std::env::var("TRAINIT_TEST_HDFS") {
            Ok(url) => {
                Self { url: url.trim_end_matches('/').into(), hadoop, dir: None, servers: None }
            }
            Err(_) => Self::launch(hadoop, &[]),
        })
    }

    /// The shared cluster, unless that is an existing one, whose web port is unknown.
    pub fn with_web() -> &'static Self {
        static OWN: OnceLock<Hdfs> = OnceLock::new();
        let shared = Some(Self::shared()).filter(|shared| shared.dir.is_some());
        shared.unwrap_or_else(|| OWN.get_or_init(|| Self::start(&[])))
    }

    /// The NameNode's. WebHDFS has the next, and the DataNode the three after that.
    pub fn port(&self) -> u16 {
        self.url.rsplit(':').next().unwrap().parse().unwrap()
    }

    /// A URL of this cluster, by way of WebHDFS.
    pub fn web(&self, url: &str) -> String {
        url.replace(&self.url, &format!("webhdfs://127.0.0.1:{}", self.port() + 1))
    }

    /// A cluster of the caller's own, with these `KEY=VALUE` settings in `hdfs-site.xml`.
    pub fn start(settings: &[&str]) -> Self {
        Self::launch(need("hadoop"), settings)
    }

    fn launch(hadoop: PathBuf, settings: &[&str]) -> Self {
        let dir = std::env::temp_dir().join(unique("trainit-hdfs"));
        // A static is never dropped, so the servers and their folder go when our pipe closes.
        let script = r#"dir=$1; shift; "$@"; rm -rf "$dir""#;
        let mut command = Command::new("sh");
        command.args(["-c", script, "hdfs"]).arg(&dir).arg(repo("scripts/hdfs"));
        command.args(["-e", "-p", &free_ports(5).to_string()]).arg(&dir).args(settings);
        command.env("HADOOP_PREFIX", &hadoop);
        let servers =
            Process::spawn_with_stdin(&mut command, Stdio::piped()).deadline(START_DEADLINE);
        let url = servers.wait_for("ready hdfs://").replace("ready ", "");
        Self { url, hadoop, dir: Some(dir), servers: Some(servers) }
    }

    /// `hadoop fs`, aimed at this cluster. Each run starts a JVM, so batch the work.
    pub fn fs(&self) -> Command {
        let mut command = Command::new(self.hadoop.join("bin/hadoop"));
        command.args(["fs", "-fs", &self.url]);
        command.envs(self.variables());
        command
    }

    /// What the `hadoop` command needs. It does not start without a `core-site.xml`.
    pub fn variables(&self) -> [(&'static str, PathBuf); 2] {
        static BARE: OnceLock<PathBuf> = OnceLock::new();
        let bare = || {
            let conf = Path::new(env!("CARGO_TARGET_TMPDIR")).join("bare-hadoop");
            std::fs::create_dir_all(&conf).unwrap();
            std::fs::write(conf.join("core-site.xml"), "<configuration/>").unwrap();
            conf
        };
        let conf = match &self.dir {
            Some(dir) => dir.join("conf"),
            None => BARE.get_or_init(bare).clone(),
        };
        [("HADOOP_HOME", self.hadoop.clone()), ("HADOOP_CONF_DIR", conf)]
    }

    /// For what would take a JVM each time, or what the command cannot do.
    pub fn client(&self) -> Client {
        ClientBuilder::new().with_url(&self.url).with_config_dir("/dev/null").build().unwrap()
    }

    pub fn write(&self, path: &str, content: &[u8]) {
        let client = self.client();
        let mut file = client.create(path, WriteOptions::default()).unwrap();
        file.write_all(content).unwrap();
        file.close().unwrap();
    }

    /// Uploads a file or folder under a new name in `/`, and returns its URL.
    pub fn put(&self, local: &Path) -> String {
        let name = local.file_name().unwrap().to_string_lossy();
        let url = format!("{}/{}-{name}", self.url, unique("trainit"));
        run(self.fs().arg("-put").arg(local).arg(&url)).assert_success();
        url
    }
}

impl Drop for Hdfs {
    fn drop(&mut self) {
        drop(self.servers.take());
        // A leftover folder fails no test.
        let _ = self.dir.as_ref().map(std::fs::remove_dir_all);
    }
}
