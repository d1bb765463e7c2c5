//! Logs in with the system's OpenSSH client, so that the user's keys, agent, configuration and
//! jump hosts apply. A command needs one connection to each host, whatever it does there.

pub mod askpass;
pub mod diagnosis;
mod link;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use self::askpass::Askpass;
pub use self::link::Link;
use super::binary::Binaries;
use crate::base::error::{Context, Error, ErrorKind, Result};
use crate::base::secret::Secret;

/// sshd starts to drop connections once ten have yet to log in, and a jump host gets them all.
const LOGINS_THROUGH_A_JUMP_HOST: usize = 8;
const KEEPALIVES: u64 = 3;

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

#[derive(Debug, Clone)]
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
    binaries: Binaries,
    askpass: Askpass,
    has_terminal: bool,
    jumping: (Mutex<usize>, Condvar),
}

impl Ssh {
    /// `targets` are all the hosts of the job file.
    pub fn new(options: Options, binaries: Binaries, targets: &[&Target]) -> Result<Self> {
        let passwords = targets.iter().map(|target| target.password.clone()).collect();
        let askpass = Askpass::serve(passwords, options.same_password)?;
        let has_terminal = askpass::terminal().is_ok();
        Ok(Self { options, binaries, askpass, has_terminal, jumping: Default::default() })
    }

    /// `None` if the fleet has no folder there and may not create one.
    pub fn connect(&self, target: &Target, visit: Visit) -> Result<Option<Link>> {
        let configured = self.configuration(target)?;
        let is_set = |line: &str| configured.lines().any(|known| known.starts_with(line));
        let seconds = self.options.timeout.as_secs().max(1);
        let mut fixed = vec![
            format!("ConnectTimeout={seconds}"),
            format!("ServerAliveInterval={}", seconds.div_ceil(KEEPALIVES)),
            format!("ServerAliveCountMax={}", KEEPALIVES - 1),
            "NumberOfPasswordPrompts=1".into(),
            "ClearAllForwardings=yes".into(),
            "RemoteCommand=none".into(),
            // A quiet ssh would not say why it failed.
            "LogLevel=INFO".into(),
        ];
        // `no` would let a changed key pass, and `ask` would stop for each new host.
        if !is_set("stricthostkeychecking true") {
            fixed.push("StrictHostKeyChecking=accept-new".into());
        }
        if !self.has_terminal && target.password.is_none() {
            fixed.push("BatchMode=yes".into());
        }

        let mut ssh = self.command(target, &fixed, "-T");
        ssh.arg(bootstrap());
        let value = |key: &str| configured.lines().find_map(|line| line.strip_prefix(key));
        let name = value("hostkeyalias ").or(value("hostname ")).unwrap_or(&target.ssh_host);
        let by_proxy = is_set("proxyjump ") || is_set("proxycommand ");
        self.askpass.attach(&mut ssh, target.index, name, by_proxy);
        // SAFETY: setsid is async-signal-safe and touches no memory.
        unsafe { ssh.pre_exec(|| nix::unistd::setsid().map(drop).map_err(Into::into)) };

        let _turn = by_proxy.then(|| self.turn_to_jump());
        Link::open(ssh, target, visit, self)
    }

    /// What ssh makes of the user's configuration for this host.
    fn configuration(&self, target: &Target) -> Result<String> {
        let output = self.command(target, &[], "-G").stdin(Stdio::null()).output();
        let output = output
            .or_error(ErrorKind::CommandNotFound, "cannot run ssh")
            .map_err(|error| error.hint("install the OpenSSH client on this machine"))?;
        if !output.status.success() {
            let said = String::from_utf8_lossy(&output.stderr);
            let said = said.lines().next().unwrap_or_default().trim();
            return Err(Error::settings(format!("ssh refuses its settings: {said}")));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// For each option ssh keeps the first value that it is given.
    fn command(&self, target: &Target, fixed: &[String], mode: &str) -> Command {
        let mut ssh = Command::new("ssh");
        ssh.arg(mode);
        let (host_keys, others): (Vec<_>, Vec<_>) =
            fixed.iter().partition(|option| option.starts_with("StrictHostKeyChecking"));
        for option in host_keys.into_iter().chain(&self.options.extra).chain(others) {
            ssh.args(["-o", option]);
        }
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
        ssh
    }

    fn turn_to_jump(&self) -> Turn<'_> {
        let (count, freed) = &self.jumping;
        let mut count = count.lock();
        // Each holder's login has a deadline.
        freed.wait_while(&mut count, |count| *count >= LOGINS_THROUGH_A_JUMP_HOST);
        *count += 1;
        Turn(&self.jumping)
    }
}

struct Turn<'a>(&'a (Mutex<usize>, Condvar));

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *self.0.0.lock() -= 1;
        self.0.1.notify_one();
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
