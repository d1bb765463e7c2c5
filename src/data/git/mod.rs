//! `git+URL@ref`: a real checkout, made and refreshed by the system's git, so that the user's
//! configuration, credential helpers and ssh agent apply.

mod in_the_way;
mod own_work;

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tracing::info;
use url::Url;

pub use self::own_work::reason_to_keep;
use super::dest::checkout::{MANIFEST, RECORD, books, is_ours};
use super::dest::manifest::{Entry, Writer};
use super::dest::{Asked, Books, Dest, Part, in_use};
use super::fault::{Fallible, Fault, OnDisk, scrub};
use super::id::Id;
use super::location::Location;
use super::request::Staged;
use super::transfer::child::{self, Child};
use super::transfer::limits::Limits;
use super::transfer::retry::retry;
use super::transfer::session::Session;
use crate::base::error::Error;
use crate::base::secret::redact_url;
use crate::os::host::Facts;

const VERSION: u32 = 2;
/// git itself knows what a tracked file should hold.
const TRACKED: Entry = Entry::File { size: 0, time: None, own: false };
/// So many of the longest names fit on a command line.
const NAMES_AT_ONCE: usize = 256;

/// Its presence says that `.git` is trainit's.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Record {
    version: u32,
    /// The last commit that was checked out completely.
    commit: Option<String>,
    /// Each branch with the commit that trainit put it at, which the remote may since have dropped.
    tips: BTreeSet<(String, String)>,
    /// A git command may have been killed, leaving its locks.
    busy: bool,
    /// The files may be a mixture of two commits.
    switching: bool,
    /// New with each checkout, and whenever missing files are put back.
    copy: Option<String>,
}

impl Record {
    fn staged(&self, commit: String) -> Staged {
        Staged::new(commit, self.copy.as_deref())
    }
}

pub fn refuse_several<'a>(mut checkouts: impl Iterator<Item = &'a Part<'a>>) -> Fallible<()> {
    let mut folders = HashSet::new();
    let Some(second) = checkouts.find(|part| !folders.insert(&part.under)) else { return Ok(()) };
    let dest = second.request.dest.display();
    let message = format!("several git repositories are to be checked out in {dest}");
    Err(Error::settings(message).hint("give each a destination of its own").into())
}

/// Brings back the tracked files that went with a source that had them too.
pub fn restore_missing(session: &Session, dest: &Dest, part: &Part, facts: &Facts) -> Fallible<()> {
    Git::new(session, dest, &part.under, facts, String::new())?.restore_missing().map(drop)
}

pub fn stage(
    session: &Session,
    dest: &Dest,
    asked: &Asked,
    part: &Part,
    facts: &Facts,
) -> Fallible<Staged> {
    let request = part.request;
    let Location::Git { url, reference } = Location::parse(&request.source)? else {
        return Err(Error::settings("it is no git URL").into());
    };
    if request.sha256.is_some() || request.shard.is_some() {
        let error = Error::settings("`sha256` and `shard` do not apply to a git repository");
        return Err(error.hint("to pin its content, give a commit as the ref").into());
    }
    let url = match Path::new(&url).canonicalize() {
        Ok(path) => path.to_string_lossy().into_owned(),
        Err(_) => url,
    };
    find(facts)?;
    let folder = dest.path.join(&part.under);
    std::fs::create_dir_all(&folder).writing(&folder)?;
    let repository = folder.join(".git");
    // One that is empty was left by a run that was killed at this very point.
    let _ = std::fs::remove_dir(&repository);
    if !is_ours(&folder) {
        if repository.symlink_metadata().is_ok() {
            let path = request.dest.display();
            let error =
                Error::settings(format!("{path} is a repository that trainit did not make"));
            return Err(error.hint("choose another destination").into());
        }
        std::fs::create_dir(&repository).writing(&repository)?;
        std::fs::write(books(&folder)?.path(RECORD), "").writing(&repository)?;
    }
    let git = Git::new(session, dest, &part.under, facts, url)?;

    let mut record = git.record()?;
    if let Some(commit) = record.commit.clone().filter(|_| dest.is_used_by_own_job(part.id, asked))
    {
        // All nodes of a job run one commit, though the branch may have moved meanwhile.
        return Ok(record.staged(commit));
    }
    let interrupted = std::mem::replace(&mut record.busy, true);
    git.save(&record)?;
    if interrupted {
        remove_locks(&git.folder.join(".git"));
    }
    let result = git.update(reference.as_deref(), &mut record, dest.is_in_use(part.id));
    if !matches!(result, Err(Fault::Cancelled)) {
        record.busy = false;
        git.save(&record)?;
    }
    let commit = result?;
    info!("checked out {} at {commit:.12}", redact_url(&request.source));
    Ok(record.staged(commit))
}

