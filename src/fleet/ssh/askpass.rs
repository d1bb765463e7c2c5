//! Answers ssh's questions. The ssh processes have no terminal, so that Ctrl-C reaches only us and
//! their prompts cannot mix; each runs this binary as its `SSH_ASKPASS`, which asks the operator.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::termios::{LocalFlags, SetArg, tcgetattr, tcsetattr};
use tempfile::TempDir;

use crate::base::error::{Context, Result};
use crate::base::secret::Secret;
use crate::fleet::interrupt::{self, Registered};

/// ssh passes its helper nothing but the prompt, so trainit knows its role by the name of a link.
pub const PROGRAM_NAME: &str = "trainit-askpass";
const SOCKET_NAME: &str = "socket";
const HOST_VARIABLE: &str = "__TRAINIT_ASKPASS_HOST";
const FOR_ALL_HOSTS: &str = "Password for all hosts: ";
const DIRECT: &str = "direct";
/// Leaves room for our names within the 108 bytes of a socket's path.
const LONGEST_TEMP_DIR: usize = 70;

pub struct Askpass {
    dir: TempDir,
    asking: Arc<AtomicBool>,
    _removal: Registered,
}

impl Askpass {
    /// `passwords` holds, for each host, the one from its password file.
    pub fn serve(passwords: Vec<Option<Secret>>, same_password: bool) -> Result<Self> {
        let prepare = || {
            let temp = Some(std::env::temp_dir());
            let temp = temp.filter(|temp| temp.as_os_str().len() <= LONGEST_TEMP_DIR);
            let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
            let dir = tempfile::Builder::new()
                .prefix("trainit-")
                .permissions(private)
                .tempdir_in(temp.unwrap_or_else(|| "/tmp".into()))?;
            std::os::unix::fs::symlink(std::env::current_exe()?, dir.path().join(PROGRAM_NAME))?;
            UnixListener::bind(dir.path().join(SOCKET_NAME)).map(|listener| (dir, listener))
        };
        let (dir, listener) = prepare().or_infrastructure("cannot make a temporary folder")?;
        let asking = Arc::<AtomicBool>::default();
        let mut answers =
            Answers { passwords, same_password, typed: HashMap::new(), asking: asking.clone() };
        std::thread::spawn(move || {
            for helper in listener.incoming().flatten() {
                // Left without an answer, ssh fails and that host's error says so.
                let _ = answers.reply(helper);
            }
        });
        let path = dir.path().to_owned();
        let _removal = interrupt::undo(move || drop(std::fs::remove_dir_all(&path)));
        Ok(Self { dir, asking, _removal })
    }

    /// `name` is what ssh calls the host in its prompts.
    pub fn attach(&self, ssh: &mut Command, host: usize, name: &str, by_proxy: bool) {
        let route = if by_proxy { "proxy" } else { DIRECT };
        ssh.env("SSH_ASKPASS", self.dir.path().join(PROGRAM_NAME))
            .env("SSH_ASKPASS_REQUIRE", "force")
            // Before 8.4, OpenSSH uses the helper only when this is set.
            .env("DISPLAY", std::env::var_os("DISPLAY").unwrap_or_else(|| "none".into()))
            .env(HOST_VARIABLE, format!("{host} {route} {name}"));
    }

    /// Whether logins are waiting for the operator to type.
    pub fn is_asking(&self) -> bool {
        self.asking.load(Ordering::Relaxed)
    }
}

struct Answers {
    passwords: Vec<Option<Secret>>,
    same_password: bool,
    /// By prompt, so a key's passphrase or a jump host's password serves every login.
    typed: HashMap<String, Secret>,
    asking: Arc<AtomicBool>,
}

/// Who wants an answer. The ssh of a jump host asks through the same helper, and must not get a
/// host's password.
#[derive(Debug, PartialEq)]
enum Asker {
    /// The host at this position, for its password.
    Host(usize),
    /// A key or another machine, which the prompt names.
    Named,
    /// Such as a bare `Password:` behind a jump host, or a one-time code. The answer serves once.
    Unknown,
}

impl Asker {
    fn of(host: &str, prompt: &str) -> Self {
        let [index, route, name] = host.splitn(3, ' ').collect::<Vec<_>>()[..] else {
            return Self::Unknown;
        };
        let is_password = prompt.trim_end().to_lowercase().ends_with("password:");
        let is_named = |end| prompt.contains(&format!("@{name}{end}"));
        // Older clients name no machine when the server words the question.
        let is_bare = !prompt.contains('@');
        let is_own = is_named("'s ") || is_named(") ") || (is_bare && route == DIRECT);
        match index.parse() {
            Ok(index) if is_password && is_own => Self::Host(index),
            _ if !is_bare || prompt.contains(" key ") || prompt.contains("(yes/no") => Self::Named,
            _ => Self::Unknown,
        }
    }
}

