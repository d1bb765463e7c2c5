//! The job file as a tree that knows its lines and keeps scalars as they were typed.
//!
//! Deserialising straight into types would stop at the first mistake, and would turn an argument
//! such as `3.10` or `007` into a number.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

use super::canonical;
use super::problems::{Problems, excerpt, nearest};
use super::schema::Key;
use super::value::Value;
use crate::base::error::{Error, Result};

const MAX_DEPTH: usize = 16;
/// Both count what aliases repeat, so that a small file cannot stand for a huge one.
const MAX_NODES: usize = 500_000;
const MAX_TEXT_BYTES: usize = 16 << 20;

#[derive(Debug, Clone)]
pub struct Node {
    file: Rc<str>,
    line: usize,
    pub shape: Shape,
    /// An unquoted `null` or `~`: no value for a key, but text in a list or a variable.
    spells_null: bool,
    /// Text whose line breaks YAML has turned into spaces.
    pub is_folded: bool,
    /// A key that `<<` brought.
    is_merged: bool,
    /// Set only by `keys_asked`.
    asked: Option<Rc<RefCell<Vec<Key>>>>,
}

#[derive(Debug, Clone)]
pub enum Shape {
    Null,
    Text(String),
    List(Vec<Node>),
    /// Each key is a `Text` node.
    Map(Vec<(Node, Node)>),
}

impl Node {
    pub fn empty() -> Self {
        Self::new("".into(), 1, Shape::Null)
    }

    fn new(file: Rc<str>, line: usize, shape: Shape) -> Self {
        Self {
            file,
            line,
            shape,
            spells_null: false,
            is_folded: false,
            is_merged: false,
            asked: None,
        }
    }

    /// The keys that `read` asks of a node of this shape.
    pub fn keys_asked<T>(shape: Shape, read: impl FnOnce(&Self) -> T) -> Vec<Key> {
        let asked = Rc::new(RefCell::default());
        read(&Self { shape, asked: Some(Rc::clone(&asked)), ..Self::empty() });
        asked.take()
    }

    /// Such as `job.yaml:12`.
    pub fn origin(&self) -> String {
        format!("{}:{}", self.file, self.line)
    }

    pub fn error(&self, message: impl std::fmt::Display) -> Error {
        Error::settings(format!("{}: {message}", self.origin()))
    }

    pub fn text(&self) -> Result<&str> {
        match &self.shape {
            Shape::Text(text) => Ok(text),
            Shape::Null => Ok(""),
            Shape::List(_) => Err(self.error("expected a single value, found a list")),
            Shape::Map(_) => Err(self
                .error("expected a single value, found a mapping")
                .hint("quote a value that starts with `{` or holds `: `")),
        }
    }

    pub fn entries(&self) -> Result<impl Iterator<Item = (&str, &Node)>> {
        Ok(self.pairs()?.iter().map(|(key, value)| (key.text().unwrap_or_default(), value)))
    }

    /// Reads a mapping with a fixed set of keys. Any key that `read` does not ask for is a problem.
    pub fn fields<T>(
        &self,
        problems: &mut Problems,
        read: impl FnOnce(&mut Fields) -> T,
    ) -> Option<T> {
        let pairs = problems.check(self.pairs())?;
        let spelt = |(key, value)| (canonical(Node::text(key).unwrap_or_default()), value);
        let values = pairs.iter().map(|(key, value)| spelt((key, value))).collect();
        let mut fields = Fields { node: self, values, known: Vec::new(), problems };
        let value = read(&mut fields);
        let mut seen = HashSet::new();
        for ((key, _), (spelt, _)) in pairs.iter().zip(&fields.values) {
            let name = key.text().unwrap_or_default();
            // `x-` keys hold anchors, as in Compose files.
            if spelt.starts_with("x-") {
                continue;
            }
            if !seen.insert(spelt) && !key.is_merged {
                fields
                    .problems
                    .push(key.error(format!("the key {} is given twice", excerpt(spelt))));
            } else if !fields.known.contains(&spelt.as_str()) {
                let mut problem = key.error(format!("unknown key {}", excerpt(name)));
                let guess = nearest(name, fields.known.iter().copied());
                problem.hint = guess.map(|guess| format!("the nearest known key is `{guess}`"));
                fields.problems.push(problem);
            }
        }
        Some(value)
    }

    fn pairs(&self) -> Result<&[(Node, Node)]> {
        match &self.shape {
            Shape::Map(pairs) => Ok(pairs),
            Shape::Null => Ok(&[]),
            _ => Err(self.error("expected a mapping of `key: value` lines")),
        }
    }

    /// Its nodes, its bytes of text and its depth.
    fn size(&self) -> (usize, usize, usize) {
        let add = |(nodes, bytes, depth): (usize, usize, usize), child: &Node| {
            let (n, b, d) = child.size();
            (nodes + n, bytes + b, depth.max(d + 1))
        };
        match &self.shape {
            Shape::Null => (1, 0, 0),
            Shape::Text(text) => (1, text.len(), 0),
            Shape::List(items) => items.iter().fold((1, 0, 1), add),
            Shape::Map(pairs) => pairs.iter().flat_map(|(k, v)| [k, v]).fold((1, 0, 1), add),
        }
    }
}

pub struct Fields<'a> {
    node: &'a Node,
    /// By their keys as trainit spells them. Merged ones come last.
    values: Vec<(String, &'a Node)>,
    known: Vec<&'static str>,
    pub problems: &'a mut Problems,
}

