//! The files that a step's script names, and whether they have changed since it ran.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::base::digest::Digest;
use crate::base::shell;

/// A larger file is compared by size and time, so that no start waits for a data set to be read.
const LARGEST_HASHED: u64 = 64 << 20;
/// A pattern with more matches names a data set, and not what a step is built from.
const MOST_MATCHES: usize = 1000;
/// Words are looked up in every folder that the script may be in, and each `cd` doubles those.
const MOST_FOLDERS: usize = 32;
/// Their files change by themselves.
const VIRTUAL_ROOTS: [&str; 3] = ["/proc", "/sys", "/dev"];

/// Every path that a script may mean. Only the disk can tell which of them are files.
pub struct Names {
    folders: Vec<PathBuf>,
    read: BTreeSet<String>,
    written: BTreeSet<String>,
}

impl Names {
    /// `dir` is where the script runs, relative to the job's folder.
    pub fn in_script(script: &str, dir: &Path, variable: &dyn Fn(&str) -> Option<String>) -> Self {
        let (read, written) = Default::default();
        let mut names = Self { folders: vec![dir.to_owned()], read, written };
        names.add(script, &mut BTreeMap::new(), variable, 0);
        names
    }

    fn add(
        &mut self,
        script: &str,
        assigned: &mut BTreeMap<String, String>,
        inherited: &dyn Fn(&str) -> Option<String>,
        depth: usize,
    ) {
        let commands = shell::commands(script);
        let tokens: Vec<_> = commands.iter().flat_map(|command| command.texts(script)).collect();
        let pairs = [""].iter().chain(&tokens).zip(&tokens);
        for (&before, &raw) in pairs.filter(|(_, raw)| !raw.starts_with(shell::is_operator)) {
            let variable = |name: &str| assigned.get(name).cloned().or_else(|| inherited(name));
            let text = unquoted(&raw.replace("$(pwd)", ".").replace("`pwd`", "."), &variable);
            // `sh -c 'pip install -r list'` and `$(cat list)` hold scripts of their own.
            let inner = raw.split_once("$(").or(raw.split_once('`')).map(|(_, inner)| inner);
            let inner = inner.map(|inner| inner.replace(['`', '"'], " "));
            let inner = inner.or_else(|| text.contains([' ', '(']).then(|| text.clone()));
            if let Some(inner) = inner.filter(|_| depth < 2) {
                self.add(&inner, assigned, inherited, depth + 1);
            }
            match before {
                ">" | ">>" | ">|" => drop(self.written.insert(text)),
                "-m" => self.read.extend([text.replace('.', "/") + ".py", text]),
                "cd" | "pushd" | "-C" => {
                    let below: Vec<_> = self.folders.iter().map(|dir| dir.join(&text)).collect();
                    self.folders.extend(below.into_iter().rev());
                    self.folders.truncate(MOST_FOLDERS);
                    self.read.insert(text);
                }
                _ => {
                    // `--requirement=list`, `LIST=list` and `-rlist`
                    if let Some((name, value)) = text.split_once('=') {
                        assigned.insert(name.into(), value.into());
                        self.read.insert(value.into());
                    } else if let Some(value) = text.strip_prefix('-').and_then(|it| it.get(1..)) {
                        self.read.insert(value.into());
                    }
                    self.read.insert(text);
                }
            }
        }
    }

    /// The files among them, as they are now.
    pub fn snapshot(&self, base: &Path) -> Snapshot {
        let paths = |names: &BTreeSet<String>| -> BTreeSet<_> {
            let pairs =
                self.folders.iter().flat_map(|dir| names.iter().map(move |name| (dir, name)));
            pairs.flat_map(|(dir, name)| matches(&base.join(dir), name)).collect()
        };
        let written = paths(&self.written);
        let state_of = |path: PathBuf| {
            let metadata = path.metadata().ok().filter(Metadata::is_file)?;
            let real = path.canonicalize().ok()?;
            if VIRTUAL_ROOTS.iter().any(|root| real.starts_with(root)) {
                return None;
            }
            let stamp =
                format!("{} {} {}", metadata.len(), metadata.mtime(), metadata.mtime_nsec());
            let is_written = written.contains(&path);
            let hash = (!is_written && metadata.len() <= LARGEST_HASHED).then(|| hash(&path));
            let content = hash.flatten().unwrap_or_else(|| stamp.clone());
            // The key is relative, as the folder may move, and hashed, as a word may be a secret.
            let key = Digest::of([path.strip_prefix(base).unwrap_or(&path).as_os_str().as_bytes()]);
            Some((key, Version { content, stamp: (metadata.ino(), stamp), is_written }))
        };
        paths(&self.read).union(&written).cloned().filter_map(state_of).collect()
    }
}