pub fn probe(session: &Session, url: &str, facts: &Facts) -> Fallible<()> {
    let mut command = child::command(find(facts)?, facts);
    // By a variable, as the URL may hold a password.
    command.args(["--config-env=remote.probe.url=TRAINIT_GIT_URL", "ls-remote", "probe", "HEAD"]);
    command.env("TRAINIT_GIT_URL", url).env("GIT_TERMINAL_PROMPT", "0");
    let child = Child::spawn(command, session.limits.idle_timeout)?;
    session.block_on(child.output(|said| Fault::data(scrub(said)))).map(drop)
}

fn find(facts: &Facts) -> Result<PathBuf, Error> {
    facts.program("git").ok_or_else(|| {
        Error::settings("there is no `git` command").hint("install git, or give a tarball's URL")
    })
}

struct Git<'a> {
    session: &'a Session,
    dest: &'a Dest,
    facts: &'a Facts,
    program: PathBuf,
    folder: PathBuf,
    /// Where the checkout lies in the destination.
    under: &'a Path,
    books: Books,
    limits: Limits,
    url: String,
}

impl<'a> Git<'a> {
    fn new(
        session: &'a Session,
        dest: &'a Dest,
        under: &'a Path,
        facts: &'a Facts,
        url: String,
    ) -> Fallible<Self> {
        let (program, limits) = (find(facts)?, session.limits);
        let folder = dest.path.join(under).canonicalize().reading(&dest.path)?;
        Ok(Self {
            session,
            dest,
            facts,
            program,
            books: books(&folder)?,
            folder,
            under,
            limits,
            url,
        })
    }

    fn save(&self, record: &Record) -> Fallible<()> {
        self.books.write_json(RECORD, record, self.dest.flush)
    }

    /// Returns whether any file was missing.
    fn restore_missing(&self) -> Fallible<bool> {
        let missing = self.run(&["ls-files", "-z", "--deleted"])?;
        let missing = missing.split(|&byte| byte == 0).filter(|name| !name.is_empty());
        let missing: Vec<_> = missing.map(OsStr::from_bytes).collect();
        for names in missing.chunks(NAMES_AT_ONCE) {
            let command = ["checkout-index", "--quiet", "-u", "--"].map(OsStr::new);
            // It refuses a name whose place an overlay has taken.
            if let Err(Fault::Cancelled) = self.run(&[&command, names].concat()) {
                return Err(Fault::Cancelled);
            }
        }
        Ok(!missing.is_empty())
    }

    fn record(&self) -> Fallible<Record> {
        let path = self.folder.display();
        let text = self.books.read(RECORD).reading(self.books.path(RECORD))?;
        let record: Record = serde_json::from_slice(&text).unwrap_or_default();
        if record.version > VERSION {
            let error = Error::settings(format!("{path} was checked out by a newer trainit"));
            return Err(error.hint("upgrade trainit, or choose another destination").into());
        }
        Ok(Record { version: VERSION, ..record })
    }

