//! How each type of setting is read, from a flag or variable and from the job file.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use icu_properties::props::{BinaryProperty, DefaultIgnorableCodePoint};
use indexmap::IndexMap;

use super::canonical;
use super::problems::{Problems, excerpt};
use super::schema::{self, Schema};
use super::yaml::{Node, Shape};
use crate::base::duration;

pub const MAX_NPROC: u32 = 4096;
pub const MAX_RANKS: u32 = 1 << 20;

pub trait Value: Sized {
    /// Whether the flag may stand without a value, and then means `true`.
    const SWITCH: bool = false;

    /// From a flag or a variable. The error says what is wrong, but not with which setting.
    fn parse(text: &str) -> Result<Self, String>;

    /// From a single value in the job file, which alone may name variables.
    fn parse_in_file(text: &str) -> Result<Self, String> {
        Self::parse(text)
    }

    /// From the job file, where it is the value of `key`.
    fn read(node: &Node, key: &str, problems: &mut Problems) -> Option<Self> {
        read_scalar(node, key, problems)
    }

    /// What the job file may hold. The default finds the keys that `read` asks for.
    fn schema() -> Schema {
        schema::observed::<Self>()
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
    let parse = |text| T::parse_in_file(text).map_err(|why| node.error(format!("`{key}`: {why}")));
    problems.check(node.text().and_then(parse))
}

pub fn expected(what: &str, text: &str) -> String {
    format!("expected {what}, found {}", excerpt(text))
}

pub const ON_WORDS: [&str; 3] = ["true", "yes", "on"];
pub const OFF_WORDS: [&str; 4] = ["false", "no", "off", "none"];

fn is_one_of(words: &[&str], text: &str) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text.trim()))
}

pub fn is_off(text: &str) -> bool {
    is_one_of(&OFF_WORDS, text)
}

/// `None` for a word such as `false`, which nobody means as a name.
pub fn switchable_path(path: PathBuf) -> Result<Option<PathBuf>, String> {
    match path.to_str() {
        Some(word) if is_off(word) => Ok(None),
        Some(word) if is_one_of(&ON_WORDS, word) => {
            Err(format!("{}; write ./{word} for one of that name", expected("a path", word)))
        }
        _ => Ok(Some(path)),
    }
}

/// A path, or `off`.
#[derive(Debug, Clone, Default)]
pub struct OptionalPath(pub Option<PathBuf>);

impl Value for OptionalPath {
    fn parse(text: &str) -> Result<Self, String> {
        switchable_path(PathBuf::parse(text)?).map(Self)
    }
}

/// The words of a list as people type it, with commas, spaces or line ends between them.
pub fn words(text: &str) -> impl Iterator<Item = &str> {
    // Such as the byte order mark that `$(cat hosts)` brings along.
    let is_invisible = DefaultIgnorableCodePoint::for_char;
    let separates = move |c: char| c == ',' || c.is_whitespace() || is_invisible(c);
    text.split(separates).filter(|word| !word.is_empty())
}

pub fn number_in(text: &str, range: RangeInclusive<u32>) -> Result<u32, String> {
    let number = text.trim().parse().ok().filter(|number| range.contains(number));
    let what = || format!("a whole number from {} to {}", range.start(), range.end());
    number.ok_or_else(|| expected(&what(), text))
}

impl Value for String {
    fn parse(text: &str) -> Result<Self, String> {
        if text.contains('\0') { Err("it holds a NUL character".into()) } else { Ok(text.into()) }
    }
}

impl Value for PathBuf {
    fn parse(text: &str) -> Result<Self, String> {
        if text.is_empty() { Err("the path is empty".into()) } else { Ok(text.into()) }
    }
}

impl Value for bool {
    const SWITCH: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        match text.trim() {
            word if word == "1" || is_one_of(&ON_WORDS, word) => Ok(true),
            word if word == "0" || is_off(word) => Ok(false),
            _ => Err(expected("true or false", text)),
        }
    }

    fn schema() -> Schema {
        schema::boolean()
    }
}

impl Value for u32 {
    fn parse(text: &str) -> Result<Self, String> {
        text.trim().parse().map_err(|_| expected("a whole number", text))
    }

    fn schema() -> Schema {
        schema::number_or(0, u32::MAX, &[])
    }
}

/// How often a job may restart. `off` is never.
#[derive(Debug, Clone, Copy)]
pub struct Restarts(pub u32);

impl Value for Restarts {
    fn parse(text: &str) -> Result<Self, String> {
        if is_off(text) { Ok(Self(0)) } else { u32::parse(text).map(Self) }
    }

    fn schema() -> Schema {
        schema::or_off(u32::schema())
    }
}

impl Value for bytesize::ByteSize {
    fn parse(text: &str) -> Result<Self, String> {
        text.trim().parse().map_err(|_| expected("a size such as 500GB or 2TiB", text))
    }

    fn schema() -> Schema {
        schema::size()
    }
}

/// A port.
impl Value for u16 {
    fn parse(text: &str) -> Result<Self, String> {
        let port = text.trim().parse().ok().filter(|&port| port > 0);
        port.ok_or_else(|| expected("a port from 1 to 65535", text))
    }

    fn schema() -> Schema {
        schema::number_or(1, u16::MAX.into(), &[])
    }
}

impl Value for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        duration::parse(text).ok_or_else(|| expected(duration::EXPECTED, text))
    }

    fn schema() -> Schema {
        schema::duration_or(&[])
    }
}

