//! The names that `split` and its like give to parts: `x.tar.gz.00`, `x.tgz.part-aa`, `x.zip.001`,
//! `x.tar.gzaa`, `xaa`, `x-00.tar.gz`.

use std::path::Path;

use crate::data::format::endings::{self, COMPRESSED_TAR, LZ_TAR, TAR, ZIP};
use crate::data::format::foreign::Foreign;

const SEPARATORS: [char; 3] = ['.', '_', '-'];
const LABELS: [&str; 4] = ["part", "split", "chunk", "vol"];
/// A counter of letters that is further than this from the one before is a word, such as `sig`.
const LONGEST_GAP: u64 = 26;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Name<'a> {
    /// What all parts have before and after the counter.
    pub pattern: (&'a str, &'a str),
    pub counter: &'a str,
    /// The name of the whole, where the parts' names begin with one that is an archive's.
    whole: Option<&'a str>,
}

impl<'a> Name<'a> {
    /// The name of an archive, and then a counter that `split` could have written.
    pub fn of_archive(path: &'a Path) -> Option<Self> {
        Self::before_label(path, Self::after_ending).filter(Self::is_padded)
    }

    /// Any name with a counter, also before an archive's ending.
    pub fn parse(path: &'a Path) -> Option<Self> {
        Self::before_label(path, |text| {
            Self::after_ending(text).or_else(|| Self::around_counter(text, ""))
        })
    }

    /// Reads what precedes an ending such as `.part`, or else the whole name.
    fn before_label(path: &'a Path, read: impl Fn(&'a str) -> Option<Self>) -> Option<Self> {
        let text = path.to_str()?;
        let stem = LABELS.iter().find_map(|label| text.strip_suffix(label)?.strip_suffix('.'));
        let (stem, label) = text.split_at(stem.unwrap_or(text).len());
        read(stem).map(|name| Self { pattern: (name.pattern.0, label), ..name })
    }

    /// As `split --additional-suffix` writes it.
    pub fn before_ending(path: &'a Path) -> Option<Self> {
        let text = path.to_str()?;
        let ending = all_endings().find(|ending| endings::ends_with(text.as_bytes(), ending))?;
        let (stem, ending) = text.split_at(text.len() - ending.len());
        Self::around_counter(stem, ending)
    }

    fn after_ending(text: &'a str) -> Option<Self> {
        // An ending and what follows it are short, and most names have no such dot.
        let bytes = text.as_bytes();
        let dots = memchr::memrchr_iter(b'.', bytes).take(5);
        let mut dots =
            dots.filter(|&at| matches!(bytes.get(at + 1), Some(b't' | b'T' | b'z' | b'Z')));
        dots.find_map(|at| {
            let ends = all_endings().filter_map(|ending| {
                let end = at + ending.len();
                bytes.get(at..end)?.eq_ignore_ascii_case(ending.as_bytes()).then_some(end)
            });
            let names = ends.filter_map(|end| {
                let (whole, rest) = text.split_at(end);
                let counter = counter_in(rest).filter(|_| !endings::is_misnomer(whole.as_ref()))?;
                let pattern = (&text[..text.len() - counter.len()], "");
                Some(Self { pattern, counter, whole: Some(whole) })
            });
            names.max_by_key(|name| name.whole.map(str::len))
        })
    }

    fn around_counter(stem: &'a str, ending: &'a str) -> Option<Self> {
        let digits = stem.bytes().rev().take_while(u8::is_ascii_digit).count();
        let letters = stem.bytes().rev().take(2).take_while(u8::is_ascii_lowercase).count();
        let length = if letters == 2 { letters } else { digits };
        let (prefix, counter) = stem.split_at(stem.len() - length);
        (length > 0).then_some(Self { pattern: (prefix, ending), counter, whole: None })
    }

    pub fn names_archive(&self) -> bool {
        self.whole.is_some()
    }

    /// The name of the whole, as far as it is known.
    pub fn archive(&self) -> &'a Path {
        Path::new(self.whole.unwrap_or(self.pattern.1))
    }

    /// Whether the counter is an early one of a fixed width, which a date or a word is not.
    pub fn is_padded(&self) -> bool {
        let is_early = Digits::Letters.value(self.counter).is_some_and(|at| at <= LONGEST_GAP);
        (2..=6).contains(&self.counter.len()) && (is_early || self.counter.starts_with('0'))
    }

    /// Whether a set may start with it. Numbers count from 0 or from 1.
    pub fn may_be_first(&self) -> bool {
        !self.is_later() || Digits::Decimal.value(self.counter) == Some(1)
    }

    pub fn is_later(&self) -> bool {
        !["0", "a"].iter().any(|zero| self.counter.trim_start_matches(zero).is_empty())
    }

    pub fn with_counter(&self, counter: &str) -> String {
        [self.pattern.0, counter, self.pattern.1].concat()
    }
}

