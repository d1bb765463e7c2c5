//! One of the JSON files in `input/config`. Every error names its file and field.

use std::fmt::Display;
use std::path::PathBuf;

use super::layout::Layout;
use crate::base::error::{Error, Result};
use crate::base::python::{self, Object, Value};
use crate::os::host::read_text;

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
