//! Named patterns that pick figures out of the output.

use regex::bytes::Regex;

use crate::error::{Error, Result};

#[derive(Debug, Clone)]
pub struct Pattern {
    pub name: String,
    regex: Regex,
}

impl Pattern {
    pub fn new(name: &str, text: &str) -> Result<Self> {
        let is_plain = |c: char| c.is_alphanumeric() || "_-./:".contains(c);
        if name.is_empty() || !name.chars().all(is_plain) {
            return Err(Error::settings(format!("`{name}` cannot be the name of a metric"))
                .hint("use letters, digits and `_-./:`"));
        }
        let regex = Regex::new(text)
            .map_err(|cause| Error::settings(format!("the pattern of metric `{name}`: {cause}")))?;
        if regex.captures_len() < 2 {
            return Err(Error::settings(format!("the pattern of metric `{name}` has no group"))
                .hint("put the number in parentheses, as in `images/sec: ([0-9.]+)`"));
        }
        Ok(Self { name: name.to_owned(), regex })
    }

    /// Every match counts: a progress bar redraws itself many times on one line.
    pub fn figures(&self, line: &[u8]) -> impl Iterator<Item = f64> {
        // Most lines do not match, and this test allocates nothing.
        let matches = self.regex.is_match(line).then(|| self.regex.captures_iter(line));
        matches.into_iter().flatten().filter_map(|groups| {
            let first = groups.iter().skip(1).flatten().next()?;
            number(str::from_utf8(first.as_bytes()).ok()?)
        })
    }
}

fn number(text: &str) -> Option<f64> {
    // `[0-9.,]+` also takes the full stop or the comma that follows a number.
    let text = text.trim().trim_end_matches(['.', ',']);
    let whole = text.split('.').next()?;
    let in_thousands = !whole.starts_with("0,") && whole.split(',').skip(1).all(|g| g.len() == 3);
    let text = if in_thousands { text.replace(',', "") } else { text.to_owned() };
    text.parse().ok().filter(|value: &f64| value.is_finite())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_read_as_programs_print_them() {
        let pattern = Pattern::new("rate", r"rate=(\S+)").unwrap();
        let line = b"\xff rate=12.5. rate=1,234.5\rrate=-3e-2, rate=nan rate=1,5 rate=inf rate=7";
        assert_eq!(pattern.figures(line).collect::<Vec<_>>(), [12.5, 1234.5, -0.03, 7.0]);
    }

    #[test]
    fn a_pattern_that_cannot_give_a_figure_is_refused() {
        for (name, text, why) in [
            ("loss", "loss: [0-9.]+", "has no group"),
            ("loss", "loss: ([0-9", "unclosed"),
            ("=cmd()", "(1)", "cannot be the name"),
        ] {
            assert!(Pattern::new(name, text).unwrap_err().message.contains(why), "{name} {text}");
        }
    }
}
