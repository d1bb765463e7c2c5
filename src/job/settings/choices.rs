//! The settings whose value is one of a few words.

use serde::{Deserialize, Serialize};

use super::problems::Problems;
use super::schema::{self, Schema};
use super::value::{Choice, Value, is_off, parse_choice, words};
use super::yaml::Node;
use crate::job::framework::Framework;
use crate::job::launcher::Launcher;

/// How a node's processes come to an end in a job that succeeds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Ending {
    /// The job waits for them
    Awaited,
    /// They are stopped, successfully, once all awaited nodes have finished
    Stopped,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum RemoteShell {
    /// The image's sshd when every node can use it, else the control channel
    Auto,
    /// The image's sshd
    Sshd,
    /// The control channel
    Builtin,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// How much trainit itself says.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    #[value(alias = "warning")]
    Warn,
    #[default]
    Info,
    Debug,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum HyperparameterStyle {
    /// `--key value` in Python's notation, as SageMaker's toolkit does
    #[default]
    Toolkit,
    /// `--key value`, with lists, maps, booleans and null as JSON
    Json,
    /// Like `json`, but true is a bare `--key` and false is left out
    BareFlags,
    /// `key=value`, with values as for `json`
    KeyValue,
    /// `key=value` in Hydra's override grammar, so that each value keeps its type
    Hydra,
}

impl Choice for Ending {}
impl Choice for HyperparameterStyle {}
impl Choice for Launcher {}
impl Choice for LogFormat {}
impl Choice for LogLevel {}
impl Choice for RemoteShell {}

/// The `framework` setting: names, or `none`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Frameworks(pub Vec<Framework>);

impl Value for Frameworks {
    fn parse(text: &str) -> Result<Self, String> {
        let names = words(text).filter(|&name| !is_off(name));
        names.map(parse_choice).collect::<Result<_, _>>().map(Self)
    }

    fn read(node: &Node, key: &str, problems: &mut Problems) -> Option<Self> {
        let frameworks = Self::parse(&Vec::<String>::read(node, key, problems)?.join(","));
        problems.check(frameworks.map_err(|why| node.error(format!("`{key}`: {why}"))))
    }

    fn repeat(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    fn schema() -> Schema {
        schema::one_or_many(schema::or_off(schema::choice_or::<Framework>(&["none"])))
    }
}
