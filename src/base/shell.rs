//! Reads shell text and command lines, and runs nothing.

use std::ops::Range;

const SHELLS: [&str; 7] = ["sh", "bash", "dash", "ash", "zsh", "ksh", "mksh"];
/// The keywords that a command follows directly.
pub const OPENERS: [&str; 8] = ["if", "elif", "then", "else", "while", "until", "do", "{"];

pub fn file_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

pub fn is_shell(program: &str) -> bool {
    SHELLS.contains(&file_name(program))
}

/// True for `python3.12` and for the job file's placeholder, but not for `python3-config`.
pub fn is_python(program: &str) -> bool {
    let version = file_name(program).strip_prefix("python");
    program == "%{python}" || version.is_some_and(|it| !it.contains(['_', '-']) && it.len() < 7)
}

pub enum Input<'a> {
    Text(&'a str),
    File(&'a str),
}

/// What a shell is to run, if `words` call one.
pub fn input<'a>(words: &[&'a str]) -> Option<Input<'a>> {
    let (_, mut rest) = words.split_first().filter(|(program, _)| is_shell(program))?;
    let mut is_text = false;
    while let Some(letters) = rest.first()?.strip_prefix(['-', '+']) {
        let is_short = !letters.starts_with('-');
        is_text |= is_short && letters.contains('c');
        rest = rest.get(if is_short && letters.ends_with('o') { 2 } else { 1 }..)?;
    }
    Some(if is_text { Input::Text(rest[0]) } else { Input::File(rest[0]) })
}

/// Words and operators, up to a `;`, a `&` or the end of a line.
pub struct Command {
    /// Where each is in the script.
    pub tokens: Vec<Range<usize>>,
    /// It ends in `;` or a newline, so another command can be inserted after it.
    pub is_terminated: bool,
}

impl Command {
    /// Its tokens, with their quotes.
    pub fn texts<'a>(&self, script: &'a str) -> Vec<&'a str> {
        self.tokens.iter().map(|token| &script[token.clone()]).collect()
    }
}

pub fn is_operator(c: char) -> bool {
    ";&|<>()".contains(c)
}

/// Leaves out comments and here-documents. A substitution stays inside its word.
pub fn commands(script: &str) -> Vec<Command> {
    const PAIRS: [&str; 10] = ["<<-", "&&", "||", ";;", ">>", "<<", ">&", "<&", ">|", "(("];
    let (mut commands, mut tokens) = (Vec::new(), Vec::<Range<usize>>::new());
    let (mut at, mut documents) = (0, Vec::new());
    while let Some(c) = script[at..].chars().next() {
        let rest = &script[at..];
        let last = tokens.last().map_or("", |token| &script[token.clone()]);
        let length = match c {
            ' ' | '\t' | '\n' => 1,
            '\\' if rest.starts_with("\\\n") => 2,
            '#' => rest.find('\n').unwrap_or(rest.len()),
            _ if is_operator(c) => match PAIRS.iter().find(|pair| rest.starts_with(**pair)) {
                // Arithmetic, whose `&&` and `<<` mean something else.
                Some(&"((") => word_length(&rest[1..], Some(')')) + 1,
                Some(pair) => pair.len(),
                None => 1,
            },
            _ => word_length(rest, None),
        };
        let text = &rest[..length];
        let mut end = |is_terminated| {
            commands.push(Command { tokens: std::mem::take(&mut tokens), is_terminated })
        };
        match text {
            "\n" if matches!(last, "&&" | "||" | "|") => {}
            "\n" | ";" | ";;" => end(true),
            "&" => end(false),
            " " | "\t" | "\\\n" => {}
            _ if c == '#' => {}
            _ => {
                if matches!(last, "<<" | "<<-") && !is_operator(c) {
                    documents.push(text.replace(['\'', '"', '\\'], ""));
                }
                tokens.push(at..at + length);
            }
        }
        at += length;
        if text == "\n" {
            documents.drain(..).for_each(|end| at += document_length(&script[at..], &end));
        }
    }
    commands.push(Command { tokens, is_terminated: false });
    commands
}

/// The length of the word that starts `text`. With `closer`, the length up to and including that.
fn word_length(text: &str, closer: Option<char>) -> usize {
    let mut ends = Vec::from_iter(closer);
    let mut chars = text.char_indices().peekable();
    while let Some((at, c)) = chars.next() {
        let next = chars.peek().map(|&(_, next)| next);
        match (c, ends.last()) {
            (_, Some(&end)) if c == end => {
                ends.pop();
                if closer.is_some() && ends.is_empty() {
                    return at + 1;
                }
            }
            (_, Some('\'')) => {}
            ('\\', _) => drop(chars.next()),
            ('$', _) if matches!(next, Some('(' | '{')) => {
                ends.push(if next == Some('(') { ')' } else { '}' });
                chars.next();
            }
            ('`', _) => ends.push(c),
            (_, Some('"')) => {}
            ('\'' | '"', _) => ends.push(c),
            ('(', Some(_)) => ends.push(')'),
            (_, None) if " \t\n".contains(c) || is_operator(c) => return at,
            _ => {}
        }
    }
    text.len()
}

/// The length of a here-document, including the line `end`.
fn document_length(text: &str, end: &str) -> usize {
    let mut length = 0;
    for line in text.split_inclusive('\n') {
        length += line.len();
        if line.trim_start_matches('\t').trim_end_matches('\n') == end {
            break;
        }
    }
    length
}
