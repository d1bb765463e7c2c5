//! The entries of the `data` and `output` settings.

use super::pairs::{self, Pair};
use super::schema::{self, Schema};
use super::text::{Text, TextEnv, hide_inner_equals};
use super::value::{Fields, Form, Separator, Value, expected};
use crate::base::cluster::Role;
use crate::data::Unpack;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Source {
    pub source: Text,
    pub dest: Text,
    /// The text before it was split at `=`, if its variables may yet show it to be one path.
    pub whole: Option<Text>,
    /// `None` follows the `unpack` setting.
    pub unpack: Option<Unpack>,
    pub sha256: Option<String>,
    pub shard: bool,
    pub overlay: bool,
    /// Empty means every role, or every training role if it is sharded.
    pub roles: Vec<Role>,
    pub env: TextEnv,
}

pub const DEFAULT_DEST: &str = "data";

pub(super) type ReadText = fn(&str) -> Result<Text, String>;
type Splitter = fn(&str) -> Result<Option<Pair<'_>>, String>;

/// Never splits at an `=` in a variable's default, or at one that its value brings later.
pub(super) fn split_outside_variables(
    text: &str,
    split: Splitter,
) -> Result<Option<Pair<'_>>, String> {
    let at = split(&hide_inner_equals(text))?.map(|(first, _)| first.len());
    Ok(at.map(|at| (&text[..at], &text[at + 1..])))
}

impl Source {
    fn from_pair(text: &str, pair: Option<Pair>, read: ReadText) -> Result<Self, String> {
        let (dest, source) = pair.unwrap_or((DEFAULT_DEST, text));
        if dest.is_empty() || source.is_empty() {
            return Err(expected("[DEST=]SOURCE", text));
        }
        Ok(Self { source: read(source)?, dest: read(dest)?, ..Self::default() })
    }
}

impl Value for Source {
    const FORM: Form = Form::Either;
    const SEPARATOR: Separator = Separator::Lines;

    fn parse(text: &str) -> Result<Self, String> {
        Self::from_pair(text, pairs::dest_and_source(text)?, Text::parse)
    }

    fn parse_in_file(text: &str) -> Result<Self, String> {
        let pair = split_outside_variables(text, pairs::dest_and_source)?;
        let whole = Text::parse_in_file(text)?;
        let whole = Some(whole).filter(|whole| pair.is_some() && whole.as_plain().is_none());
        Ok(Self { whole, ..Self::from_pair(text, pair, Text::parse_in_file)? })
    }

    fn from_fields(fields: &mut Fields) -> Option<Self> {
        Some(Self {
            source: fields.require("source").unwrap_or_default(),
            dest: fields.get("dest").unwrap_or_else(|| Text::plain(DEFAULT_DEST)),
            whole: None,
            unpack: fields.get("unpack"),
            sha256: fields.get("sha256").map(|Sha256(digest)| digest),
            shard: fields.or_default("shard"),
            overlay: fields.or_default("overlay"),
            roles: fields.or_default("roles"),
            env: fields.or_default("env"),
        })
    }
}

struct Sha256(String);

impl Value for Sha256 {
    fn parse(text: &str) -> Result<Self, String> {
        let digest = text.trim().to_ascii_lowercase();
        let valid = digest.len() == 64 && digest.bytes().all(|byte| byte.is_ascii_hexdigit());
        if valid { Ok(Self(digest)) } else { Err(expected("64 hexadecimal digits", text)) }
    }

    fn schema() -> Schema {
        schema::matching("[0-9a-fA-F]{64}")
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Upload {
    pub dir: Text,
    pub url: Text,
}

impl Upload {
    fn from_pair(text: &str, pair: Option<Pair>, read: ReadText) -> Result<Self, String> {
        let pair = pair.filter(|(dir, url)| !dir.is_empty() && !url.is_empty());
        let (dir, url) = pair.ok_or_else(|| expected("DIR=URL", text))?;
        Ok(Self { dir: read(dir)?, url: read(url)? })
    }
}

impl Value for Upload {
    const FORM: Form = Form::Either;
    const SEPARATOR: Separator = Separator::Lines;

    fn parse(text: &str) -> Result<Self, String> {
        Self::from_pair(text, pairs::dir_and_url(text)?, Text::parse)
    }

    fn parse_in_file(text: &str) -> Result<Self, String> {
        let pair = split_outside_variables(text, pairs::dir_and_url)?;
        Self::from_pair(text, pair, Text::parse_in_file)
    }

    fn from_fields(fields: &mut Fields) -> Option<Self> {
        let (dir, url) = (fields.require("dir"), fields.require("url"));
        Some(Self { dir: dir?, url: url? })
    }
}
