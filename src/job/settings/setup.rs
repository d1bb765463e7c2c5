//! The job file's `setup` section.

use std::path::PathBuf;

use super::text::{Env, TextEnv};
use super::value::{Fields, Form, Separator, Value};
use crate::base::cluster::Role;

/// A step as the job file gives it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Setup {
    pub run: String,
    pub dir: Option<PathBuf>,
    pub env: TextEnv,
    pub inputs: Vec<PathBuf>,
    /// Empty means every role.
    pub roles: Vec<Role>,
}

impl Value for Setup {
    const FORM: Form = Form::Either;
    const SEPARATOR: Separator = Separator::Nothing;

    fn parse(text: &str) -> Result<Self, String> {
        Ok(Self { run: String::parse(text)?, ..Self::default() })
    }

    fn from_fields(fields: &mut Fields) -> Option<Self> {
        Some(Self {
            run: fields.require("run").unwrap_or_default(),
            dir: fields.get("dir"),
            env: fields.or_default("env"),
            inputs: fields.or_default("inputs"),
            roles: fields.or_default("roles"),
        })
    }
}

/// A shell command that prepares a node, rerun only when something it depends on changes.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct SetupStep {
    pub run: String,
    pub dir: Option<PathBuf>,
    pub env: Env,
    pub inputs: Vec<PathBuf>,
}
