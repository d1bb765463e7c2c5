//! Texts, paths, numbers and durations.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use super::read::{Separator, Value, expected};
use crate::base::duration;
use crate::job::settings::schema::{self, Schema};
use crate::job::settings::spelling::{canonical, is_off, is_on};

pub const MAX_NPROC: u32 = 4096;
pub const MAX_RANKS: u32 = 1 << 20;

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
    const SEPARATOR: Separator = Separator::Lines;

    fn parse(text: &str) -> Result<Self, String> {
        if text.is_empty() { Err("the path is empty".into()) } else { Ok(text.into()) }
    }
}

/// `None` for a word such as `false`, which nobody means as a file's name.
pub fn switchable_path(path: PathBuf) -> Result<Option<PathBuf>, String> {
    match path.to_str() {
        Some(word) if is_off(word) => Ok(None),
        Some(word) if is_on(word) => {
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

impl Value for bool {
    const SWITCH: bool = true;

    fn parse(text: &str) -> Result<Self, String> {
        match text.trim() {
            word if word == "1" || is_on(word) => Ok(true),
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
