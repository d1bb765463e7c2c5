//! Logs in with the system's OpenSSH client, so that the user's keys, agent, configuration and
//! jump hosts apply. A command needs one connection to each host, whatever it does there.

pub mod askpass;
mod binary;
mod diagnosis;
mod link;

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use self::askpass::Askpass;
use self::binary::Binary;
use self::diagnosis::Stage;
pub use self::link::Link;
use super::{agent, protocol};
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::secret::Secret;
use crate::os::runner::{self, detach};

/// sshd starts to drop connections once ten have yet to log in, and a jump host gets them all.
const LOGINS_THROUGH_A_JUMP_HOST: usize = 8;
const KEEPALIVES: u64 = 3;
/// How many times the connection timeout the whole login may take, login scripts included.
const LOGIN_ALLOWANCE: u32 = 2;

/// How to reach one host's folder.
#[derive(Debug, Clone)]
pub struct Target {
    /// Its position in the job file.
    pub index: usize,
    /// What messages call it.
    pub name: String,
    pub ssh_host: String,
    pub port: Option<u16>,
    pub user: Option<String>,
    pub identity: Option<PathBuf>,
    pub password: Option<Secret>,
    /// Absolute, or relative to the user's home.
    pub dir: String,
}

pub struct Options {
    pub config: Option<PathBuf>,
    /// Each as for `ssh -o`.
    pub extra: Vec<String>,
    /// For a connection to open, and for a silent one to count as lost.
    pub timeout: Duration,
    pub same_password: bool,
}

/// Whether a command may create the host's folder.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Visit {
    Create,
    IfPresent,
}

pub struct Ssh {
    options: Options,
    binaries: Vec<Binary>,
    askpass: Askpass,
    has_terminal: bool,
    /// How many logins through a jump host are under way.
    jumping: Mutex<usize>,
    jump_ended: Condvar,
}

impl Ssh {
    /// `targets` are all the hosts of the job file.
    pub fn new(options: Options, binaries: &[PathBuf], targets: &[&Target]) -> Result<Self> {
        let binaries = Binary::all(binaries)?;
        let passwords = targets.iter().map(|target| target.password.clone()).collect();
        let askpass = Askpass::serve(passwords, options.same_password)?;
        let has_terminal = askpass::terminal().is_ok();
        let (jumping, jump_ended) = Default::default();
        Ok(Self { options, binaries, askpass, has_terminal, jumping, jump_ended })
    }

    /// `None` if the fleet has no folder there and may not create one.
    pub fn connect(&self, target: &Target, visit: Visit) -> Result<Option<Link>> {
        let configured = self.configuration(target)?;
        let is_set = |line: &str| configured.lines().any(|known| known.starts_with(line));
        let seconds = self.options.timeout.as_secs().max(1);
        // For each option ssh keeps the first value that it is given.
        let mut options = self.options.extra.clone();
        options.extend([
            format!("ConnectTimeout={seconds}"),
            format!("ServerAliveInterval={}", seconds.div_ceil(KEEPALIVES)),
            format!("ServerAliveCountMax={}", KEEPALIVES - 1),
            "NumberOfPasswordPrompts=1".into(),
            "ClearAllForwardings=yes".into(),
            "RemoteCommand=none".into(),
            // A quiet ssh would not say why it failed.
            "LogLevel=INFO".into(),
        ]);
        // `no` would let a changed key pass, and `ask` would stop for each new host.
        if !is_set("stricthostkeychecking true") {
            options.insert(0, "StrictHostKeyChecking=accept-new".into());
        }
        if !self.has_terminal && target.password.is_none() {
            options.push("BatchMode=yes".into());
        }

        let mut ssh = Command::new("ssh");
        self.add_arguments(ssh.arg("-T"), target, &options);
        detach(&mut ssh).arg(bootstrap());
        let value = |key: &str| configured.lines().find_map(|line| line.strip_prefix(key));
        let name = value("hostkeyalias ").or(value("hostname ")).unwrap_or(&target.ssh_host);
        let by_proxy = is_set("proxyjump ") || is_set("proxycommand ");
        self.askpass.attach(&mut ssh, target.index, name, by_proxy);
        let open = || self.open(ssh, target, visit);
        if by_proxy { self.in_turn(open) } else { open() }
    }

