//! Reads just enough of a step's shell script to find its words, and where its commands end.

use std::ffi::OsString;
use std::ops::Range;

/// Fails exactly if the command before it did, in a way that `set -e` heeds. Where `set -e` does
/// not apply, as in a condition, it passes the status on.
const CHECK: &str = "; (exit $?)";
/// A group, which keeps a check away from the tests before it.
const OPEN: &str = "{ :; ";
const CLOSE: &str = "; }";

/// The command that runs `script` and stops at its first failing line.
pub fn shell_command(script: &str) -> Vec<OsString> {
    let (mut strict, mut copied) = (String::new(), 0);
    for (at, text) in commands(script).iter().flat_map(|command| checks(script, command)) {
        strict.extend([&script[copied..at], text]);
        copied = at;
    }
    vec!["/bin/sh".into(), "-ec".into(), (strict + &script[copied..]).into()]
}

/// What to insert, and where, in a command whose failure `set -e` lets pass: `cd absent && make`,
/// or `! true`.
fn checks(script: &str, command: &Command) -> Vec<(usize, &'static str)> {
    let tokens: Vec<_> = command.tokens.iter().map(|token| &script[token.clone()]).collect();
    let opens =
        |word: &&str| ["if", "elif", "then", "else", "while", "until", "do", "{"].contains(word);
    let Some((first, last)) =
        tokens.iter().position(|word| !opens(word)).zip(command.tokens.last())
    else {
        return Vec::new();
    };
    let begins_compound = |at: usize| {
        let is_program =
            at == 0 || opens(&tokens[at - 1]) || tokens[at - 1].starts_with(is_operator);
        is_program && (tokens[at] == "for" || tokens[at] == "case" && !tokens[at..].contains(&")"))
    };
    let is_unfinished = tokens.last().is_some_and(opens)
        || matches!(tokens[..], [.., "("] | [.., "(", ")"])
        || (0..tokens.len()).any(begins_compound);
    // `[ -f x ] && rm x` is a choice, and has not failed. What follows the tests still can.
    if tokens[first] == "[["
        && !tokens.iter().take_while(|word| **word != "&&").any(|it| *it == "]]")
    {
        return Vec::new();
    }
    let tests = tokens[first..].split(|word| *word == "&&").take_while(|words| is_test(words));
    let start = first + tests.map(|words| words.len() + 1).sum::<usize>();
    let rest = tokens.get(start..).unwrap_or_default();
    let is_unheeded = rest.first() == Some(&"!") || rest.contains(&"&&");
    let is_plain = !tokens.iter().any(|word| matches!(*word, "||" | "(" | ")" | "{" | "}"));
    match () {
        () if !command.is_whole || !is_unheeded || is_unfinished => Vec::new(),
        () if start == first => vec![(last.end, CHECK)],
        () if is_plain => {
            vec![(command.tokens[start].start, OPEN), (last.end, CHECK), (last.end, CLOSE)]
        }
        () => Vec::new(),
    }
}

fn is_test(words: &[&str]) -> bool {
    match words {
        ["[" | "[[" | "test" | "which" | "type" | "hash", ..] | ["command", "-v", ..] => true,
        _ => words.windows(2).any(|pair| pair[0] == "grep" && pair[1].starts_with("-q")),
    }
}

/// What a script does with a word, as far as its form shows.
#[derive(Debug, PartialEq, Eq)]
pub enum Word<'a> {
    /// It follows `cd`.
    Folder(&'a str),
    /// It follows `>` or `>>`.
    Written(&'a str),
    /// It follows `-m`.
    Module(&'a str),
    Other(&'a str),
}

/// With their quotes.
pub fn words(script: &str) -> Vec<Word<'_>> {
    let tokens = commands(script).into_iter().flat_map(|command| command.tokens);
    let mut before = "";
    let word = |token: Range<usize>| {
        let text = &script[token];
        Some(match std::mem::replace(&mut before, text) {
            _ if text.starts_with(is_operator) => return None,
            "cd" | "pushd" | "-C" => Word::Folder(text),
            ">" | ">>" | ">|" => Word::Written(text),
            "-m" => Word::Module(text),
            _ => Word::Other(text),
        })
    };
    tokens.filter_map(word).collect()
}

/// Words and operators, up to a `;`, a `&` or the end of a line.
struct Command {
    tokens: Vec<Range<usize>>,
    /// Whether another command may be put right after it.
    is_whole: bool,
}

fn is_operator(c: char) -> bool {
    ";&|<>()".contains(c)
}

fn commands(script: &str) -> Vec<Command> {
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
        let mut end =
            |is_whole| commands.push(Command { tokens: std::mem::take(&mut tokens), is_whole });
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
    // The last command's status is the script's own.
    commands.push(Command { tokens, is_whole: false });
    commands
}

/// Of the word that starts `text`; or, inside something that `open` ends, up to and with that end.
fn word_length(text: &str, open: Option<char>) -> usize {
    let mut ends = Vec::from_iter(open);
    let mut chars = text.char_indices().peekable();
    while let Some((at, c)) = chars.next() {
        let next = chars.peek().map(|&(_, next)| next);
        match (c, ends.last()) {
            (_, Some(&end)) if c == end => {
                ends.pop();
                if open.is_some() && ends.is_empty() {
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

/// Of a here-document, with the line that ends it.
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_line_fails_unless_only_its_test_did() {
        for (line, goes_on) in [
            ("[ -d . ] && cd absent && true", false),
            ("[ -d absent ] && cd absent && true", true),
            ("if [ -d . ] && false && true; then exit 1; fi", true),
            ("[[ -d . && -d absent ]] 2>/dev/null && true", true),
            ("command -v absent >/dev/null && true", true),
            ("echo a | grep -q b && true", true),
            ("case a in\n a) cd absent && true ;;\nesac", false),
            ("case a in a) true && true;; esac", true),
            ("cd absent && echo for", false),
            ("true && for a in b; do true; done", true),
        ] {
            let argv = shell_command(&format!("{line}\ntrue"));
            let ended = std::process::Command::new(&argv[0]).args(&argv[1..]).output().unwrap();
            assert_eq!(ended.status.success(), goes_on, "{argv:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(12), ..ProptestConfig::default() })]

        #[test]
        fn any_text_is_read_and_gains_only_checks(script in r#"([a é\n\t'"`\\#;|&<>(){}$!]|&&|<<|\$\(){0,40}"#) {
            words(&script);
            prop_assert_eq!(shell_command(&script)[2].to_str().unwrap().replace(&format!("{CHECK}{CLOSE}"), "").replace(CHECK, "").replace(OPEN, ""), script);
        }
    }
}
