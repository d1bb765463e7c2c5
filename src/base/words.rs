//! Words as a POSIX shell would need them.

pub fn quoted(word: &str) -> String {
    // The library would also quote `host:80` and `me@host`, which makes a command hard to read.
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-./:,=@%+".contains(c);
    match !word.is_empty() && word.chars().all(is_plain) {
        true => word.into(),
        false => shell_escape::unix::escape(word.into()).into(),
    }
}

pub fn shell_line(words: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    words.into_iter().map(|word| quoted(word.as_ref())).collect::<Vec<_>>().join(" ")
}
