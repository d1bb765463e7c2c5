//! The several ways in which people spell a name, a yes or no, and a list.

use icu_properties::props::{BinaryProperty, DefaultIgnorableCodePoint};

pub const ON_WORDS: [&str; 3] = ["true", "yes", "on"];
pub const OFF_WORDS: [&str; 4] = ["false", "no", "off", "none"];

/// A name or a choice as trainit spells it: `join-timeout` for `JOIN_TIMEOUT`.
pub fn canonical(word: &str) -> String {
    word.trim().to_ascii_lowercase().replace('_', "-")
}

pub fn is_on(text: &str) -> bool {
    ON_WORDS.contains(&&*canonical(text))
}

pub fn is_off(text: &str) -> bool {
    OFF_WORDS.contains(&&*canonical(text))
}

/// The words of a list as people type it, with commas, spaces or line ends between them.
pub fn words(text: &str) -> impl Iterator<Item = &str> {
    // `$(cat hosts)` may bring a byte order mark along.
    let is_invisible = DefaultIgnorableCodePoint::for_char;
    let separates = move |c: char| c == ',' || c.is_whitespace() || is_invisible(c);
    text.split(separates).filter(|word| !word.is_empty())
}

/// The known word that is closest to a misspelt one.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.chars().take(64).collect::<String>().to_lowercase().replace('_', "-");
    let likeness = |known: &&str| strsim::jaro_winkler(&word, known);
    known.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}
