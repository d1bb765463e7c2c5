//! Command lines in settings. No shell runs them, so what only a shell understands is refused.

use super::problems::Problems;
use super::schema::{self, Schema};
use super::value::{Value, read_scalar};
use super::yaml::{Node, Shape};

const OPERATORS: [&str; 9] = ["&&", "||", ";", "|", "&", ">", ">>", "<", "2>&1"];
const USE_A_SHELL: &str = "write [sh, -c, \"...\"], or move the first steps to `setup`";

/// A command line: a list in the job file, or one string split as a shell would split it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Words(pub Vec<String>);

impl Value for Words {
    fn parse(text: &str) -> Result<Self, String> {
        let mut words = shlex::split(&String::parse(text)?).ok_or("a quote is not closed")?;
        let is_bare = |word: &str| text.split_whitespace().any(|typed| typed == word);
        let operator = |word: &String| match OPERATORS.iter().find(|known| **known == word) {
            None if word.ends_with(';') && is_bare(word) => Some(";"),
            known => known.copied().filter(|known| is_bare(known)),
        };
        if let Some(operator) = words.iter().find_map(operator) {
            return Err(format!("`{operator}` needs a shell: {USE_A_SHELL}"));
        }
        // YAML's `>` has turned the line break after a backslash into a space.
        for word in words
            .iter_mut()
            .filter(|word| word.starts_with(' ') && text.contains(&format!(" \\{word}")))
        {
            word.remove(0);
        }
        Ok(Self(words))
    }

    fn read(node: &Node, key: &str, problems: &mut Problems) -> Option<Self> {
        match node.shape {
            Shape::List(_) => Vec::read(node, key, problems).map(Self),
            Shape::Text(ref text) if key == "command" && has_several_commands(text) => {
                problems.push(
                    node.error("`command` holds several lines, and is one command")
                        .hint(USE_A_SHELL),
                );
                None
            }
            _ => read_scalar(node, key, problems),
        }
    }

    fn repeat(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    fn schema() -> Schema {
        schema::one_or_many(schema::text())
    }
}

/// Whether a line after the first looks like a command, and not like more arguments.
fn has_several_commands(text: &str) -> bool {
    let joined = text.replace("\\\n", " ");
    // A line that does not split alone is inside quotes.
    let lines = joined.lines().map_while(|line| Some((line, shlex::split(line)?)));
    let mut lines = lines.filter_map(|(line, words)| Some((line, words.into_iter().next()?)));
    lines.next();
    lines.any(|(line, first)| !line.starts_with([' ', '\t', '-']) && !first.contains('='))
}