/// `None` for a file that this user may not read.
fn hash(path: &Path) -> Option<String> {
    let mut digest = Digest::default();
    digest.add_reader(File::open(path).ok()?).ok()?;
    Some(digest.finish())
}

/// The word as the shell would pass it on, as far as variables and `~` go.
fn unquoted(word: &str, variable: &dyn Fn(&str) -> Option<String>) -> String {
    let word = word.strip_prefix("~/").map_or(word.into(), |rest| format!("${{HOME}}/{rest}"));
    let word = shlex::split(&word).and_then(|words| words.into_iter().next()).unwrap_or(word);
    let mut parts = word.split('$');
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let braced = part.strip_prefix('{').and_then(|inside| inside.split_once('}'));
        let end = part.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(part.len());
        let (name, rest) = braced.unwrap_or(part.split_at(end));
        let (name, default) = name.split_once(":-").unwrap_or((name, ""));
        text += &variable(name).filter(|value| !value.is_empty()).unwrap_or(default.into());
        text += rest;
    }
    text
}

/// The paths that a name means in `dir`, with its wildcards matched as a shell would.
fn matches(dir: &Path, name: &str) -> Vec<PathBuf> {
    let mut paths = vec![dir.to_owned()];
    for part in Path::new(name).iter().filter(|part| *part != ".") {
        let pattern = part.to_str().filter(|part| part.contains(['*', '?', '[']));
        let Some(glob) = pattern.and_then(|pattern| globset::Glob::new(pattern).ok()) else {
            paths.iter_mut().for_each(|path| path.push(part));
            continue;
        };
        let glob = glob.compile_matcher();
        let entries = paths.iter().flat_map(fs::read_dir).flatten().flatten();
        let matching = entries.filter(|entry| {
            let name = entry.file_name();
            glob.is_match(&name) && (part.as_bytes()[0] == b'.' || name.as_bytes()[0] != b'.')
        });
        paths = matching.map(|entry| entry.path()).take(MOST_MATCHES + 1).collect();
        if paths.len() > MOST_MATCHES {
            return Vec::new();
        }
    }
    paths
}

#[derive(Clone, PartialEq, Eq)]
pub struct Version {
    content: String,
    /// Changes whenever the file is written, even with the same content.
    stamp: (u64, String),
    /// The script redirects output to it.
    is_written: bool,
}

/// The named files that exist at one moment.
pub type Snapshot = BTreeMap<String, Version>;

/// What is remembered of the files that a step names.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Files {
    /// Their content when the step had run.
    read: BTreeMap<String, String>,
    /// Those that the step made, changed or removed.
    written: BTreeSet<String>,
}

impl Files {
    /// From the snapshots before and after a step.
    pub fn between(before: &Snapshot, after: &Snapshot) -> Self {
        let mut files = Self::default();
        for (key, file) in before.iter().chain(after) {
            if file.is_written || before.get(key) != after.get(key) {
                files.written.insert(key.clone());
            } else {
                files.read.insert(key.clone(), file.content.clone());
            }
        }
        files
    }

    /// Counts the step as up to date with the files as they are now.
    pub fn accept(&mut self, now: &Snapshot) {
        self.read =
            self.inputs(now).map(|(key, file)| (key.clone(), file.content.clone())).collect();
    }

    /// The loss of a file that one of the `steps` made is no change, as a rerun would lack it too.
    pub fn have_changed<'a>(&self, now: &Snapshot, steps: impl Iterator<Item = &'a Self>) -> bool {
        let made: BTreeSet<_> = steps.flat_map(|files| &files.written).collect();
        self.inputs(now).any(|(key, file)| self.read.get(key) != Some(&file.content))
            || self.read.keys().any(|key| !now.contains_key(key) && !made.contains(key))
    }

    fn inputs<'a>(&'a self, now: &'a Snapshot) -> impl Iterator<Item = (&'a String, &'a Version)> {
        now.iter().filter(|(key, file)| !file.is_written && !self.written.contains(*key))
    }
}
