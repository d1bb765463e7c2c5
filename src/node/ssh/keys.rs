//! The ssh keys of one node in one job. Private keys never leave the run directory.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::Path;
use std::rc::Rc;

use ring::signature::{Ed25519KeyPair, KeyPair};
use ssh_key::private::{Ed25519Keypair, Ed25519PrivateKey};
use ssh_key::public::Ed25519PublicKey;
use ssh_key::{LineEnding, PrivateKey, PublicKey};

use crate::base::error::{Context, Result};
use crate::gang;
use crate::node::process::run_dir::RunDir;

pub const HOST_KEY: &str = "host_key";
const LOGIN_KEY: &str = "login_key";
/// Holds the leader's key.
pub const LEADER_LOGIN: &str = "authorized_leader";
/// Holds this node's own key, while it tests its sshd.
pub const TEST_LOGIN: &str = "authorized_test";

pub struct Keys {
    pub run_dir: Rc<RunDir>,
    pub host: String,
    pub login: String,
}

impl Keys {
    pub fn generate(run_dir: Rc<RunDir>) -> Result<Self> {
        let (host, login) = (generate(&run_dir, HOST_KEY)?, generate(&run_dir, LOGIN_KEY)?);
        Ok(Self { run_dir, host, login })
    }

    pub fn authorise_leader(&self, key: &str) -> Result<()> {
        self.authorise(LEADER_LOGIN, key)
    }

    pub(super) fn authorise(&self, file: &str, key: &str) -> Result<()> {
        // The shell level keeps bash from running ~/.bashrc, whose output would corrupt the session.
        let line = format!("environment=\"SHLVL=1\" {}\n", normalise(key)?);
        self.run_dir.write(file, line).map(drop)
    }

    /// The command that logs in to `sshd`, trusting its host key alone and ignoring all of `~/.ssh`.
    pub fn ssh_command(
        &self,
        ssh: &Path,
        sshd: &gang::Sshd,
        address: IpAddr,
        gang::NodeId(id): gang::NodeId,
    ) -> Result<Vec<OsString>> {
        let alias = format!("trainit-node-{id}");
        let entry = format!("{alias} {}\n", normalise(&sshd.host_key)?);
        let known_hosts = self.run_dir.write(&format!("known_host_{id}"), entry)?;
        let options = [
            format!("IdentityFile={}", quote(&self.run_dir.path().join(LOGIN_KEY))),
            format!("UserKnownHostsFile={}", quote(&known_hosts)),
            format!("HostKeyAlias={alias}"),
            "GlobalKnownHostsFile=/dev/null".into(),
            "StrictHostKeyChecking=yes".into(),
            "CheckHostIP=no".into(),
            "IdentitiesOnly=yes".into(),
            "BatchMode=yes".into(),
            "ConnectTimeout=20".into(),
            "LogLevel=ERROR".into(),
            // The default of OpenSSH 9 costs a tenth of a second for each login.
            "KexAlgorithms=curve25519-sha256@libssh.org".into(),
        ];
        let mut argv = vec![ssh.into()];
        let (port, address) = (sshd.port.to_string(), address.to_string());
        argv.extend(["-F", "/dev/null", "-T", "-p", &port, "-l", &sshd.user].map(OsString::from));
        argv.extend(options.into_iter().flat_map(|option| ["-o".into(), option.into()]));
        argv.extend(["--".into(), address.into()]);
        Ok(argv)
    }
}

/// A path as OpenSSH's options take it.
pub(super) fn quote(path: &Path) -> String {
    format!("\"{}\"", path.display()).replace('%', "%%")
}

/// Parses and rewrites a peer's key, so that it cannot carry options or a second line.
fn normalise(key: &str) -> Result<String> {
    let rewritten = PublicKey::from_openssh(key)
        .and_then(|key| PublicKey::from(key.key_data().clone()).to_openssh());
    rewritten.or_infrastructure("reading a peer's ssh key")
}

/// Writes the private key and returns the public one.
fn generate(run_dir: &RunDir, name: &str) -> Result<String> {
    let doing = "making an ssh key";
    let seed: [u8; 32] =
        ring::rand::generate(&ring::rand::SystemRandom::new()).or_infrastructure(doing)?.expose();
    let derived = Ed25519KeyPair::from_seed_unchecked(&seed).or_infrastructure(doing)?;
    let public =
        Ed25519PublicKey::try_from(derived.public_key().as_ref()).or_infrastructure(doing)?;
    let key =
        PrivateKey::from(Ed25519Keypair { public, private: Ed25519PrivateKey::from_bytes(&seed) });
    run_dir.write(name, key.to_openssh(LineEnding::LF).or_infrastructure(doing)?.as_bytes())?;
    key.public_key().to_openssh().or_infrastructure(doing)
}
