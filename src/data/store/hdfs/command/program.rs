//! Runs the image's `hadoop fs`, which reaches any file system that Hadoop knows.

use std::collections::HashMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tempfile::NamedTempFile;
use tracing::info;

use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault, OnDisk};
use crate::data::store::hdfs::faults::{error_lines, judge, says_absent};
use crate::data::store::url::Address;
use crate::data::transfer::{Child, Limits, Session, child};
use crate::os::host::{Facts, is_executable};

/// `user,secret` for the vendors' forks that log in with `hadoop.job.ugi`.
const UGI: &str = "HADOOP_JOB_UGI";
pub const ARGUMENTS_AT_ONCE: usize = 1000;

/// Why the command is used, once that is known.
pub type Why = Arc<OnceLock<String>>;

pub struct HadoopCommand {
    program: PathBuf,
    why: Why,
    /// The scheme and the authority.
    pub root: String,
    facts: Arc<Facts>,
    pub limits: Limits,
    /// Set at the first use. Holds the login, which must not be among the arguments.
    login: OnceLock<Option<NamedTempFile>>,
}

/// A row of `-ls`.
#[derive(Clone, PartialEq, Eq)]
pub struct Row {
    /// `None` for a folder.
    pub size: Option<u64>,
    pub minute: String,
}

impl HadoopCommand {
    pub fn program(facts: &Facts) -> Option<PathBuf> {
        let in_home = facts.var("HADOOP_HOME").map(|home| Path::new(home).join("bin/hadoop"));
        in_home.filter(|path| is_executable(path)).or_else(|| facts.program("hadoop"))
    }

    pub fn find(at: &Address, session: &Session, why: Why) -> Fallible<Self> {
        let (facts, limits) = (&session.facts, session.limits);
        let program = Self::program(facts).ok_or_else(|| {
let why = why.get().map_or("", String::as_str);
            Error::settings(format!("{why}, and there is no `hadoop` command to do it instead"))
                .hint("check the URL, or add a Hadoop client to the image, on PATH or under HADOOP_HOME")
        })?;
        Ok(Self {
            program,
            why,
            root: format!("{}://{}", at.scheme, at.authority),
            facts: facts.clone(),
            limits,
            login: OnceLock::new(),
        })
    }

    pub fn start(&self, verb: &[&str], paths: Vec<String>, extra: Duration) -> Fallible<Child> {
        if self.login.get().is_none() {
            let login =
                self.facts.var(UGI).map(login_file).transpose().writing(std::env::temp_dir())?;
            if self.login.set(login).is_ok() {
                let why = self.why.get().map_or("", String::as_str);
                info!("using {}, because {why}", self.program.display());
            }
        }
        let mut command = child::command(&self.program, &self.facts);
        command.arg("fs").env_remove(UGI);
        if let Some(Some(login)) = self.login.get() {
            command.arg("-conf").arg(login.path());
        }
        // Under the C locale Java turns other characters in names into question marks.
        let locale = self.facts.var("LC_ALL").or(self.facts.var("LANG"));
        if !locale.is_some_and(|locale| locale.contains('.')) {
            command.env("LC_ALL", "C.UTF-8");
        }
        command.args(verb).args(paths);
        Child::spawn(command, self.silence() + extra)
    }

    pub async fn run(&self, verb: &[&str], paths: Vec<String>) -> Fallible<Vec<u8>> {
        self.start(verb, paths, Duration::ZERO)?.output(judge).await
    }

    pub fn cat(&self, paths: impl IntoIterator<Item: AsRef<str>>) -> Fallible<Child> {
        self.start(&["-cat"], self.literals(paths), Duration::ZERO)
    }

    pub fn literal(&self, path: &str) -> String {
        self.root.clone() + &escaped(path)
    }

    pub fn literals(&self, paths: impl IntoIterator<Item: AsRef<str>>) -> Vec<String> {
        paths.into_iter().map(|path| self.literal(path.as_ref())).collect()
    }

    /// What is at each of these paths that exists.
    pub async fn look_at(&self, paths: &[String]) -> Fallible<HashMap<String, Row>> {
        let mut rows = HashMap::new();
        for paths in paths.chunks(ARGUMENTS_AT_ONCE) {
            let mut child = self.start(&["-ls", "-d"], self.literals(paths), Duration::ZERO)?;
            let (mut output, mut absent) = (Vec::new(), 0);
            let ending = loop {
                let judge = |stderr: &str| {
                    absent = error_lines(stderr).into_iter().filter(|it| says_absent(it)).count();
                    judge(stderr)
                };
                match child.next(judge).await {
                    Ok(Some(bytes)) => output.extend(bytes),
                    ending => break ending,
                }
            };
            let output = String::from_utf8_lossy(&output);
            let found: Vec<_> = output.lines().filter_map(parse_row).collect();
            if found.len() + absent < paths.len() {
                // Otherwise a command that died would say that the rest is absent.
                ending.map_err(|fault| match fault.is_about_data() {
                    true => Fault::Retryable("`hadoop fs -ls` left out files".into()),
                    false => fault,
                })?;
            }
            rows.extend(found.into_iter().map(|(path, row)| (path.to_owned(), row)));
        }
        Ok(rows)
    }

    /// A JVM has to start, and Hadoop has retries of its own.
    pub fn silence(&self) -> Duration {
        (7 * self.limits.idle_timeout).max(Duration::from_secs(60))
    }
}

/// Every path is a pattern to the command.
pub fn escaped(path: &str) -> String {
    let escape = |c: char| if "\\*?[]{}".contains(c) { format!("\\{c}") } else { c.into() };
    path.chars().map(escape).collect()
}

pub fn parse_row(row: &str) -> Option<(&str, Row)> {
    let fields: Vec<_> = row.split_whitespace().collect();
    let is_date = |field: &&str| field.len() == 10 && field.split('-').map(str::len).eq([4, 2, 2]);
    let date =
        fields.iter().position(is_date).filter(|&date| date >= 3 && row.starts_with(['-', 'd']))?;
    let size = fields[date - 1].parse().ok()?;
    let minute = format!("{} {} ", fields[date], fields.get(date + 1)?);
    let url = row.split_once(&minute)?.1;
    let path =
        url.split_once("://").filter(|_| !url.starts_with('/')).map_or(url, |(_, rest)| rest);
    Some((&path[path.find('/')?..], Row { size: row.starts_with('-').then_some(size), minute }))
}

fn login_file(ugi: &str) -> std::io::Result<NamedTempFile> {
    let value = quick_xml::escape::partial_escape(ugi);
    let mut file = tempfile::Builder::new().suffix(".xml").tempfile()?;
    write!(
        file,
        "<configuration><property><name>hadoop.job.ugi</name><value>{value}</value></property></configuration>"
    )?;
    Ok(file)
}