    /// Logs in, and answers `bootstrap.sh` until the agent runs.
    fn open(&self, ssh: Command, target: &Target, visit: Visit) -> Result<Option<Link>> {
        let mut link = Link::spawn(ssh, &target.name)?;
        let allowance = LOGIN_ALLOWANCE * self.options.timeout;
        let mut say = |bytes: &[u8], stage| link.handshake(bytes, stage, allowance, &self.askpass);
        let mode = if visit == Visit::Create { "create" } else { "visit" };
        let folder = format!("{}\n{} {mode}\n", target.dir, agent::state_dir(&target.name));
        let greeting = say(folder.as_bytes(), Stage::Login)?;
        let Some(system) = greeting.strip_prefix("system ") else { return Ok(None) };

        let Binary { name, bytes, .. } = Binary::for_host(&self.binaries, system)?;
        let mut greeting = say(format!("{name} {}\n", bytes.len()).as_bytes(), Stage::Start)?;
        if greeting == "upload" {
            greeting = say(bytes, Stage::Upload)?;
            link.uploaded = true;
        }
        if greeting != format!("agent {}", protocol::VERSION) {
            return Err(Error::settings("the binary on the host speaks another protocol")
                .hint("give `--binary` a build of the same release as this trainit"));
        }
        link.start_pings(self.options.timeout);
        Ok(Some(link))
    }

    /// What ssh makes of the user's configuration for this host.
    fn configuration(&self, target: &Target) -> Result<String> {
        // A `Match exec` command may renew a certificate, and wait for a password or a browser.
        // So where there is an operator to answer it or to press Ctrl-C, it has no deadline.
        let mut ssh = match self.has_terminal {
            true => Command::new("ssh"),
            false => runner::command("ssh", std::env::vars_os()),
        };
        self.add_arguments(ssh.arg("-G"), target, &self.options.extra);
        let output = match self.has_terminal {
            true => ssh.output(),
            false => runner::blocking_output(ssh, LOGIN_ALLOWANCE * self.options.timeout),
        };
        let output = match output {
            Err(late) if late.kind() == std::io::ErrorKind::TimedOut => {
                Err(Error::infrastructure("ssh did not finish reading its configuration")
                    .hint("check its `Match exec` commands, or raise --connect-timeout"))
            }
            output => (output.or_error(ErrorKind::CommandNotFound, "cannot run ssh"))
                .map_err(|error| error.hint("install the OpenSSH client on this machine")),
        }?;
        if !output.status.success() {
            let said = String::from_utf8_lossy(&output.stderr);
            let said = said.lines().next().unwrap_or_default().trim();
            return Err(Error::settings(format!("ssh refuses its settings: {said}")));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn add_arguments(&self, ssh: &mut Command, target: &Target, options: &[String]) {
        ssh.args(options.iter().flat_map(|option| ["-o", option]));
        if let Some(config) = &self.options.config {
            ssh.arg("-F").arg(config);
        }
        if let Some(identity) = &target.identity {
            ssh.arg("-i").arg(identity);
        }
        if let Some(port) = target.port {
            ssh.args(["-p", &port.to_string()]);
        }
        if let Some(user) = &target.user {
            ssh.args(["-l", user]);
        }
        ssh.args(["--", &target.ssh_host]);
    }

    /// Waits until the jump host has room for another login. Each login has a deadline.
    fn in_turn<T>(&self, login: impl FnOnce() -> T) -> T {
        let mut count = self.jumping.lock();
        self.jump_ended.wait_while(&mut count, |count| *count >= LOGINS_THROUGH_A_JUMP_HOST);
        *count += 1;
        let result = MutexGuard::unlocked(&mut count, login);
        *count -= 1;
        self.jump_ended.notify_one();
        result
    }
}

fn bootstrap() -> String {
    let lines = include_str!("bootstrap.sh").lines().filter(|line| !line.starts_with('#'));
    format!("exec /bin/sh -c '{}'", lines.map(str::trim).collect::<Vec<_>>().join(" "))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_bootstrap_means_the_same_to_every_login_shell() {
        let command = super::bootstrap();
        assert_eq!(command.matches('\'').count(), 2);
        assert!(!command.contains(['\\', '!', '\n']));
    }
}
