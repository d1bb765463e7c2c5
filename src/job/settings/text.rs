//! Text in which the job file names variables: `$NAME`, `${NAME}` and `${NAME:-default}`.

use std::ffi::{OsStr, OsString};

use indexmap::IndexMap;

use super::value::Value;
use crate::base::error::excerpt;

pub type Env = IndexMap<String, String>;
/// Variables whose values may name others.
pub type TextEnv = IndexMap<String, Text>;

/// How deep defaults may nest.
const MAX_DEPTH: usize = 8;

/// Only the job file names variables. From anywhere else, text is one plain piece.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Text(pub(super) Vec<Piece>);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Piece {
    /// It may hold placeholders.
    Plain(OsString),
    /// `$$`
    Dollar,
    Variable {
        name: String,
        default: Option<Text>,
    },
}

impl Text {
    pub fn plain(text: impl Into<OsString>) -> Self {
        Self(vec![Piece::Plain(text.into())])
    }

    /// `start`, and then the variable's value.
    pub fn ending_in(start: &str, name: &str) -> Self {
        Self(vec![Piece::Plain(start.into()), Piece::Variable { name: name.into(), default: None }])
    }

    /// The whole text, if it has nothing to expand but placeholders.
    pub fn as_plain(&self) -> Option<&OsStr> {
        match &self.0[..] {
            [] => Some(OsStr::new("")),
            [Piece::Plain(text)] => Some(text),
            _ => None,
        }
    }

    /// The parts that may hold placeholders.
    pub fn plain_parts(&self) -> Vec<&OsStr> {
        let parts = self.0.iter().flat_map(|piece| match piece {
            Piece::Plain(text) => vec![text.as_os_str()],
            Piece::Variable { default: Some(default), .. } => default.plain_parts(),
            _ => Vec::new(),
        });
        parts.collect()
    }

    pub fn variables(&self) -> Vec<&str> {
        let mut names = Vec::new();
        for piece in &self.0 {
            if let Piece::Variable { name, default } = piece {
                names.push(name.as_str());
                names.extend(default.iter().flat_map(Self::variables));
            }
        }
        names
    }

    pub fn is_only_variables(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(|piece| matches!(piece, Piece::Variable { .. }))
    }

    pub(super) fn push_plain(&mut self, text: &str) {
        match self.0.last_mut() {
            Some(Piece::Plain(last)) => last.push(text),
            _ if text.is_empty() => {}
            _ => self.0.push(Piece::Plain(text.into())),
        }
    }

    fn with_variables(mut rest: &str, place: Place) -> Result<Self, String> {
        let mut text = Self::default();
        while let Some(at) = rest.find('$') {
            text.push_plain(&rest[..at]);
            if let Some((piece, after)) = Piece::starting(&rest[at..], place)? {
                text.0.push(piece);
                rest = after;
            } else {
                text.push_plain("$");
                rest = &rest[at + 1..];
            }
        }
        text.push_plain(rest);
        Ok(text)
    }
}

/// Variables stay unexpanded, so the result is the same on every node.
impl std::fmt::Display for Text {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.iter().try_for_each(|piece| match piece {
            Piece::Plain(text) => text.display().fmt(f),
            Piece::Dollar => f.write_str("$$"),
            Piece::Variable { name, default: None } => write!(f, "${{{name}}}"),
            Piece::Variable { name, default: Some(default) } => write!(f, "${{{name}:-{default}}}"),
        })
    }
}

impl Value for Text {
    fn parse(text: &str) -> Result<Self, String> {
        String::parse(text).map(Self::plain)
    }

    fn parse_in_file(text: &str) -> Result<Self, String> {
        Self::with_variables(&String::parse(text)?, Place::default())
    }
}

/// Where a variable is written.
#[derive(Clone, Copy, Default)]
pub(super) struct Place {
    /// In a command, quotes around a default are not part of it.
    in_command: bool,
    depth: usize,
}

impl Place {
    pub(super) const COMMAND: Self = Self { in_command: true, depth: 0 };
}

impl Piece {
    /// The piece that `text` starts with, and the rest. `None` if its leading `$` is only a dollar.
    pub(super) fn starting(text: &str, place: Place) -> Result<Option<(Self, &str)>, String> {
        if let Some(after) = text.strip_prefix("$$") {
            return Ok(Some((Self::Dollar, after)));
        }
        let variable = |name: &str, default| Self::Variable { name: name.into(), default };
        let Some(inside) = text.strip_prefix("${") else {
            let (name, after) = leading_name(text.strip_prefix('$').unwrap_or_default());
            return Ok(is_upper_case(name).then(|| (variable(name, None), after)));
        };
        let (name, rest) = leading_name(inside);
        if name.is_empty() {
            return Ok(None);
        }
        if let Some(after) = rest.strip_prefix('}') {
            return Ok(Some((variable(name, None), after)));
        }
        let Some(rest) = rest.strip_prefix(":-") else {
            // Hydra's `${model.lr}` and `${now:%H}` are the program's own.
            if !is_upper_case(name) {
                return Ok(None);
            }
            let start = excerpt(&format!("${{{name}{}", String::from_iter(rest.chars().next())));
            return Err(format!(
                "{start} is neither ${{{name}}} nor ${{{name}:-default}}; write $$ for a dollar"
            ));
        };
        let end = closing_brace(rest).ok_or(format!("`${{{name}:-` is not closed"))?;
        if place.depth == MAX_DEPTH {
            return Err(format!("defaults are nested more than {MAX_DEPTH} deep"));
        }
        let in_quotes = |quote| rest[..end].strip_prefix(quote)?.strip_suffix(quote);
        let unquoted = in_quotes('"').or_else(|| in_quotes('\'')).filter(|_| place.in_command);
        let deeper = Place { depth: place.depth + 1, ..place };
        let default = Text::with_variables(unquoted.unwrap_or(&rest[..end]), deeper)?;
        Ok(Some((variable(name, Some(default)), &rest[end + 1..])))
    }
}

fn leading_name(text: &str) -> (&str, &str) {
    if text.starts_with(|c: char| c.is_ascii_digit()) {
        return ("", text);
    }
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    text.split_at(end.unwrap_or(text.len()))
}

fn is_upper_case(name: &str) -> bool {
    name.contains(char::is_uppercase) && !name.contains(char::is_lowercase)
}

fn closing_brace(text: &str) -> Option<usize> {
    let mut open = 1;
    text.bytes().position(|byte| {
        open += i32::from(byte == b'{') - i32::from(byte == b'}');
        open == 0
    })
}

/// Replaces each `=` inside a `${...}`, and keeps the length so that offsets still apply.
pub(super) fn hide_inner_equals(text: &str) -> String {
    let (mut shown, mut rest) = (String::new(), text);
    while let Some((before, inside)) = rest.split_once("${") {
        let (inside, after) = inside.split_at(closing_brace(inside).unwrap_or(inside.len()));
        shown.extend([before, "${", &inside.replace('=', "_")]);
        rest = after;
    }
    shown + rest
}
