//! A real S3 server on loopback.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::{Finished, Process, free_port, need, run, wait_until};

const KEY: &str = "minio-test-key";

/// The command for a server that calls nobody. Its last argument must be its disk.
pub fn minio_server(address: &str, home: &Path, key: &str, secret: &str) -> Command {
    let mut server = Command::new(need("minio").join("bin/minio"));
    server.args(["server", "--address", address]).env_clear().env("HOME", home);
    server.envs([("MINIO_ROOT_USER", key), ("MINIO_ROOT_PASSWORD", secret), ("CI", "true")]);
    server.envs(["MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"].map(|it| (it, "off")));
    server
}

/// A MinIO with the bucket `bucket`. Dropping it removes the server and its disk.
pub struct Minio {
    pub port: u16,
    /// `http://host:port`.
    pub url: String,
    pub server: Process,
    prefix: PathBuf,
    _dir: TempDir,
}

impl Minio {
    pub fn start() -> Self {
        let (prefix, port, dir) = (need("minio"), free_port(), tempfile::tempdir().unwrap());
        let address = format!("127.0.0.1:{port}");
        let mut server = minio_server(&address, dir.path(), KEY, KEY);
        let server = Process::spawn(server.arg(dir.path().join("disk")));
        let minio = Self { port, url: format!("http://{address}"), server, prefix, _dir: dir };
        wait_until("MinIO has made the bucket", || minio.s5cmd(&["mb", "s3://bucket"]).code == 0);
        minio
    }

    /// Gives a command this server's address and keys.
    pub fn aim<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.envs([
            ("AWS_ACCESS_KEY_ID", KEY),
            ("AWS_SECRET_ACCESS_KEY", KEY),
            ("AWS_ENDPOINT_URL", &self.url),
            ("AWS_REGION", "us-east-1"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
        ])
    }

    /// An independent client.
    pub fn s5cmd(&self, args: &[&str]) -> Finished {
        let mut client = Command::new(self.prefix.join("bin/s5cmd"));
        client.env_clear().args(["--retry-count=0", "--endpoint-url", &self.url]).args(args);
        run(self.aim(&mut client))
    }

    /// The objects below a folder of the bucket, by their paths within it.
    #[track_caller]
    pub fn list(&self, folder: &str) -> Vec<String> {
        let prefix = format!("s3://bucket/{folder}/");
        let listed = self.s5cmd(&["ls", "--show-fullpath", &format!("{prefix}*")]);
        if !listed.stderr.contains("no object found") {
            listed.assert_success();
        }
        listed.stdout.lines().map(|url| url.strip_prefix(&prefix).unwrap().into()).collect()
    }
}
