//! The image's sshd, run with a private configuration, and the command that it runs for a login.

use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use nix::unistd::{Uid, User};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStderr, Command};
use tokio::time::timeout;

use super::keys::{HOST_KEY, Keys, LEADER_LOGIN, TEST_LOGIN, quote};
use crate::base::error::{Context, Error, Result};
use crate::base::outcome::Exit;
use crate::base::words::quoted;
use crate::gang;
use crate::node::helper_socket::{self, Reply, Request};
use crate::node::process::command::pid_of;
use crate::node::process::environment::Environment;
use crate::node::process::off_loop;
use crate::node::process::run_dir::own_path;
use crate::node::process::stop::Tree;
use crate::os::runner;

const START_DEADLINE: Duration = Duration::from_secs(30);
const LOG_WAIT: Duration = Duration::from_millis(50);
/// Another process can take a free port between our finding it and sshd binding it.
const PORT_TRIES: u32 = 3;
/// The remote command that only proves that a login works.
const TEST_COMMAND: &str = "trainit-test-login";

pub struct Sshd {
    process: Child,
    log: Lines<BufReader<ChildStderr>>,
    pub offer: gang::Sshd,
}

impl Sshd {
    /// Starts sshd and logs in to it once: only that shows whether this user and container can.
    /// Also returns the ssh client that it logged in with.
    pub async fn start(
        keys: &Keys,
        env: &Environment,
        only: Option<IpAddr>,
        tree: &Tree,
    ) -> Result<(Self, PathBuf)> {
        let missing = |program| Error::settings(format!("the image has no {program}"));
        let own = env.clone();
        let find = move || {
            let usual = || Some(PathBuf::from("/usr/sbin/sshd")).filter(|path| path.exists());
            own.programs("sshd").find(|path| path.is_absolute()).or_else(usual)
        };
        let program = off_loop::read("looking for sshd on PATH", find).await?;
        let program = program.ok_or_else(|| missing("sshd"))?;
        let ssh = off_loop::program(env, "ssh").await?.ok_or_else(|| missing("ssh client"))?;
        let uid = Uid::effective();
        let user = User::from_uid(uid).ok().flatten();
        let user = user.ok_or_else(|| {
            Error::settings(format!("uid {uid} has no passwd entry, which sshd needs"))
        })?;
        if uid.is_root() {
            // Debian's sshd needs it, and leaves it to the init system. If this fails, sshd says so.
            let _ = std::fs::create_dir("/run/sshd");
        }
        let start = async {
            let mut tries = 1;
            let sshd = loop {
                match Self::listen(&program, keys, &user.name, env, only).await {
                    Err(error) if tries < PORT_TRIES && error.message.contains("bind") => {
                        tries += 1
                    }
                    listening => break listening?,
                }
            };
            tree.sshd.set(Some(pid_of(&sshd.process)));
            Ok((sshd.test(&ssh, keys, env, only).await?, ssh))
        };
        let started =
            timeout(START_DEADLINE, start).await.or_infrastructure("starting sshd").flatten();
        started.inspect_err(|_| tree.sshd.set(None))
    }

    /// Returns only if sshd ends.
    pub async fn watch(mut self) -> Error {
        let exit = loop {
            tokio::select! {
                Ok(Some(line)) = self.log.next_line() => tracing::debug!("sshd: {line}"),
                status = self.process.wait() => break status.map_or(Exit::Code(1), Exit::from),
            }
        };
        Error::infrastructure(format!("sshd {exit} while the job needed it"))
    }

    async fn listen(
        program: &Path,
        keys: &Keys,
        user: &str,
        env: &Environment,
        only: Option<IpAddr>,
    ) -> Result<Self> {
        let any = only.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        let free = TcpListener::bind((any, 0)).and_then(|probe| probe.local_addr());
        let port = free.or_infrastructure("finding a port for sshd")?.port();
        let config = configuration(keys.run_dir.path(), &own_path()?, port, only);
        let mut sshd = Command::new(program);
        crate::os::init::open_files::restore_for(sshd.as_std_mut());
        sshd.args(["-D", "-e", "-f"])
            .arg(keys.run_dir.write("sshd_config", config)?)
            .env_clear()
            .envs(env.iter())
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .process_group(0)
            .kill_on_drop(true);
        let started = off_loop::run(move || sshd.spawn()).await.flatten();
        let mut process = started.or_infrastructure("starting sshd")?;
        let stderr =
            process.stderr.take().ok_or_else(|| Error::infrastructure("sshd has no log"))?;
        let (mut log, mut last) = (BufReader::new(stderr).lines(), String::new());
        while let Ok(Some(line)) = log.next_line().await {
            if line.starts_with("Server listening") {
                let offer = gang::Sshd { user: user.to_owned(), port, host_key: keys.host.clone() };
                return Ok(Self { process, log, offer });
            }
            last = line;
        }
        Err(Error::settings(format!("sshd does not start: {}", last.trim())))
    }

