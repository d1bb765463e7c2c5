//! Makes a step's shell script stop at its first failing line.

use std::ffi::OsString;

use crate::base::shell::{self, Command, OPENERS, is_operator};

/// Repeats the last status as a simple command, which `set -e` does stop at. Inside a condition,
/// where `set -e` is off, it changes nothing.
const CHECK: &str = "; (exit $?)";
/// These group a command with its check, so that the check is skipped if a test before it fails.
const OPEN: &str = "{ :; ";
const CLOSE: &str = "; }";

/// The command that runs `script` and stops at its first failing line.
pub fn shell_command(script: &str) -> Vec<OsString> {
    let (mut strict, mut copied) = (String::new(), 0);
    for (at, text) in shell::commands(script).iter().flat_map(|command| checks(script, command)) {
        strict.extend([&script[copied..at], text]);
        copied = at;
    }
    vec!["/bin/sh".into(), "-ec".into(), (strict + &script[copied..]).into()]
}

/// `set -e` ignores the failure of `cd absent && make` and of `! true`. For such a command, this
/// returns the offsets at which to insert text, and the text.
fn checks(script: &str, command: &Command) -> Vec<(usize, &'static str)> {
    let tokens = command.texts(script);
    let opens = |word: &&str| OPENERS.contains(word);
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
    // An `&&` inside `[[ … ]]` joins conditions, and not commands.
    if tokens[first] == "[["
        && !tokens.iter().take_while(|word| **word != "&&").any(|it| *it == "]]")
    {
        return Vec::new();
    }
    // `[ -f x ] && rm x` is a choice, not a failure. So only what follows the tests is checked.
    let tests = tokens[first..].split(|word| *word == "&&").take_while(|words| is_test(words));
    let start = first + tests.map(|words| words.len() + 1).sum::<usize>();
    let rest = tokens.get(start..).unwrap_or_default();
    let is_ignored = rest.first() == Some(&"!") || rest.contains(&"&&");
    let is_plain = !tokens.iter().any(|word| matches!(*word, "||" | "(" | ")" | "{" | "}"));
    match () {
        () if !command.is_terminated || !is_ignored || is_unfinished => Vec::new(),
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::named::Names;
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
            Names::in_script(&script, "".as_ref(), &|_| None);
            prop_assert_eq!(shell_command(&script)[2].to_str().unwrap().replace(&format!("{CHECK}{CLOSE}"), "").replace(CHECK, "").replace(OPEN, ""), script);
        }
    }
}
