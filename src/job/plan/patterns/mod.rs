//! Named patterns that pick figures out of the output.

mod number;

use regex::bytes::Regex;
use regex_syntax::ast::parse::Parser;
use regex_syntax::ast::{Ast, Group};

use crate::base::error::{Context, Error, ErrorKind, Result};

/// What a group such as `([0-9.]+)` means to take, and would miss.
const SIGN: &str = r"(?:(?-u:\B)[-+])?";
const NOT_FINITE: &str = r"(?-u:\b)(?i-u:nan|inf(?:inity)?)(?-u:\b)";
const WITH_EXPONENT: &str = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+";
const IN_THOUSANDS: &str = r"[1-9][0-9]{0,2}(?:,[0-9]{3})+(?:\.[0-9]+)?";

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
        let doing = format!("the pattern of metric `{name}`");
        let compile = |text: &str| Regex::new(text).or_error(ErrorKind::Settings, &doing);
        // As it was written first, so that an error quotes the user's own text.
        if compile(text)?.captures_len() < 2 {
            return Err(Error::settings(format!("{doing} has no group"))
                .hint("put the number in parentheses, as in `images/sec: ([0-9.]+)`"));
        }
        Ok(Self { name: name.to_owned(), regex: compile(&widened(text))? })
    }

    /// Every match counts: a progress bar redraws itself many times on one line.
    pub fn figures(&self, line: &[u8]) -> impl Iterator<Item = f64> {
        // Most lines do not match, and this test allocates nothing.
        let matches = self.regex.is_match(line).then(|| self.regex.captures_iter(line));
        let mut read_up_to = 0;
        matches.into_iter().flatten().filter_map(move |groups| {
            let first = groups.iter().skip(1).flatten().next()?;
            let (value, end) = number::read(line, groups.get(0)?.range(), first.range())?;
            // `[0-9.]+` matches twice in `3.2e-05`.
            (std::mem::replace(&mut read_up_to, end) < end).then_some(value)
        })
    }
}

/// Lets each outermost group also match the numbers that its author did not think of.
fn widened(text: &str) -> String {
    let Ok(tree) = Parser::new().parse(text) else { return text.to_owned() };
    let (mut wide, mut copied) = (String::new(), 0);
    for group in outermost_groups(&tree) {
        let (start, inside) = (group.span.start.offset, group.ast.span().start.offset);
        let (before, own) = (&text[copied..start], &text[inside..group.span.end.offset - 1]);
        wide +=
            &format!("{before}(?:{SIGN}({NOT_FINITE}|(?:{own})|{WITH_EXPONENT}|{IN_THOUSANDS}))");
        copied = group.span.end.offset;
    }
    wide + &text[copied..]
}

fn outermost_groups(tree: &Ast) -> Vec<&Group> {
    match tree {
        Ast::Group(group) if group.is_capturing() => vec![group],
        Ast::Group(group) => outermost_groups(&group.ast),
        Ast::Repetition(repeated) => outermost_groups(&repeated.ast),
        Ast::Alternation(choices) => choices.asts.iter().flat_map(outermost_groups).collect(),
        Ast::Concat(parts) => parts.asts.iter().flat_map(outermost_groups).collect(),
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(pattern: &str, line: impl AsRef<[u8]>) -> String {
        let pattern = Pattern::new("metric", pattern).unwrap();
        pattern.figures(line.as_ref()).map(|value| value.to_string()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn numbers_are_read_as_programs_print_them() {
        let line = b"\xff rate=12.5. rate=1,234.5\rrate=-3e-2, rate=nan rate=1,5 rate=inf rate=7";
        assert_eq!(read(r"rate=(\S+)", line), "12.5 1234.5 -0.03 NaN inf 7");
    }

    #[test]
    fn a_number_is_read_whole_whatever_part_the_group_takes() {
        #[rustfmt::skip]
        let numbers = [
            ("3.2e-05", "0.000032"), ("1E+3", "1000"), ("1.e2", "100"), ("-0.5", "-0.5"), ("+2.5", "2.5"),
            ("-.5e1", "-5"), ("1,234.5", "1234.5"), ("nan", "NaN"), ("-NaN", "NaN"), ("inf", "inf"),
            ("-Infinity", "-inf"),
        ];
        #[rustfmt::skip]
        let patterns = [
            "x=([0-9.]+)", "x=([0-9.]+) s", "([0-9.]+) s", r"x=(?<value>[\d.e-]+)", r"x=(\S+)", "([0-9.]+)",
            r"x\D*?([0-9.]+)", r"y=(\d+)|x=((\d|\.)+)", "(?x) x= ( [0-9.]+ # the value\n )",
        ];
        for pattern in patterns {
            for (text, value) in numbers {
                assert_eq!(read(pattern, format!("x={text} s")), value, "{pattern} on {text}");
            }
        }
    }

    #[test]
    fn what_only_looks_like_more_of_a_number_is_left_out() {
        for (pattern, line, values) in [
            (
                "x=([0-9.]+)",
                "x=3. x=0.5... x=10epochs x=2e x=info x=nano x=1.2.3 x=.",
                "3 0.5 10 2",
            ),
            (r"x=(\d+)", "x=12.5 x=1,23 x=1,234,5 x=0,125", "12.5 1 1 0"),
            (r"(\d+) steps", "run-5 steps, 1-6 steps, --7 steps, -8 steps", "5 6 7 -8"),
            (r"ckpt\.(\d+)", "ckpt.100.pt", "100"),
            (r"^(\d+),\d+", "10,250", "10"),
            (r"^\d+,(\d+)", "10,250", "250"),
            ("([0-9.]+)$", "0.5,100", "100"),
            ("loss.*([0-9.]+)", "loss -0.25", "-0.25"),
            (r"loss.*?(\d+\.\d+)", "loss info at step 10: 0.5", "0.5"),
            ("loss(-?[0-9.]+)", "loss-2", "-2"),
        ] {
            assert_eq!(read(pattern, line), values, "{pattern} on {line}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn no_part_of_any_line_is_read_past_its_end(line in "[-+.,e0-9n é]{1,12}", cuts: [u8; 4]) {
            let mut cuts = cuts.map(|cut| usize::from(cut) % (line.len() + 1));
            cuts.sort_unstable();
            let read = number::read(line.as_bytes(), cuts[0]..cuts[3], cuts[1]..cuts[2]);
            prop_assert!(read.is_none_or(|(_, end)| end <= line.len()));
        }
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
