//! The trait of a setting's type, and the reader of mappings with fixed keys.

use std::collections::HashSet;
use std::fmt::Display;

use crate::base::error::excerpt;
use crate::base::sourced::{Origin, Sourced};
use crate::job::settings::problems::Problems;
use crate::job::settings::schema::{self, Key, Schema};
use crate::job::settings::spelling::{canonical, nearest};
use crate::job::settings::yaml::{Node, Shape};

/// How a value is written in the job file.
pub enum Form {
    /// As text, for `Value::parse_in_file`.
    Scalar,
    /// As a mapping with fixed keys, for `Value::from_fields`.
    Mapping,
    Either,
}

/// What separates the items of a list that is given as one text.
pub enum Separator {
    /// Commas and white space.
    Words,
    /// The same, and `#` starts a comment.
    CommentedWords,
    /// Line ends, for items that may hold commas and spaces. `off` is an empty list.
    Lines,
    /// The text is one item. `off` is an empty list.
    Nothing,
}

pub trait Value: Sized {
    /// Whether the flag may stand without a value, and then means `true`.
    const SWITCH: bool = false;
    const FORM: Form = Form::Scalar;
    const SEPARATOR: Separator = Separator::Words;

    /// From a flag or a variable. The error says what is wrong, but not with which setting.
    /// Only a type that the job file alone can give keeps this default.
    fn parse(_: &str) -> Result<Self, String> {
        Err("expected a mapping of `key: value` lines".into())
    }

    /// From text in the job file, which is the only text that may name variables.
    fn parse_in_file(text: &str) -> Result<Self, String> {
        Self::parse(text)
    }

    /// Must ask for every key before it returns, even of an empty mapping: the keys that it asks
    /// for are the known ones, both for messages and for the schema.
    fn from_fields(_: &mut Fields) -> Option<Self> {
        None
    }

    /// From the job file, where it is the value of `key`.
    fn read(node: &Node, key: &str, problems: &mut Problems) -> Option<Self> {
        match (Self::FORM, &node.shape) {
            (Form::Mapping, _) | (Form::Either, Shape::Map(_)) => {
                Fields::read(node, problems, Self::from_fields)?
            }
            _ => read_scalar(node, key, problems),
        }
    }

    /// What the job file may hold.
    fn schema() -> Schema {
        let (mapping, problems) = (&Node::empty(), &mut Problems::default());
        let mut fields = Fields { mapping, values: Vec::new(), known: Vec::new(), problems };
        Self::from_fields(&mut fields);
        match Self::FORM {
            Form::Scalar => schema::text(),
            Form::Mapping => schema::section(&fields.known),
            Form::Either => schema::union(schema::text(), schema::section(&fields.known)),
        }
    }

    /// Takes in a later use of the same flag.
    fn repeat(&mut self, later: Self) {
        *self = later;
    }

    /// Takes in the value of a layer that has precedence.
    fn overlay(&mut self, stronger: Self) {
        *self = stronger;
    }
}

pub fn read_scalar<T: Value>(node: &Node, key: &str, problems: &mut Problems) -> Option<T> {
    let parse = |text| T::parse_in_file(text).map_err(|why| node.invalid(key, why));
    problems.check(node.text().and_then(parse))
}

pub fn expected(what: &str, text: &str) -> String {
    format!("expected {what}, found {}", excerpt(text))
}

/// A mapping with a fixed set of keys.
pub struct Fields<'a> {
    mapping: &'a Node,
    /// By their keys as trainit spells them.
    values: Vec<(String, &'a Node)>,
    known: Vec<Key>,
    pub problems: &'a mut Problems,
}

impl<'a> Fields<'a> {
    /// Any key that `read` does not ask for is a problem.
    pub fn read<T>(
        mapping: &'a Node,
        problems: &'a mut Problems,
        read: impl FnOnce(&mut Self) -> T,
    ) -> Option<T> {
        let entries = problems.check(mapping.entries())?;
        let values = entries.map(|(name, value)| (canonical(name), value)).collect();
        let mut fields = Self { mapping, values, known: Vec::new(), problems };
        let value = read(&mut fields);
        let known = || fields.known.iter().map(|key| key.name);
        let mut seen = HashSet::new();
        for ((key, _), (name, _)) in mapping.pairs().ok()?.iter().zip(&fields.values) {
            // `x-` keys hold anchors, as in Compose files.
            if name.starts_with("x-") {
                continue;
            }
            if !seen.insert(name) && !key.is_merged {
                let message = format!("the key {} is given twice", excerpt(name));
                fields.problems.push(key.error(message));
            } else if !known().any(|known| known == name) {
                let typed = key.text().unwrap_or_default();
                let mut problem = key.error(format!("unknown key {}", excerpt(typed)));
                let guess = nearest(typed, known());
                problem.hint = guess.map(|guess| format!("the nearest known key is `{guess}`"));
                fields.problems.push(problem);
            }
        }
        Some(value)
    }

    /// A key with no value counts as absent. YAML's `~` is no value, except as a folder.
    pub fn node(&self, key: &str) -> Option<&'a Node> {
        let &(_, value) = self.values.iter().find(|(name, _)| name == key)?;
        let is_home = matches!(key, "dir" | "dest") && value.text() == Ok("~");
        let is_null = matches!(value.shape, Shape::Null) || (value.spells_null && !is_home);
        (!is_null).then_some(value)
    }

    pub fn get<T: Value>(&mut self, key: &'static str) -> Option<T> {
        self.ask(key, false)
    }

    pub fn sourced<T: Value>(&mut self, key: &'static str) -> Option<Sourced<T>> {
        let value = self.get(key)?;
        Some(Sourced::new(value, Origin::JobFile { key, place: self.node(key)?.place() }))
    }

    pub fn or_default<T: Value + Default>(&mut self, key: &'static str) -> T {
        self.get(key).unwrap_or_default()
    }

    pub fn require<T: Value>(&mut self, key: &'static str) -> Option<T> {
        if self.node(key).is_none() {
            self.refuse(format!("`{key}` is missing"));
        }
        self.ask(key, true)
    }

    /// Reports a mistake in the mapping as a whole.
    pub fn refuse(&mut self, message: impl Display) {
        self.problems.push(self.mapping.error(message));
    }

    fn ask<T: Value>(&mut self, name: &'static str, required: bool) -> Option<T> {
        self.known.push(Key { name, required, schema: T::schema });
        T::read(self.node(name)?, name, self.problems)
    }
}
