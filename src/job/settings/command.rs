//! Command lines in settings. No shell runs them, so what only a shell understands is refused.

use super::problems::Problems;
use super::schema::{self, Schema};
use super::text::{Piece, Place, Text};
use super::value::{Fields, Form, Value};
use super::yaml::{Node, Shape};

const OPERATORS: [&str; 9] = ["&&", "||", ";", "|", "&", ">", ">>", "<", "2>&1"];
const USE_A_SHELL: &str = "write [sh, -c, \"...\"], or move the first steps to `setup`";
/// Keeps a variable's place while the words are split. No setting may hold this character.
const MARK: char = '\0';

/// Options: a list in the job file, or one string split as a shell would split it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Words(pub Vec<String>);

impl Value for Words {
    fn parse(text: &str) -> Result<Self, String> {
        Line::scan(text, Syntax::default())?.words().map(Self)
    }

    fn read(node: &Node, key: &str, problems: &mut Problems) -> Option<Self> {
        if let Shape::List(_) = node.shape {
            return Vec::read(node, key, problems).map(Self);
        }
        let syntax = Syntax { is_folded: node.is_folded, has_variables: false };
        let words = Line::scan(problems.check(node.text())?, syntax).and_then(|line| line.words());
        problems.check(words.map_err(|why| node.invalid(key, why))).map(Self)
    }

    fn repeat(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    fn schema() -> Schema {
        schema::one_or_many(schema::text())
    }
}

/// As `Words`, but only in the job file, and one string may name variables outside its quotes.
#[derive(Debug, Clone, Default)]
pub struct Arguments(pub Vec<Text>);

impl Value for Arguments {
    fn read(node: &Node, key: &str, problems: &mut Problems) -> Option<Self> {
        if let Shape::List(_) = node.shape {
            let Words(words) = Words::read(node, key, problems)?;
            return Some(Self(words.into_iter().map(Text::plain).collect()));
        }
        let syntax = Syntax { is_folded: node.is_folded, has_variables: true };
        let invalid = |why| node.invalid(key, why);
        let line = Line::scan(problems.check(node.text())?, syntax);
        let line = problems.check(line.map_err(invalid))?;
        if key == "command" && has_several_commands(&line.text) {
            let problem = node.error("`command` holds several lines, and is one command");
            problems.push(problem.hint(USE_A_SHELL));
            return None;
        }
        let words = problems.check(line.words().map_err(invalid))?;
        let mut variables = line.variables.into_iter();
        let with_variables = |word: &String| {
            let mut text = Text::default();
            for (index, part) in word.split(MARK).enumerate() {
                text.0.extend(if index > 0 { variables.next() } else { None });
                text.push_plain(part);
            }
            text
        };
        Some(Self(words.iter().map(with_variables).collect()))
    }

    fn schema() -> Schema {
        Words::schema()
    }
}

/// What a variable that is not empty adds to the command line.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum EnvFlag {
    /// The flag and the value: two arguments, or one if the flag ends in `=`.
    Valued(String),
    /// The flag alone.
    Switch(String),
}

impl Value for EnvFlag {
    const FORM: Form = Form::Either;

    fn parse(text: &str) -> Result<Self, String> {
        (!text.is_empty()).then(|| Self::Valued(text.into())).ok_or("the flag is empty".into())
    }

    fn from_fields(fields: &mut Fields) -> Option<Self> {
        fields.require("switch").map(Self::Switch)
    }
}

#[derive(Clone, Copy, Default)]
struct Syntax {
    /// YAML has turned its line breaks into spaces, also those after a backslash.
    is_folded: bool,
    has_variables: bool,
}

/// A command line with its continued lines joined and its comments dropped.
#[derive(Default)]
struct Line {
    /// With a `MARK` for each of the variables.
    text: String,
    /// The same with a `_` for each quoted character, for finding operators.
    bare: String,
    variables: Vec<Piece>,
}

impl Line {
    fn scan(text: &str, syntax: Syntax) -> Result<Self, String> {
        let text = String::parse(text)?.replace("\r\n", "\n");
        let (mut line, mut rest, mut quote) = (Self::default(), text.as_str(), None);
        while let Some(c) = rest.chars().next() {
            let mut after = &rest[c.len_utf8()..];
            let starts_word = line.bare.chars().next_back().is_none_or(|c| " \t\n".contains(c));
            match (c, quote) {
                ('\\', None | Some('"')) => {
                    // Spaces between a backslash and the line end are invisible, so they are ignored.
                    let blanks = if quote.is_none() { &[' ', '\t'][..] } else { &[] };
                    let next = after.trim_start_matches(blanks);
                    let was_break = syntax.is_folded
                        && next.len() < after.len()
                        && (starts_word || next.starts_with('-'));
                    if let Some(next_line) = next.strip_prefix('\n') {
                        after = next_line;
                    } else if !(was_break || next.is_empty() && starts_word) {
                        let escaped = after.chars().next().map_or(0, char::len_utf8);
                        line.push(&rest[..1 + escaped], '_');
                        after = &after[escaped..];
                    }
                }
                ('\'' | '"', None) => {
                    quote = Some(c);
                    line.push(&rest[..1], '_');
                }
                (_, Some(open)) => {
                    quote = quote.filter(|_| c != open);
                    line.push(&rest[..c.len_utf8()], '_');
                }
                ('#', None) if starts_word => {
                    after = &after[after.find('\n').unwrap_or(after.len())..]
                }
                ('$', None) if syntax.has_variables => match Piece::starting(rest, Place::COMMAND)?
                {
                    Some((piece, beyond)) => {
                        line.variables.push(piece);
                        line.text.push(MARK);
                        line.bare.push('_');
                        after = beyond;
                    }
                    None => line.push("$", '$'),
                },
                (_, None) => line.push(&rest[..c.len_utf8()], c),
            }
            rest = after;
        }
        Ok(line)
    }

    fn push(&mut self, text: &str, bare: char) {
        self.text.push_str(text);
        self.bare.push(bare);
    }

    fn words(&self) -> Result<Vec<String>, String> {
        let words = shlex::split(&self.text).ok_or("a quote is not closed")?;
        // An operator counts if it stands alone, and `;` also at the end of a word.
        let operator = self.bare.split_whitespace().find_map(|word| {
            let alone = OPERATORS.into_iter().find(|&known| known == word);
            alone.or(word.ends_with(';').then_some(";"))
        });
        operator.map_or(Ok(words), |found| Err(format!("`{found}` needs a shell: {USE_A_SHELL}")))
    }
}

/// Whether a line after the first looks like a command, and not like more arguments.
fn has_several_commands(text: &str) -> bool {
    // A line that does not split alone is inside quotes.
    let lines = text.lines().map_while(|line| Some((line, shlex::split(line)?)));
    let mut lines = lines.filter_map(|(line, words)| Some((line, words.into_iter().next()?)));
    lines.next();
    // After a line of flags, the writer evidently means one command.
    let mut before_flags = lines.take_while(|(line, _)| !line.starts_with([' ', '\t', '-']));
    before_flags.any(|(_, first)| !first.contains('='))
}