impl Answers {
    fn reply(&mut self, mut helper: UnixStream) -> io::Result<()> {
        let question = io::read_to_string(&helper)?;
        let (host, prompt) = question.split_once('\n').unwrap_or_default();
        let asker = Asker::of(host, prompt);
        writeln!(helper, "{}", self.answer(asker, prompt)?.expose())
    }

    fn answer(&mut self, asker: Asker, prompt: &str) -> io::Result<Secret> {
        let (prompt, key) = match asker {
            Asker::Host(index) => match self.passwords.get(index).cloned().flatten() {
                Some(from_file) => return Ok(from_file),
                None if self.same_password => (FOR_ALL_HOSTS, Some(FOR_ALL_HOSTS.to_owned())),
                None => (prompt, Some(format!("{index} {prompt}"))),
            },
            Asker::Named => (prompt, Some(prompt.to_owned())),
            Asker::Unknown => (prompt, None),
        };
        if let Some(known) = key.as_ref().and_then(|key| self.typed.get(key)) {
            return Ok(known.clone());
        }
        self.asking.store(true, Ordering::Relaxed);
        let typed = ask(prompt);
        self.asking.store(false, Ordering::Relaxed);
        typed.inspect(|typed| self.typed.extend(key.map(|key| (key, typed.clone()))))
    }
}

pub fn terminal() -> io::Result<File> {
    File::options().read(true).write(true).open("/dev/tty")
}

fn ask(prompt: &str) -> io::Result<Secret> {
    let mut terminal = terminal()?;
    let usual = tcgetattr(&terminal)?;
    let mut hidden = usual.clone();
    if !prompt.contains("(yes/no") {
        hidden.local_flags.remove(LocalFlags::ECHO);
        hidden.local_flags.insert(LocalFlags::ECHONL);
    }
    let (same_terminal, saved) = (terminal.try_clone()?, usual.clone());
    let _echo = interrupt::undo(move || _ = tcsetattr(&same_terminal, SetArg::TCSAFLUSH, &saved));
    tcsetattr(&terminal, SetArg::TCSANOW, &hidden)?;
    let mut line = String::new();
    let read = terminal
        .write_all(prompt.as_bytes())
        .and_then(|()| BufReader::new(&terminal).read_line(&mut line));
    tcsetattr(&terminal, SetArg::TCSANOW, &usual)?;
    read.map(|_| Secret::new(line.trim_end_matches(['\r', '\n'])))
}

/// The helper's side. `link` is the path by which ssh started it.
pub fn helper(link: &Path, prompt: Option<OsString>) -> u8 {
    let prompt = prompt.unwrap_or_default();
    let prompt = prompt.to_string_lossy();
    // A notice, such as to touch a security key.
    if std::env::var_os("SSH_ASKPASS_PROMPT").is_some_and(|kind| kind == "none") {
        return u8::from(writeln!(io::stderr(), "{prompt}").is_err());
    }
    let relay = |socket: PathBuf| {
        let mut operator = UnixStream::connect(socket)?;
        write!(operator, "{}\n{prompt}", std::env::var(HOST_VARIABLE).unwrap_or_default())?;
        operator.shutdown(Shutdown::Write)?;
        io::copy(&mut operator, &mut io::stdout()).map(|length| length > 0)
    };
    u8::from(!relay(link.with_file_name(SOCKET_NAME)).unwrap_or(false))
}

#[cfg(test)]
mod tests {
    use super::Asker;

    #[test]
    fn a_prompt_that_names_no_machine_is_the_hosts_only_without_a_jump_host() {
        for (host, prompt, asker) in [
            ("3 direct node", "Password: ", Asker::Host(3)),
            ("3 proxy node", "Password: ", Asker::Unknown),
            ("3 proxy node", "(ada@node) Password: ", Asker::Host(3)),
            ("3 proxy node", "ada@node's password: ", Asker::Host(3)),
            ("3 proxy node", "ada@gate's password: ", Asker::Named),
            ("3 direct node", "Enter passphrase for key '/k': ", Asker::Named),
            ("3 direct node", "Verification code: ", Asker::Unknown),
        ] {
            assert_eq!(Asker::of(host, prompt), asker, "{host}: {prompt}");
        }
    }
}
