//! The job file as a tree that knows its lines and keeps scalars as they were typed.
//!
//! Deserialising straight into types would stop at the first mistake, and would turn an argument
//! such as `3.10` or `007` into a number.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::rc::Rc;

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle};

use crate::base::error::{Error, Result, excerpt};

const MAX_DEPTH: usize = 16;
/// Both limits count what aliases repeat, so that a small file cannot expand to a huge tree.
const MAX_NODES: usize = 500_000;
const MAX_TEXT_BYTES: usize = 16 << 20;

#[derive(Debug, Clone)]
pub struct Node {
    file: Rc<str>,
    line: usize,
    pub shape: Shape,
    /// An unquoted `null` or `~`: no value for a key, but text in a list or a variable.
    pub spells_null: bool,
    /// Text whose line breaks YAML has turned into spaces.
    pub is_folded: bool,
    /// A key that a `<<` merge copied from another mapping.
    pub is_merged: bool,
}

#[derive(Debug, Clone)]
pub enum Shape {
    Null,
    Text(String),
    List(Vec<Node>),
    /// Each key is a single value. Merged keys come last.
    Map(Vec<(Node, Node)>),
}

impl Node {
    pub fn empty() -> Self {
        Self::new("".into(), 1, Shape::Null)
    }

    fn new(file: Rc<str>, line: usize, shape: Shape) -> Self {
        Self { file, line, shape, spells_null: false, is_folded: false, is_merged: false }
    }

    /// Such as `job.yaml:12`.
    pub fn place(&self) -> String {
        format!("{}:{}", self.file, self.line)
    }

    pub fn error(&self, message: impl Display) -> Error {
        Error::settings(format!("{}: {message}", self.place()))
    }

    /// Says why this is no valid value of `key`.
    pub fn invalid(&self, key: &str, why: impl Display) -> Error {
        self.error(format_args!("`{key}`: {why}"))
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

    /// A mapping's values, each with the text of its key.
    pub fn entries(&self) -> Result<impl Iterator<Item = (&str, &Node)>> {
        Ok(self.pairs()?.iter().map(|(key, value)| (key.text().unwrap_or_default(), value)))
    }

    pub fn pairs(&self) -> Result<&[(Node, Node)]> {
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

pub fn parse(file: &str, text: &str) -> Result<Node> {
    let file: Rc<str> = file.into();
    let node = |line, shape| Node::new(file.clone(), line, shape);
    // Each unfinished list or mapping, with its anchor and its children so far.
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
