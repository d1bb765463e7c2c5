//! The job file's `fleet` section. `trainit run` accepts it and has no use for it.

use std::path::PathBuf;
use std::time::Duration;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::setup::Setup;
use super::value::{Fields, Form, OptionalPath, Separator, Timer, Value, expected, is_off};

/// Paths on the operator's machine are relative to the job file.
#[derive(Debug, Clone, Default)]
pub struct Fleet {
    pub name: Option<JobName>,
    /// For hosts that do not give their own.
    pub login: Login,
    pub ssh_config: Option<PathBuf>,
    pub ssh_options: Vec<Line>,
    pub connect_timeout: Option<Duration>,
    pub binaries: Vec<PathBuf>,
    pub build: Vec<Build>,
    pub exports: Exports,
    pub scripts: Option<PathBuf>,
    pub exclude: Vec<String>,
    pub collect: Vec<String>,
    pub keep: bool,
    pub time_limit: Option<Timer>,
    pub runs: Option<PathBuf>,
}

/// How to reach a host, and where to work on it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Login {
    pub ssh_port: Option<u16>,
    pub user: Option<String>,
    pub dir: Option<String>,
    pub identity: Option<PathBuf>,
    pub password_file: Option<PathBuf>,
}

impl Login {
    pub fn read(fields: &mut Fields) -> Self {
        Self {
            ssh_port: fields.get("ssh-port"),
            user: fields.get("user").map(|Line(user)| user),
            dir: fields.get("dir").map(|Line(dir)| dir).filter(|dir| !is_off(dir)),
            identity: path(fields, "identity"),
            password_file: path(fields, "password-file"),
        }
    }

    pub fn or(self, default: &Self) -> Self {
        let default = default.clone();
        Self {
            ssh_port: self.ssh_port.or(default.ssh_port),
            user: self.user.or(default.user),
            dir: self.dir.or(default.dir),
            identity: self.identity.or(default.identity),
            password_file: self.password_file.or(default.password_file),
        }
    }
}

/// Variables for everything that later runs in the host's folder.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exports {
    pub values: IndexMap<String, String>,
    /// Folders to put in front of a search path.
    pub paths: IndexMap<String, Vec<String>>,
}

/// A step on the operator's machine, and what hosts do with the files it makes.
#[derive(Debug, Clone)]
pub struct Build {
    /// `None` if the files exist already and are only copied.
    pub step: Option<Setup>,
    pub dir: Option<PathBuf>,
    pub products: Vec<String>,
    pub dest: Option<PathBuf>,
    pub install: Option<String>,
    pub uninstall: Option<String>,
}

impl Value for Fleet {
    const FORM: Form = Form::Mapping;

    fn from_fields(fields: &mut Fields) -> Option<Self> {
        let paths: IndexMap<String, Vec<Line>> = fields.or_default("paths");
        let paths = paths.into_iter().map(|(name, folders)| (name, texts(folders))).collect();
        let exports = Exports { values: fields.or_default("exports"), paths };
        for name in exports.values.keys().chain(exports.paths.keys()) {
            let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            if !is_plain || name.starts_with(|c: char| c.is_ascii_digit()) {
                fields.refuse(expected("a shell variable's name", name));
            }
        }
        Some(Self {
            name: fields.get("name"),
            login: Login::read(fields),
            ssh_config: path(fields, "ssh-config"),
            ssh_options: fields.or_default("ssh-options"),
            connect_timeout: fields.get("connect-timeout"),
            binaries: fields.or_default("binary"),
            build: fields.or_default("build"),
            exports,
            scripts: path(fields, "scripts"),
            exclude: patterns(fields, "exclude"),
            collect: patterns(fields, "collect"),
            keep: fields.or_default("keep"),
            time_limit: fields.get("time-limit"),
            runs: fields.get("runs").map(|RecordsDir(dir)| dir),
        })
    }
}

impl Value for Build {
    const FORM: Form = Form::Mapping;
    const SEPARATOR: Separator = Separator::Lines;

    fn from_fields(fields: &mut Fields) -> Option<Self> {
        let (dir, env): (Option<PathBuf>, _) = (fields.get("dir"), fields.or_default("env"));
        let inputs = fields.or_default("inputs");
        let step = |run| Setup { run, dir: dir.clone(), env, inputs, roles: Vec::new() };
        let build = Self {
            step: fields.get("run").map(step),
            dir,
            products: patterns(fields, "products"),
            dest: path(fields, "dest"),
            install: fields.get("install"),
            uninstall: fields.get("uninstall"),
        };
        if build.products.is_empty() == (build.dest.is_some() || build.install.is_some()) {
            fields.refuse("`products` goes with `dest`, `install` or both");
        }
        Some(build)
    }
}

fn path(fields: &mut Fields, key: &'static str) -> Option<PathBuf> {
    fields.or_default::<OptionalPath>(key).0
}

/// A run always leaves a record, so this cannot be `off`.
struct RecordsDir(PathBuf);

impl Value for RecordsDir {
    fn parse(text: &str) -> Result<Self, String> {
        let why = || expected("a folder, as every run leaves a record", text);
        OptionalPath::parse(text)?.0.map(Self).ok_or_else(why)
    }
}

/// Globs that name files inside one folder.
pub(super) fn patterns(fields: &mut Fields, key: &'static str) -> Vec<String> {
    let patterns = texts(fields.or_default(key));
    let leaves = |text: &&String| text.starts_with('/') || text.split('/').any(|part| part == "..");
    let outside = patterns.iter().find(leaves).map(|it| expected("a path inside the folder", it));
    let malformed = patterns.iter().find_map(|it| Some(globset::Glob::new(it).err()?.to_string()));
    if let Some((node, why)) = fields.node(key).zip(outside.or(malformed)) {
        fields.problems.push(node.invalid(key, why));
    }
    patterns
}

/// Text that may hold spaces and commas, but no line end.
#[derive(Debug, Clone)]
pub struct Line(pub String);

fn texts(lines: Vec<Line>) -> Vec<String> {
    lines.into_iter().map(|Line(text)| text).collect()
}

impl Value for Line {
    const SEPARATOR: Separator = Separator::Lines;

    fn parse(text: &str) -> Result<Self, String> {
        let is_line = !text.is_empty() && !text.contains(char::is_control);
        if is_line { Ok(Self(text.into())) } else { Err(expected("one line of text", text)) }
    }
}

/// A job's name, which has to be usable as a folder's.
#[derive(Debug, Clone)]
pub struct JobName(pub String);

impl JobName {
    pub const LENGTH: usize = 64;

    pub fn nearest_to(text: &str) -> Self {
        let plain = |c: char| if c.is_alphanumeric() || "._-".contains(c) { c } else { '_' };
        let name: String = text.trim_start_matches(['.', '-']).chars().map(plain).collect();
        let name = &name[..name.floor_char_boundary(Self::LENGTH)];
        Self(if name.is_empty() { "job".into() } else { name.into() })
    }
}

impl Value for JobName {
    fn parse(text: &str) -> Result<Self, String> {
        let what = "a name of up to 64 letters, digits and `._-`";
        let name = Self::nearest_to(text);
        if name.0 == text { Ok(name) } else { Err(expected(what, text)) }
    }
}
