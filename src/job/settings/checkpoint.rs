//! The values of `checkpoint`, `keep-checkpoints` and `resume`.

use super::fleet::{Line, patterns};
use super::pairs::{self, Pair};
use super::schema::{self, Schema};
use super::spelling::{canonical, is_off, is_on};
use super::text::Text;
use super::transfers::{ReadText, split_outside_variables};
use super::value::{Fields, Form, Value, expected, number_in};
use crate::data::checkpoint::{Keep, Resume, Scope};

#[derive(Debug, Clone, Default)]
pub struct Saves {
    /// `None` is `off`, which overrules a weaker layer.
    pub dir: Option<Text>,
    pub url: Option<Text>,
    pub marker: Option<String>,
    pub logs: Vec<String>,
    pub restore: Scope,
}

impl Saves {
    fn from_pair(text: &str, pair: Option<Pair>, read: ReadText) -> Result<Self, String> {
        let (dir, url) = pair.map_or((text, None), |(dir, url)| (dir, Some(url)));
        if dir.is_empty() || url == Some("") {
            return Err(expected("DIR or DIR=URL", text));
        }
        let dir = (!is_off(text)).then(|| read(dir)).transpose()?;
        Ok(Self { dir, url: url.map(read).transpose()?, ..Self::default() })
    }
}

impl Value for Saves {
    const FORM: Form = Form::Either;

    fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        Self::from_pair(text, pairs::dir_and_optional_url(text)?, Text::parse)
    }

    fn parse_in_file(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let pair = split_outside_variables(text, pairs::dir_and_optional_url)?;
        Self::from_pair(text, pair, Text::parse_in_file)
    }

    fn from_fields(fields: &mut Fields) -> Option<Self> {
        let logs = patterns(fields, "logs");
        Some(Self {
            dir: fields.require("dir"),
            url: fields.get("url"),
            marker: fields.get("marker").map(|Marker(pattern)| pattern),
            // People write a folder as `wandb/`.
            logs: logs.iter().map(|pattern| pattern.trim_end_matches('/').into()).collect(),
            restore: fields.or_default("restore"),
        })
    }

    /// A flag or variable says only where the saves go. How the script writes them stays true.
    fn overlay(&mut self, stronger: Self) {
        (self.dir, self.url) = (stronger.dir, stronger.url);
    }
}

struct Marker(String);

impl Value for Marker {
    fn parse(text: &str) -> Result<Self, String> {
        let Line(pattern) = Line::parse(text)?;
        if pattern.is_empty() || pattern.contains('/') {
            return Err(expected("a file's name with no folder, such as DONE or *.ok", text));
        }
        globset::Glob::new(&pattern).map_err(|why| why.to_string())?;
        Ok(Self(pattern))
    }
}

impl Value for Keep {
    fn parse(text: &str) -> Result<Self, String> {
        if canonical(text) == "all" {
            return Ok(Self::All);
        }
        let count = number_in(text, 1..=u32::MAX);
        count.map(Self::Newest).map_err(|_| expected("`all` or a whole number from 1", text))
    }

    fn schema() -> Schema {
        schema::number_or(1, u32::MAX, &["all"])
    }
}

impl Value for Resume {
    fn parse(text: &str) -> Result<Self, String> {
        match text.trim().parse() {
            Ok(generation @ 1..) => Ok(Self::Generation(generation)),
            _ if canonical(text) == "latest" || is_on(text) => Ok(Self::Latest),
            _ if is_off(text) => Ok(Self::Nothing),
            _ => Err(expected("`latest`, `none` or a generation's number, from 1", text)),
        }
    }

    fn schema() -> Schema {
        let words = ["latest", "none", "true", "yes", "on", "false", "no", "off"];
        let more = serde_json::json!({"type": ["boolean"]});
        let mut schema = schema::union(schema::number_or(1, u32::MAX, &words), more);
        schema["examples"] = words[..2].into();
        schema
    }
}
