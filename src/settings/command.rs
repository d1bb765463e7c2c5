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
        if let Some(operator) = first_operator(text) {
            return Err(format!("`{operator}` needs a shell: {USE_A_SHELL}"));
        }
        // YAML's `>` has turned the line break after a backslash into a space.
        let is_block = text.ends_with('\n');
        for word in words.iter_mut().filter(|word| {
            word.starts_with(' ') && is_block && text.contains(&format!(" \\{word}"))
        }) {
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

/// One that stands alone or ends a word, outside quotes and comments.
fn first_operator(text: &str) -> Option<&'static str> {
    let (mut bare, mut quote, mut chars) = (String::new(), None, text.chars());
    while let Some(c) = chars.next() {
        match (c, quote) {
            ('\\', None | Some('"')) => bare.extend(chars.next().map(|_| '_')),
            ('\'' | '"', None) => quote = Some(c),
            (_, Some(open)) if c == open => (quote, bare) = (None, bare + "_"),
            (_, Some(_)) => {}
            ('#', None) if !bare.ends_with(|c: char| !c.is_whitespace()) => {
                _ = chars.find(|&c| c == '\n')
            }
            (_, None) => bare.push(c),
        }
    }
    bare.split_whitespace().find_map(|word| {
        OPERATORS.into_iter().find(|&known| known == word).or(word.ends_with(';').then_some(";"))
    })
}

/// Whether a line after the first looks like a command, and not like more arguments.
fn has_several_commands(text: &str) -> bool {
    let joined = text.replace("\\\n", " ");
    // A line that does not split alone is inside quotes.
    let lines = joined.lines().map_while(|line| Some((line, shlex::split(line)?)));
    let mut lines = lines.filter_map(|(line, words)| Some((line, words.into_iter().next()?)));
    lines.next();
    // After a line of flags, the writer evidently means one command.
    let mut before_flags = lines.take_while(|(line, _)| !line.starts_with([' ', '\t', '-']));
    before_flags.any(|(_, first)| !first.contains('='))
}
