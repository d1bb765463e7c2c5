//! Lists, and maps whose keys are the user's own.

use indexmap::IndexMap;

use super::read::{Separator, Value, expected, read_scalar};
use super::scalars::{MAX_RANKS, number_in};
use crate::base::error::excerpt;
use crate::job::settings::problems::Problems;
use crate::job::settings::schema::{self, Schema};
use crate::job::settings::spelling::{canonical, is_off, words};
use crate::job::settings::yaml::{Node, Shape};

fn items<T: Value>(text: &str) -> Vec<&str> {
    let uncommented = text.lines().filter_map(|line| line.split('#').next());
    match T::SEPARATOR {
        Separator::Words => words(text).collect(),
        Separator::CommentedWords => uncommented.flat_map(words).collect(),
        Separator::Lines | Separator::Nothing if is_off(text) => Vec::new(),
        Separator::Lines => text.lines().map(str::trim).filter(|line| !line.is_empty()).collect(),
        Separator::Nothing => vec![text],
    }
}

impl<T: Value> Value for Vec<T> {
    fn parse(text: &str) -> Result<Self, String> {
        items::<T>(text).into_iter().map(T::parse).collect()
    }

    fn parse_in_file(text: &str) -> Result<Self, String> {
        items::<T>(text).into_iter().map(T::parse_in_file).collect()
    }

    fn read(node: &Node, key: &str, problems: &mut Problems) -> Option<Self> {
        match &node.shape {
            Shape::List(items) => {
                let given = items.iter().filter(|item| !matches!(item.shape, Shape::Null));
                let items: Vec<_> = given.map(|item| T::read(item, key, problems)).collect();
                items.into_iter().collect()
            }
            Shape::Map(_) => Some(vec![T::read(node, key, problems)?]),
            _ => read_scalar(node, key, problems),
        }
    }

    fn repeat(&mut self, later: Self) {
        self.extend(later);
    }

    fn schema() -> Schema {
        schema::one_or_many(T::schema())
    }
}

/// For a type that parses a list from one text, and may be written as a YAML list too.
pub fn read_joined<T: Value>(node: &Node, key: &str, problems: &mut Problems) -> Option<T> {
    let value = T::parse(&Vec::<String>::read(node, key, problems)?.join(","));
    problems.check(value.map_err(|why| node.invalid(key, why)))
}

fn check_name(name: &str) -> Result<String, String> {
    match name.is_empty() || name.contains(['=', '\0', ' ']) {
        true => Err(expected("a name", name.split_inclusive('=').next().unwrap_or(name))),
        false => Ok(name.into()),
    }
}

/// `NAME=VALUE` pairs. Layers add to each other, name by name.
impl<T: Value> Value for IndexMap<String, T> {
    fn parse(text: &str) -> Result<Self, String> {
        let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
        Ok(Self::from([(check_name(name)?, T::parse(value)?)]))
    }

    fn parse_in_file(text: &str) -> Result<Self, String> {
        let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
        Ok(Self::from([(check_name(name)?, T::parse_in_file(value)?)]))
    }

    fn read(node: &Node, key: &str, problems: &mut Problems) -> Option<Self> {
        if let Shape::List(items) = &node.shape {
            let pairs = items.iter().filter_map(|item| read_scalar::<Self>(item, key, problems));
            return Some(pairs.flatten().collect());
        }
        let mut pairs = Self::new();
        for (name, value) in problems.check(node.entries())? {
            // YAML reads `{A: 0,1}` and `{A:1}` as having a key with no value.
            let is_fragment = name.contains(':') || name.bytes().all(|byte| byte.is_ascii_digit());
            if is_fragment && matches!(value.shape, Shape::Null) {
                let shown = excerpt(name.split_inclusive(':').next().unwrap_or(name));
                let hint = "put a space after each colon, and quote a value that holds a comma";
                problems.push(value.invalid(key, format!("{shown} has no value")).hint(hint));
            }
            let checked = check_name(name).map_err(|why| value.invalid(key, why));
            pairs.extend(problems.check(checked).zip(T::read(value, name, problems)));
        }
        Some(pairs)
    }

    fn repeat(&mut self, later: Self) {
        self.extend(later);
    }

    fn overlay(&mut self, stronger: Self) {
        self.extend(stronger);
    }

    fn schema() -> Schema {
        let pairs = schema::list(schema::matching(r"[^= ]+=[\s\S]*"));
        schema::union(schema::mapping(schema::matching("[^= ]+"), T::schema()), pairs)
    }
}

/// Rank numbers, written like `0,4-7`; `None` is `all`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Ranks(pub Option<Vec<u32>>);

impl Value for Ranks {
    fn parse(text: &str) -> Result<Self, String> {
        if canonical(text) == "all" {
            return Ok(Self(None));
        }
        let mut ranks = Vec::new();
        for word in words(text).filter(|word| !is_off(word)) {
            let (low, high) = word.split_once('-').unwrap_or((word, word));
            let low = number_in(low, 0..=MAX_RANKS)?;
            ranks.extend(low..=number_in(high, low..=MAX_RANKS)?);
            if ranks.len() > MAX_RANKS as usize {
                return Err(format!("more than {MAX_RANKS} ranks are listed"));
            }
        }
        Ok(Self(Some(ranks)))
    }

    fn read(node: &Node, key: &str, problems: &mut Problems) -> Option<Self> {
        read_joined(node, key, problems)
    }

    fn schema() -> Schema {
        let ranges = schema::matching(&format!("{}|[0-9, -]+", schema::any_spelling("all")));
        schema::one_or_many(schema::or_off(schema::union(u32::schema(), ranges)))
    }
}