/// A duration that can be `off`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Timer(pub Option<Duration>);

impl Value for Timer {
    fn parse(text: &str) -> Result<Self, String> {
        if is_off(text) {
            return Ok(Self(None));
        }
        Ok(Self(Some(Duration::parse(text)?).filter(|time| !time.is_zero())))
    }

    fn schema() -> Schema {
        schema::or_off(schema::duration_or(&["off"]))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Switch {
    Auto,
    On,
    Off,
}

pub fn parse_choice<T: ValueEnum>(text: &str) -> Result<T, String> {
    T::from_str(&canonical(text), true).map_err(|_| {
        let names: Vec<_> = T::value_variants().iter().map(choice_name).collect();
        expected(&format!("one of {}", names.join(", ")), text)
    })
}

pub fn choice_name(choice: &impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

macro_rules! choices {
    ($($choice:ty $(: $yes:ident or $no:ident)?),*) => {$(
        impl Value for $choice {
            fn parse(text: &str) -> Result<Self, String> {
                $(if let Ok(yes) = bool::parse(text) {
                    return Ok(if yes { Self::$yes } else { Self::$no });
                })?
                parse_choice(text)
            }

            fn schema() -> Schema {
                let answers: &[Self] = &[$(Self::$yes, Self::$no)?];
                let choices = schema::choice_or::<Self>(&[]);
                if answers.is_empty() { choices } else { schema::or_boolean(choices) }
            }
        }
    )*};
}

choices!(
    super::HyperparameterStyle,
    Switch: On or Off,
    crate::base::cluster::Role,
    crate::data::Unpack: Always or Never,
    crate::data::UnsafeEntries,
    super::Ending,
    super::Launcher,
    super::LogFormat,
    super::LogLevel,
    super::RemoteShell
);

/// How many processes a node starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Nproc {
    Count(u32),
    Auto,
    Gpu,
    Cpu,
}

impl Value for Nproc {
    fn parse(text: &str) -> Result<Self, String> {
        match canonical(text).as_str() {
            "auto" => Ok(Self::Auto),
            "gpu" => Ok(Self::Gpu),
            "cpu" => Ok(Self::Cpu),
            _ => number_in(text, 1..=MAX_NPROC).map(Self::Count).map_err(|_| {
                expected(&format!("auto, gpu, cpu or a number from 1 to {MAX_NPROC}"), text)
            }),
        }
    }

    fn schema() -> Schema {
        schema::number_or(1, MAX_NPROC, &["auto", "gpu", "cpu"])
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
        let parts = Vec::<String>::read(node, key, problems)?;
        let ranks = Self::parse(&parts.join(","));
        problems.check(ranks.map_err(|why| node.error(format!("`{key}`: {why}"))))
    }

    fn schema() -> Schema {
        schema::one_or_many(schema::or_off(schema::union(
            u32::schema(),
            schema::matching(&format!("{}|[0-9, -]+", schema::any_spelling("all"))),
        )))
    }
}

/// Something that a setting lists.
pub trait Item: Value {
    /// Whether `off` in place of the list means an empty one.
    const OPTIONAL: bool = false;

    /// Cuts a flag's or variable's text into items.
    fn split(text: &str) -> Vec<&str> {
        words(text).collect()
    }
}

/// For items that may hold commas and spaces.
pub fn lines(text: &str) -> Vec<&str> {
    text.lines().map(str::trim).filter(|line| !line.is_empty()).collect()
}

impl Item for String {}
impl Item for crate::base::cluster::Role {}

impl Item for PathBuf {
    const OPTIONAL: bool = true;

    fn split(text: &str) -> Vec<&str> {
        lines(text)
    }
}

fn items<T: Item>(text: &str) -> impl Iterator<Item = &str> {
    let is_empty = T::OPTIONAL && is_off(text);
    T::split(text).into_iter().filter(move |_| !is_empty)
}

impl<T: Item> Value for Vec<T> {
    fn parse(text: &str) -> Result<Self, String> {
        items::<T>(text).map(T::parse).collect()
    }

    fn parse_in_file(text: &str) -> Result<Self, String> {
        items::<T>(text).map(T::parse_in_file).collect()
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

fn check_name(name: &str) -> Result<String, String> {
    let valid = !name.is_empty() && !name.contains(['=', '\0', ' ']);
    if valid {
        Ok(name.into())
    } else {
        Err(expected("a name", name.split_inclusive('=').next().unwrap_or(name)))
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
        let mut pairs = Self::new();
        if let Shape::List(items) = &node.shape {
            pairs.extend(
                items.iter().filter_map(|i| read_scalar::<Self>(i, key, problems)).flatten(),
            );
            return Some(pairs);
        }
        for (name, value) in problems.check(node.entries())? {
            // What `{A: 0,1}` and `{A:1}` come to.
            let is_fragment = name.contains(':') || name.bytes().all(|byte| byte.is_ascii_digit());
            if is_fragment && matches!(value.shape, Shape::Null) {
                let shown = excerpt(name.split_inclusive(':').next().unwrap_or(name));
                let problem = value.error(format!("`{key}`: {shown} has no value"));
                problems
                    .push(problem.hint(
                        "put a space after each colon, and quote a value that holds a comma",
                    ));
            }
            let checked = check_name(name).map_err(|why| value.error(format!("`{key}`: {why}")));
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
