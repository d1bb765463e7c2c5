//! The folders and files that SageMaker gives a container.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use crate::base::error::{Error, Result};
use crate::base::python::{self, Object, Value};
use crate::os::host::{Facts, read_text};

const DEFAULT_BASE: &str = "/opt/ml";

#[derive(Debug, Clone)]
pub struct Layout {
    base: PathBuf,
}

impl Layout {
    pub fn new(facts: &Facts) -> Self {
        let base = Path::new(facts.var("SAGEMAKER_BASE_DIR").unwrap_or(DEFAULT_BASE));
        // The script runs in `code/`, from where a relative base would lead nowhere.
        Self { base: std::path::absolute(base).unwrap_or_else(|_| base.into()) }
    }

    pub fn exists(&self) -> bool {
        self.base.is_dir()
    }

    pub fn code(&self) -> PathBuf {
        self.base.join("code")
    }

    pub fn model(&self) -> PathBuf {
        self.base.join("model")
    }

    pub fn input(&self) -> PathBuf {
        self.base.join("input")
    }

    pub fn config(&self) -> PathBuf {
        self.input().join("config")
    }

    pub fn channel(&self, name: &str) -> PathBuf {
        self.input().join("data").join(name)
    }

    pub fn output(&self) -> PathBuf {
        self.base.join("output")
    }

    pub fn output_data(&self) -> PathBuf {
        self.output().join("data")
    }

    pub fn intermediate(&self) -> PathBuf {
        self.output().join("intermediate")
    }
}

/// One of the JSON files in `input/config`. Every error names its file and field.
#[derive(Debug, Clone)]
pub struct ConfigFile(PathBuf);

impl ConfigFile {
    pub fn read(layout: &Layout, name: &str) -> Result<(Self, Object)> {
        let path = layout.config().join(name);
        let fail = |problem: String| Error::settings(format!("{}: {problem}", path.display()));
        let text = read_text(&path).map_err(|cause| {
            fail(format!("cannot be read: {cause}"))
                .hint("SageMaker writes it from the job's request; a run by hand must supply it")
        })?;
        match python::parse_file(&text) {
            Ok(Value::Object(fields)) => Ok((Self(path), fields)),
            Ok(other) => Err(fail(format!("must hold an object, not {}", other.kind()))),
            Err(fault) => Err(fail(format!("is not valid JSON: {fault}"))),
        }
    }

    pub fn error(&self, field: &str, problem: impl Display) -> Error {
        Error::settings(format!("{}: `{}` {problem}", self.0.display(), field.escape_debug()))
    }
}