fn all_endings() -> impl Iterator<Item = &'static str> {
    let ours = [COMPRESSED_TAR, LZ_TAR, TAR, ZIP].into_iter().flatten().copied();
    ours.chain(Foreign::all_tar_endings())
}

/// The counter in what follows an archive's ending.
fn counter_in(rest: &str) -> Option<&str> {
    let labelled = rest.trim_start_matches(SEPARATORS);
    let counter = LABELS.iter().find_map(|label| labelled.strip_prefix(label)).unwrap_or(labelled);
    let counter = counter.trim_start_matches(SEPARATORS);
    let is_counter =
        [Digits::Hexadecimal, Digits::Letters].iter().any(|d| d.value(counter).is_some());
    // One character straight after an ending makes another ending, as in `.zipx`.
    (is_counter && rest.len() > 1).then_some(counter)
}

/// What a counter counts in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Digits {
    Decimal,
    Hexadecimal,
    Letters,
}

impl Digits {
    fn all(self) -> &'static str {
        match self {
            Self::Decimal => "0123456789",
            Self::Hexadecimal => "0123456789abcdef",
            Self::Letters => "abcdefghijklmnopqrstuvwxyz",
        }
    }

    fn value(self, counter: &str) -> Option<u64> {
        let (all, start) = (self.all(), (!counter.is_empty()).then_some(0u64)?);
        counter.chars().try_fold(start, |value, digit| {
            value.checked_mul(all.len() as u64)?.checked_add(all.find(digit)? as u64)
        })
    }

    fn write(self, mut value: u64, width: usize) -> String {
        let (all, mut digits) = (self.all().as_bytes(), Vec::new());
        while value > 0 || digits.len() < width {
            digits.push(char::from(all[(value % all.len() as u64) as usize]));
            value /= all.len() as u64;
        }
        digits.iter().rev().collect()
    }

    pub fn first(self, width: usize) -> String {
        self.write(0, width)
    }

    pub fn next(self, counter: &str) -> String {
        self.write(self.value(counter).unwrap_or(0).saturating_add(1), counter.len())
    }

    /// GNU's `split` widens a counter before it runs out: `89` then `9000`, `yz` then `zaaa`.
    pub fn follows(self, before: &str, counter: &str) -> bool {
        let (next, last) = (self.next(before), &self.all()[self.all().len() - 1..]);
        counter == next || (next.starts_with(last) && counter == next + &self.first(2))
    }

    /// Of names with one pattern, the runs that belong together, each in order.
    pub fn runs<T>(mut names: Vec<(Name, T)>) -> Vec<(Self, Vec<(Name, T)>)> {
        names.sort_by_key(|(name, _)| (name.counter.len(), name.counter));
        let is_hexadecimal = names.iter().any(|(name, _)| {
            name.counter.starts_with('0') && Self::Decimal.value(name.counter).is_none()
        });
        let digits = if is_hexadecimal { Self::Hexadecimal } else { Self::Decimal };
        let (numbered, others): (Vec<_>, Vec<_>) =
            names.into_iter().partition(|(name, _)| digits.value(name.counter).is_some());
        let mut lettered = Vec::<(Name, T)>::new();
        for (name, payload) in others {
            let Some(value) = Self::Letters.value(name.counter) else { continue };
            let belongs = match lettered.last() {
                None => value <= LONGEST_GAP && (name.counter.len() > 1 || value == 0),
                Some((last, _)) if last.counter.len() == name.counter.len() => Self::Letters
                    .value(last.counter)
                    .is_some_and(|last| value - last <= LONGEST_GAP),
                Some((last, _)) => Self::Letters.follows(last.counter, name.counter),
            };
            lettered.extend(belongs.then_some((name, payload)));
        }
        vec![(digits, numbered), (Self::Letters, lettered)]
    }
}