    async fn test(
        mut self,
        ssh: &Path,
        keys: &Keys,
        env: &Environment,
        only: Option<IpAddr>,
    ) -> Result<Self> {
        keys.authorise(TEST_LOGIN, &keys.login)?;
        let address = only.unwrap_or(Ipv4Addr::LOCALHOST.into());
        let argv = keys.ssh_command(ssh, &self.offer, address, gang::NodeId(usize::MAX))?;
        let mut login = runner::command(&argv[0], env.iter());
        login.args(&argv[1..]).arg(TEST_COMMAND);
        let output = off_loop::helper_output(login, START_DEADLINE).await;
        let output = output.or_infrastructure("running ssh")?;
        keys.run_dir.write(TEST_LOGIN, "")?;
        if output.status.success() && output.stdout == TEST_COMMAND.as_bytes() {
            return Ok(self);
        }
        // The server knows why; the client only knows that it was turned away.
        let mut said = Vec::new();
        while let Ok(Ok(Some(line))) = timeout(LOG_WAIT, self.log.next_line()).await {
            said.push(line.trim().to_owned());
        }
        said.retain(|line| !line.starts_with("Server listening"));
        let client = String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
        said.extend(client.lines().next().map(String::from));
        Err(Error::settings(format!("a test login to sshd failed: {}", said.join("; "))))
    }
}

fn configuration(run_dir: &Path, trainit: &Path, port: u16, only: Option<IpAddr>) -> String {
    let word = |path: &Path| quoted(&path.to_string_lossy());
    let listen = only.map(|address| format!("ListenAddress {address}\n")).unwrap_or_default();
    format!(
        "Port {port}\n{listen}\
         HostKey \"{host_key}\"\n\
         AuthorizedKeysFile {leader} {test}\n\
         AuthenticationMethods publickey\n\
         PasswordAuthentication no\n\
         PermitRootLogin yes\n\
         PermitUserEnvironment yes\n\
         PermitUserRC no\n\
         StrictModes no\n\
         UseDNS no\n\
         PidFile none\n\
         AllowAgentForwarding no\n\
         AllowTcpForwarding no\n\
         LoginGraceTime 20\n\
         MaxStartups 256\n\
         ForceCommand exec {trainit} __login {run_dir}\n",
        host_key = run_dir.join(HOST_KEY).display(),
        leader = quote(&run_dir.join(LEADER_LOGIN)),
        test = quote(&run_dir.join(TEST_LOGIN)),
        trainit = word(trainit),
        run_dir = word(run_dir),
    )
}

/// Replaces sshd's bare environment with the container's own, and runs the remote command.
pub fn run_login(run_dir: Option<&OsString>) -> Result<u8> {
    let command = std::env::var_os("SSH_ORIGINAL_COMMAND").unwrap_or_else(|| "exec /bin/sh".into());
    if command == TEST_COMMAND {
        print!("{TEST_COMMAND}");
        return Ok(0);
    }
    let run_dir = run_dir.ok_or_else(|| Error::settings("`__login` is started by sshd alone"))?;
    let reply = helper_socket::ask(run_dir.as_ref(), &Request::Login, None)
        .or_infrastructure("reaching trainit")?;
    let (Reply::Login { env, dir }, _) = reply else {
        return Err(Error::infrastructure("this node is not running the job"));
    };
    crate::os::init::release_signals();
    let error = super::session::shell(&command, &env, dir.as_deref().map(Path::new)).exec();
    Err(error).or_infrastructure("running /bin/sh")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_configuration_is_private_and_takes_keys_only() {
        insta::assert_snapshot!(configuration("/run/my job".as_ref(), "/bin/trainit".as_ref(), 2200, None), @r#"
        Port 2200
        HostKey "/run/my job/host_key"
        AuthorizedKeysFile "/run/my job/authorized_leader" "/run/my job/authorized_test"
        AuthenticationMethods publickey
        PasswordAuthentication no
        PermitRootLogin yes
        PermitUserEnvironment yes
        PermitUserRC no
        StrictModes no
        UseDNS no
        PidFile none
        AllowAgentForwarding no
        AllowTcpForwarding no
        LoginGraceTime 20
        MaxStartups 256
        ForceCommand exec /bin/trainit __login '/run/my job'
        "#);
    }
}