    fn update(
        &self,
        reference: Option<&str>,
        record: &mut Record,
        is_in_use: bool,
    ) -> Fallible<String> {
        self.run(&["init", "--quiet"])?;
        self.run(&["config", "remote.origin.url", &self.public_url()])?;
        self.run(&["config", "remote.origin.fetch", "+refs/heads/*:refs/remotes/origin/*"])?;
        let exclude = self.folder.join(".git/info/exclude");
        let patterns = std::fs::read_to_string(&exclude).unwrap_or_default();
        if !patterns.lines().any(|line| line == ".trainit-*") {
            std::fs::create_dir_all(self.folder.join(".git/info")).writing(&exclude)?;
            std::fs::write(&exclude, patterns + "\n.trainit-*\n").writing(&exclude)?;
        }

        let (commit, branch) = self.fetch(reference)?;
        let head = self.resolve("HEAD")?;
        let unfinished = record.switching;
        let changes = unfinished || head.as_ref() != Some(&commit);
        if changes && is_in_use {
            return Err(in_use(&format_args!("the checkout in {}", self.folder.display())));
        }
        if let Some(head) =
            head.as_ref().filter(|&head| !unfinished && Some(head) != record.commit.as_ref())
        {
            self.refuse_to_abandon(head, &commit, "")?;
        }
        if let Some(branch) = &branch {
            // The branch is reset below, even if it is not the one that is checked out.
            if let Some(tip) = self.resolve(&format!("refs/heads/{branch}"))?
                && Some(&tip) != record.commit.as_ref()
                && !record.tips.contains(&(branch.clone(), tip.clone()))
            {
                self.refuse_to_abandon(&tip, &commit, &format!(" on {branch}"))?;
            }
            record.tips.insert((branch.clone(), commit.clone()));
        }
        if changes {
            if !unfinished {
                self.clear_the_way(&commit)?;
                // A dry run, so that a refusal to overwrite the user's edits is never later forced.
                self.run(&["update-index", "-q", "--refresh"]).ok();
                let mut trees = vec!["read-tree", "--dry-run", "-m", "-u"];
                trees.extend(head.as_deref().into_iter().chain([commit.as_str()]));
                self.run(&trees)?;
            }
            record.switching = true;
            self.save(record)?;
        }
        let mut checkout = vec!["checkout", "--progress"];
        checkout.extend(unfinished.then_some("--force"));
        checkout.extend(branch.as_deref().map_or(vec!["--detach"], |branch| vec!["-B", branch]));
        checkout.push(&commit);
        if let Err(fault) = self.run(&checkout) {
            record.switching = unfinished || matches!(fault, Fault::Cancelled);
            return Err(fault);
        }
        if let Some(branch) = &branch {
            record.tips.retain(|(name, tip)| name != branch || *tip == commit);
            self.run(&["config", &format!("branch.{branch}.remote"), "origin"])?;
            self.run(&[
                "config",
                &format!("branch.{branch}.merge"),
                &format!("refs/heads/{branch}"),
            ])?;
        }
        (record.commit, record.switching) = (Some(commit.clone()), false);
        let submodules = match self.folder.join(".gitmodules").exists() {
            true => {
                self.run(&["submodule", "update", "--init", "--recursive", "--progress"]).map(drop)
            }
            false => Ok(()),
        };
        if self.restore_missing()? || changes {
            record.copy = Some(Id::random().to_string());
        }
        self.list_files()?;
        if changes && self.dest.flush {
            self.dest.flush_all()?;
        }
        submodules.map(|()| commit)
    }

    fn refuse_to_abandon(&self, tip: &str, next: &str, place: &str) -> Fallible<()> {
        if self.run(&["rev-list", "-n1", tip, "--not", next, "--remotes", "--tags"])?.is_empty() {
            return Ok(());
        }
        let message = format!("{} has commits of its own{place}", self.folder.display());
        Err(Error::settings(message).hint("push them, or reset the checkout").into())
    }

    /// The commit that the ref names, and the branch, if it is one.
    fn fetch(&self, reference: Option<&str>) -> Fallible<(String, Option<String>)> {
        self.run(&[
            "fetch",
            "--progress",
            "--force",
            "--prune",
            "--tags",
            "--no-recurse-submodules",
            "origin",
        ])?;
        let name = match reference {
            Some(name) => name.to_owned(),
            None => {
                let head = String::from_utf8_lossy(&self.run(&[
                    "ls-remote",
                    "--symref",
                    "origin",
                    "HEAD",
                ])?)
                .into_owned();
                let branch =
                    head.strip_prefix("ref: refs/heads/").and_then(|rest| rest.split('\t').next());
                branch.unwrap_or("HEAD").to_owned()
            }
        };
        if name != "HEAD"
            && let Some(commit) = self.resolve(&format!("refs/remotes/origin/{name}"))?
        {
            return Ok((commit, Some(name)));
        }
        let is_hash = name.len() >= 7 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
        let mut commit = if is_hash { self.resolve(&name)? } else { None };
        if commit.is_none() {
            // A tag that is here may be an earlier source's. Other refs and commits may not be here.
            self.run(&["fetch", "--progress", "--no-recurse-submodules", "origin", &name])?;
            commit = self.resolve("FETCH_HEAD")?;
        }
        Ok((commit.ok_or_else(|| Fault::data(format!("`{name}` names no commit")))?, None))
    }

    fn resolve(&self, name: &str) -> Fallible<Option<String>> {
        match self.run(&["rev-parse", "--verify", "--quiet", &format!("{name}^{{commit}}")]) {
            Ok(output) => Ok(Some(String::from_utf8_lossy(&output).trim().to_owned())),
            Err(Fault::Fatal(_)) => Ok(None),
            Err(fault) => Err(fault),
        }
    }

    /// So that the checkout can be removed without the files that were added to it.
    fn list_files(&self) -> Fallible<()> {
        let mut list = Writer::new(self.books.draft()?)?;
        let tracked = self.run(&["ls-files", "-z", "--recurse-submodules"])?;
        let added = self.run(&[
            "diff-index",
            "--cached",
            "-z",
            "--name-only",
            "--diff-filter=A",
            "HEAD",
            "--",
        ])?;
        let added: HashSet<_> = added.split(|&byte| byte == 0).collect();
        let mut last_folder = None;
        for name in tracked
            .split(|&byte| byte == 0)
            .filter(|name| !name.is_empty() && !added.contains(name))
        {
            let path = Path::new(OsStr::from_bytes(name));
            list.entry(TRACKED, path)?;
            if last_folder.replace(path.parent()) != Some(path.parent()) {
                // A submodule's `.git` is a file.
                let markers = path.ancestors().skip(1).map(|folder| folder.join(".git"));
                for marker in markers.filter(|marker| self.folder.join(marker).is_file()) {
                    list.entry(TRACKED, &marker)?;
                }
            }
        }
        self.books.adopt_draft(list.finish()?, MANIFEST, self.dest.flush)
    }