impl<'a> Fields<'a> {
    /// A key with no value counts as absent.
    pub fn node(&mut self, key: &'static str) -> Option<&'a Node> {
        self.known.push(key);
        let &(_, value) = self.values.iter().find(|(name, _)| name == key)?;
        let is_home = matches!(key, "dir" | "dest") && value.text() == Ok("~");
        Some(value)
            .filter(|value| !matches!(value.shape, Shape::Null) && (is_home || !value.spells_null))
    }

    pub fn get<T: Value>(&mut self, key: &'static str) -> Option<T> {
        self.read(key, false)
    }

    fn read<T: Value>(&mut self, key: &'static str, required: bool) -> Option<T> {
        if let Some(asked) = &self.node.asked {
            asked.borrow_mut().push(Key { name: key, required, schema: T::schema });
        }
        T::read(self.node(key)?, key, self.problems)
    }

    pub fn or_default<T: Value + Default>(&mut self, key: &'static str) -> T {
        self.get(key).unwrap_or_default()
    }

    pub fn require<T: Value>(&mut self, key: &'static str) -> Option<T> {
        if self.node(key).is_none() {
            self.problems.push(self.node.error(format!("`{key}` is missing")));
        }
        self.read(key, true)
    }
}

pub fn parse(file: &str, text: &str) -> Result<Node> {
    let file: Rc<str> = file.into();
    let node = |line, shape| Node::new(file.clone(), line, shape);
    let mut open: Vec<(Node, usize, Vec<Node>)> = Vec::new();
    let mut anchors: HashMap<usize, Node> = HashMap::new();
    let mut root = None;
    let (mut nodes, mut bytes) = (0, 0);

    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|cause| {
            let problem = node(cause.marker().line(), Shape::Null).error(cause.info());
            problem.hint("indent with spaces, and quote any value that starts with `%`, `*` or `{`")
        })?;
        let here = |shape| node(span.start.line(), shape);
        let too_deep = || here(Shape::Null).error(format!("nested more than {MAX_DEPTH} deep"));
        let mut charge = |(more_nodes, more_bytes, depth): (usize, usize, usize), open: usize| {
            (nodes, bytes) = (nodes + more_nodes, bytes + more_bytes);
            if nodes > MAX_NODES || bytes > MAX_TEXT_BYTES {
                let limits = format!("{MAX_NODES} values or {} MiB", MAX_TEXT_BYTES >> 20);
                return Err(here(Shape::Null).error(format!("the file expands to over {limits}")));
            }
            if open + depth > MAX_DEPTH { Err(too_deep()) } else { Ok(()) }
        };
        let (done, anchor) = match event {
            Event::SequenceStart { anchor_id, .. } | Event::MappingStart { anchor_id, .. } => {
                charge((1, 0, 1), open.len())?;
                open.push((here(Shape::Null), anchor_id, Vec::new()));
                continue;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Some((mut done, anchor, children)) = open.pop() else { continue };
                let is_list = matches!(event, Event::SequenceEnd { .. });
                done.shape = if is_list { Shape::List(children) } else { mapping(children)? };
                (done, anchor)
            }
            Event::Scalar { value, style, anchor_id, .. } => {
                charge((1, value.len(), 0), open.len())?;
                let is_plain = matches!(style, ScalarStyle::Plain { .. });
                let is_blank = is_plain && (span.start == span.end || value.is_empty());
                let spells_null = is_plain && matches!(&*value, "null" | "Null" | "NULL" | "~");
                let is_folded = !matches!(style, ScalarStyle::Literal { .. })
                    && (matches!(style, ScalarStyle::Folded { .. })
                        || span.end.line() > span.start.line());
                let shape = if is_blank { Shape::Null } else { Shape::Text(value.into_owned()) };
                (Node { spells_null, is_folded, ..here(shape) }, anchor_id)
            }
            Event::Alias { anchor_id, .. } => {
                let target = anchors.get(&anchor_id).ok_or_else(too_deep)?;
                charge(target.size(), open.len())?;
                (target.clone(), 0)
            }
            _ => continue,
        };
        if anchor != 0 {
            anchors.insert(anchor, done.clone());
        }
        match open.last_mut() {
            Some((_, _, siblings)) => siblings.push(done),
            None if matches!(done.shape, Shape::Null) => {}
            None if root.is_none() => root = Some(done),
            None => return Err(done.error("a job file holds one document, and this is a second")),
        }
    }
    Ok(root.unwrap_or_else(Node::empty))
}

/// Pairs keys with values, refusing repeats and applying `<<` merges.
fn mapping(children: Vec<Node>) -> Result<Shape> {
    let (mut pairs, mut merged) = (Vec::new(), Vec::new());
    let mut seen = HashSet::new();
    let mut children = children.into_iter();
    while let (Some(key), Some(value)) = (children.next(), children.next()) {
        match (key.text()?, value.shape) {
            ("<<", Shape::List(sources)) => merged.extend(sources),
            ("<<", shape) => merged.push(Node { shape, ..value }),
            (name, _) if !seen.insert(name.to_owned()) => {
                return Err(key.error(format!("the key {} is given twice", excerpt(name))));
            }
            (_, shape) => pairs.push((key, Node { shape, ..value })),
        }
    }
    for source in &merged {
        for pair in source.pairs()? {
            if seen.insert(pair.0.text()?.to_owned()) {
                pairs.push((Node { is_merged: true, ..pair.0.clone() }, pair.1.clone()));
            }
        }
    }
    Ok(Shape::Map(pairs))
}
