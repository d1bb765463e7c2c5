//! The user's program: which names it may have, and how it is run.

use std::path::Path;

use super::hyperparameters::Hyperparameters;
use crate::base::error::{Error, ErrorKind, Result};
use crate::os::host::Facts;

const KEY: &str = "sagemaker_program";
const VARIABLE: &str = "SAGEMAKER_PROGRAM";

/// A relative path that can neither leave `code/` by name nor be taken for an option.
pub struct EntryPoint(String);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EntryKind {
    /// Run by Python, after `requirements.txt` is installed.
    Script,
    /// A module of the package that `setup.py` installs.
    Module,
    /// A shell script or any other executable.
    Command,
}

impl EntryPoint {
    pub fn choose(hyperparameters: &Hyperparameters, facts: &Facts) -> Result<Self> {
        let from_variable = facts.var(VARIABLE).map(String::from);
        let Some(name) = from_variable.clone().or_else(|| hyperparameters.text(KEY)) else {
            return Err(hyperparameters.error(KEY, "is missing, so there is nothing to run").hint(
                format!("give the estimator an `entry_point`, or set {VARIABLE} in the image"),
            ));
        };
        let Some(flaw) = flaw(&name) else { return Ok(Self(name)) };
        let problem = format!("is {name:?}, which {flaw}");
        let error = match from_variable {
            Some(_) => Error::settings(format!("{VARIABLE} {problem}")),
            None => hyperparameters.error(KEY, problem),
        };
        Err(error.hint("name a path inside the source folder, such as train.py or bin/train.sh"))
    }

    pub fn name(&self) -> &str {
        &self.0
    }

    pub fn stem(&self) -> &str {
        self.0.strip_suffix(".py").unwrap_or(&self.0)
    }

    pub fn module(&self) -> String {
        self.stem().replace('/', ".")
    }

    pub fn kind(&self, code: &Path) -> EntryKind {
        if self.0.ends_with(".sh") {
            EntryKind::Command
        } else if code.join("setup.py").exists() {
            EntryKind::Module
        } else if self.0.ends_with(".py") {
            EntryKind::Script
        } else {
            EntryKind::Command
        }
    }

    /// A module is not looked for, as installing may build it or bring it from another package.
    pub fn check_present(&self, code: &Path, kind: EntryKind) -> Result<()> {
        let path = code.join(&self.0);
        if kind != EntryKind::Module && !path.is_file() {
            let message = format!("the entry point `{}` is not in {}", self.0, code.display());
            return Err(Error::new(ErrorKind::CommandNotFound, message).hint(contents(code)));
        }
        let inside = || Some(path.canonicalize().ok()?.starts_with(code.canonicalize().ok()?));
        if kind == EntryKind::Command && inside() != Some(true) {
            let message = format!("the entry point `{}` leads out of {}", self.0, code.display());
            return Err(Error::settings(message).hint("put the file there in place of the link"));
        }
        Ok(())
    }
}

fn flaw(name: &str) -> Option<String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._+-/".contains(c);
    if let Some(stray) = name.chars().find(|&c| !allowed(c)) {
        Some(format!("holds {stray:?}; only letters, digits and . _ + - / are allowed"))
    } else if name.starts_with(['-', '+', '/']) {
        Some(format!("starts with `{}`", &name[..1]))
    } else if name.split('/').any(|part| matches!(part, "" | "." | "..")) {
        Some("has an empty, `.` or `..` part".into())
    } else {
        None
    }
}

fn contents(code: &Path) -> String {
    const SHOWN: usize = 12;
    let entries = std::fs::read_dir(code).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|e| e.file_name().to_string_lossy().into_owned()).collect();
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    match names.len() {
        0 => "that folder is empty: set `sagemaker_submit_directory`, or copy the code into the image"
            .into(),
        1..=SHOWN => format!("that folder holds {}", names.join(", ")),
        all => format!("that folder holds {} and {} more", names[..SHOWN].join(", "), all - SHOWN),
    }
}