    /// The URL without its password, which must be neither stored nor among any arguments.
    fn public_url(&self) -> String {
        let parsed = Url::parse(&self.url).ok().filter(|url| url.scheme().starts_with("http"));
        let stripped = parsed.and_then(|mut url| {
            url.set_password(None).and(url.set_username("")).ok().map(|()| url.to_string())
        });
        stripped.unwrap_or_else(|| self.url.clone())
    }

    fn run(&self, args: &[impl AsRef<OsStr>]) -> Fallible<Vec<u8>> {
        let mut settings =
            vec![("safe.directory".to_owned(), self.folder.to_string_lossy().into_owned())];
        settings.extend([
            ("gc.autoDetach".into(), "false".into()),
            ("advice.detachedHead".into(), "false".into()),
        ]);
        if let Some(url) = Url::parse(&self.url)
            .ok()
            .filter(|url| self.public_url() != self.url && !url.username().is_empty())
        {
            let decode = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy();
            let pair =
                format!("{}:{}", decode(url.username()), decode(url.password().unwrap_or("")));
            let encoded = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, pair);
            let origin = url.origin().ascii_serialization();
            settings.push((
                format!("http.{origin}/.extraHeader"),
                format!("Authorization: Basic {encoded}"),
            ));
        }
        let first: usize =
            self.facts.var("GIT_CONFIG_COUNT").and_then(|count| count.parse().ok()).unwrap_or(0);
        let attempt = || async {
            let mut command = child::command(&self.program, self.facts);
            command
                .current_dir(&self.folder)
                .args(args)
                .env("GIT_TERMINAL_PROMPT", "0")
                .env("LC_ALL", "C");
            // Never the repository that the destination happens to lie in.
            command
                .env("GIT_DIR", self.folder.join(".git"))
                .env_remove("GIT_WORK_TREE")
                .env_remove("GIT_INDEX_FILE");
            command.env("GIT_CONFIG_COUNT", (first + settings.len()).to_string());
            for (index, (key, value)) in (first..).zip(&settings) {
                command
                    .env(format!("GIT_CONFIG_KEY_{index}"), key)
                    .env(format!("GIT_CONFIG_VALUE_{index}"), value);
            }
            let output = Child::spawn(command, 4 * self.limits.idle_timeout)?.output(judge).await;
            if matches!(output, Err(Fault::Retryable(_))) {
                remove_locks(&self.folder.join(".git"));
            }
            output
        };
        self.session.block_on(retry(
            &redact_url(&self.url),
            &self.limits,
            &self.session.progress,
            attempt,
        ))
    }
}

fn judge(stderr: &str) -> Fault {
    let lines: Vec<_> =
        stderr.lines().filter_map(|line| line.trim_end().rsplit('\r').next()).collect();
    let message = format!("git: {}", scrub(&lines[lines.len().saturating_sub(6)..].join("\n")));
    let lower = message.to_lowercase();
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| lower.contains(phrase));
    let error = if says(&["no space left", "quota exceeded"]) {
        Error::infrastructure(format!("the disk is full: {message}"))
    } else if says(&[
        "authentication failed",
        "could not read username",
        "permission denied",
        "error: 403",
        "host key verification",
        "certificate",
    ]) {
        Error::settings(message).hint("check that `git ls-remote URL` works here without a prompt")
    } else if says(&["would be overwritten", "not uptodate"]) {
        Error::settings(message).hint("commit, stash or remove the changes in the checkout")
    } else if says(&[
        "could not resolve",
        "failed to connect",
        "connection re",
        "connection closed",
        "timed out",
        "early eof",
        "unable to connect",
        "rpc failed",
        "error: 5",
        "error: 429",
        "hung up",
        "empty reply",
        "unexpected disconnect",
        "unreachable",
        "no route to host",
    ]) {
        return Fault::Retryable(message);
    } else {
        Error::data(message).hint("check the repository's URL and the ref")
    };
    error.into()
}

fn remove_locks(folder: &Path) {
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        let path = entry.path();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) && entry.file_name() != "objects" {
            remove_locks(&path);
        } else if path.extension().is_some_and(|extension| extension == "lock") {
            // git names any lock that is left.
            let _ = std::fs::remove_file(path);
        }
    }
}
