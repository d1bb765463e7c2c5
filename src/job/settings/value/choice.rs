//! Values that are one of a few words.

use clap::ValueEnum;
use serde::Serialize;

use super::collections::read_joined;
use super::read::{Value, expected};
use crate::base::cluster::Role;
use crate::data::checkpoint::Scope;
use crate::data::{Unpack, UnsafeEntries};
use crate::job::framework::Framework;
use crate::job::launcher::Launcher;
use crate::job::settings::problems::Problems;
use crate::job::settings::schema::{self, Schema};
use crate::job::settings::spelling::{canonical, is_off, words};
use crate::job::settings::yaml::Node;

trait Choice: ValueEnum {
    /// The choices that `true` and `false` stand for, if any.
    const YES_AND_NO: Option<(Self, Self)> = None;
}

impl<T: Choice> Value for T {
    fn parse(text: &str) -> Result<Self, String> {
        match (Self::YES_AND_NO, bool::parse(text)) {
            (Some((yes, no)), Ok(is_yes)) => Ok(if is_yes { yes } else { no }),
            _ => parse_choice(text),
        }
    }

    fn schema() -> Schema {
        let choices = schema::choice_or::<Self>(&[]);
        if Self::YES_AND_NO.is_some() { schema::or_boolean(choices) } else { choices }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Switch {
    Auto,
    On,
    Off,
}

fn parse_choice<T: ValueEnum>(text: &str) -> Result<T, String> {
    T::from_str(&canonical(text), true).map_err(|_| {
        let names: Vec<_> = T::value_variants().iter().map(choice_name).collect();
        expected(&format!("one of {}", names.join(", ")), text)
    })
}

pub fn choice_name(choice: &impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

impl Choice for Switch {
    const YES_AND_NO: Option<(Self, Self)> = Some((Self::On, Self::Off));
}

impl Choice for Unpack {
    const YES_AND_NO: Option<(Self, Self)> = Some((Self::Always, Self::Never));
}

/// How a node's processes come to an end in a job that succeeds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Ending {
    /// The job waits for them
    Awaited,
    /// They are stopped, successfully, once all awaited nodes have finished
    Stopped,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum RemoteShell {
    /// The image's sshd when every node can use it, else the control channel
    Auto,
    /// The image's sshd
    Sshd,
    /// The control channel
    Builtin,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// How much trainit itself says.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum LogLevel {
    Error,
    #[value(alias = "warning")]
    Warn,
    #[default]
    Info,
    Debug,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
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
impl Choice for Role {}
impl Choice for Scope {}
impl Choice for UnsafeEntries {}

/// The `framework` setting: names, or `none`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Frameworks(pub Vec<Framework>);

impl Value for Frameworks {
    fn parse(text: &str) -> Result<Self, String> {
        let names = words(text).filter(|&name| !is_off(name));
        names.map(parse_choice).collect::<Result<_, _>>().map(Self)
    }

    fn read(node: &Node, key: &str, problems: &mut Problems) -> Option<Self> {
        read_joined(node, key, problems)
    }

    fn repeat(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    fn schema() -> Schema {
        schema::one_or_many(schema::or_off(schema::choice_or::<Framework>(&["none"])))
    }
}
