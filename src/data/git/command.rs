//! Runs the system's git, and sorts its failures.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use url::Url;
use walkdir::WalkDir;

use crate::base::error::Error;
use crate::base::secret::redact_url;
use crate::data::fault::{Fallible, Fault, OnDisk, scrub};
use crate::data::transfer::child::{self, Child};
use crate::data::transfer::retry::retry;
use crate::data::transfer::session::Session;
use crate::os::host::Facts;

// What git says of each kind of failure, in lower case and with `|` between the phrases.
const DISK_FULL: &str = "no space left|quota exceeded";
const REFUSED: &str = "authentication failed|could not read username|permission denied|error: 403|\
    host key verification|certificate";
const EDITED: &str = "would be overwritten|not uptodate";
const NETWORK: &str = "could not resolve|failed to connect|connection re|connection closed|\
    timed out|early eof|unable to connect|rpc failed|error: 5|error: 429|hung up|empty reply|\
    unexpected disconnect|unreachable|no route to host";

pub fn probe(session: &Session, url: &str) -> Fallible<()> {
    let mut command = child::command(find(&session.facts)?, &session.facts);
    // The URL goes in a variable, as it may hold a password.
    command.args(["--config-env=remote.probe.url=TRAINIT_GIT_URL", "ls-remote", "probe", "HEAD"]);
    command.env("TRAINIT_GIT_URL", url).env("GIT_TERMINAL_PROMPT", "0");
    let child = Child::spawn(command, session.limits.idle_timeout)?;
    session.block_on(child.output(|said| Fault::data(scrub(said)))).map(drop)
}

pub fn find(facts: &Facts) -> Result<PathBuf, Error> {
    facts.program("git").ok_or_else(|| {
        Error::settings("there is no `git` command").hint("install git, or give a tarball's URL")
    })
}

/// git, for one checkout.
pub struct Git<'a> {
    pub folder: PathBuf,
    session: &'a Session,
    program: PathBuf,
    /// Empty if no command will reach the remote.
    url: &'a str,
}

impl<'a> Git<'a> {
    pub fn new(session: &'a Session, folder: &Path, url: &'a str) -> Fallible<Self> {
        let (program, folder) = (find(&session.facts)?, folder.canonicalize().reading(folder)?);
        Ok(Self { folder, session, program, url })
    }

    /// The URL without its password, which must be neither stored nor among any arguments.
    pub fn public_url(&self) -> String {
        let parsed = Url::parse(self.url).ok().filter(|url| url.scheme().starts_with("http"));
        let stripped = parsed.and_then(|mut url| {
            url.set_password(None).and(url.set_username("")).ok().map(|()| url.to_string())
        });
        stripped.unwrap_or_else(|| self.url.into())
    }

    /// The setting that sends the login which `public_url` leaves out.
    fn login(&self) -> Option<(String, String)> {
        let url = Url::parse(self.url).ok();
        let url = url.filter(|url| self.public_url() != self.url && !url.username().is_empty())?;
        let decode = |text| percent_decode_str(text).decode_utf8_lossy();
        let pair = format!("{}:{}", decode(url.username()), decode(url.password().unwrap_or("")));
        let key = format!("http.{}/.extraHeader", url.origin().ascii_serialization());
        Some((key, format!("Authorization: Basic {}", BASE64_STANDARD.encode(pair))))
    }

    pub fn run(&self, args: &[impl AsRef<OsStr>]) -> Fallible<Vec<u8>> {
        let (session, facts, folder) = (self.session, &self.session.facts, &self.folder);
        let mut settings = vec![
            ("safe.directory".to_owned(), folder.to_string_lossy().into_owned()),
            ("gc.autoDetach".into(), "false".into()),
            ("advice.detachedHead".into(), "false".into()),
        ];
        settings.extend(self.login());
        let first: usize =
            facts.var("GIT_CONFIG_COUNT").and_then(|it| it.parse().ok()).unwrap_or(0);
        let attempt = || async {
            let mut command = child::command(&self.program, facts);
            command.current_dir(folder).args(args);
            command.env("GIT_TERMINAL_PROMPT", "0").env("LC_ALL", "C");
            // git must not use a repository that the destination happens to lie in.
            command.env("GIT_DIR", folder.join(".git"));
            command.env_remove("GIT_WORK_TREE").env_remove("GIT_INDEX_FILE");
            command.env("GIT_CONFIG_COUNT", (first + settings.len()).to_string());
            for (index, (key, value)) in (first..).zip(&settings) {
                command.env(format!("GIT_CONFIG_KEY_{index}"), key);
                command.env(format!("GIT_CONFIG_VALUE_{index}"), value);
            }
            let output =
                Child::spawn(command, 4 * session.limits.idle_timeout)?.output(classify).await;
            if matches!(output, Err(Fault::Retryable(_))) {
                self.remove_locks();
            }
            output
        };
        session.block_on(retry(&redact_url(self.url), &session.limits, &session.progress, attempt))
    }

    /// The commit that a name stands for, if any.
    pub fn resolve(&self, name: &str) -> Fallible<Option<String>> {
        match self.run(&["rev-parse", "--verify", "--quiet", &format!("{name}^{{commit}}")]) {
            Ok(output) => Ok(Some(String::from_utf8_lossy(&output).trim().to_owned())),
            Err(Fault::Fatal(_)) => Ok(None),
            Err(fault) => Err(fault),
        }
    }

    /// Removes what a killed git has left. git names any lock that cannot be removed.
    pub fn remove_locks(&self) {
        let walk = WalkDir::new(self.folder.join(".git")).into_iter();
        let entries = walk.filter_entry(|entry| entry.file_name() != "objects").flatten();
        for lock in entries.filter(|entry| entry.path().extension() == Some("lock".as_ref())) {
            let _ = std::fs::remove_file(lock.path());
        }
    }
}

/// The paths in the output of a command that was given `-z`.
pub fn paths(output: &[u8]) -> impl Iterator<Item = &Path> {
    let names = output.split(|&byte| byte == 0).filter(|name| !name.is_empty());
    names.map(|name| Path::new(OsStr::from_bytes(name)))
}

fn classify(stderr: &str) -> Fault {
    let lines: Vec<_> =
        stderr.lines().filter_map(|line| line.trim_end().rsplit('\r').next()).collect();
    let message = format!("git: {}", scrub(&lines[lines.len().saturating_sub(6)..].join("\n")));
    let lower = message.to_lowercase();
    let says = |phrases: &str| phrases.split('|').any(|phrase| lower.contains(phrase));
    let error = if says(DISK_FULL) {
        Error::infrastructure(format!("the disk is full: {message}"))
    } else if says(REFUSED) {
        Error::settings(message).hint("check that `git ls-remote URL` works here without a prompt")
    } else if says(EDITED) {
        Error::settings(message).hint("commit, stash or remove the changes in the checkout")
    } else if says(NETWORK) {
        return Fault::Retryable(message);
    } else {
        Error::data(message).hint("check the repository's URL and the ref")
    };
    error.into()
}
