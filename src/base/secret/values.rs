//! Hides the secrets in variables, command lines and scripts.

use std::ops::Range;

use indexmap::IndexMap;
use serde_json::Value;

use super::names::is_secret_name;
use super::opaque::HIDDEN;
use super::urls::{redact_credentials, redact_url};
use super::withheld::redact_withheld;

/// What stands before the secret in an `Authorization` header.
const SCHEMES: [&str; 3] = ["bearer", "basic", "token"];

/// A variable's or a key's value as it may be shown. Secrets inside JSON are hidden too.
pub fn redact_value(name: &str, value: &str) -> String {
    if is_secret_name(name) && !value.is_empty() {
        return HIDDEN.into();
    }
    if value.starts_with(['{', '['])
        && let Ok(json) = serde_json::from_str(value)
        && let shown = redact_json("", &json)
        && shown != json
    {
        return shown.to_string();
    }
    redact_pairs(&redact_url(&after_escaped_bearer(value)))
}

/// The space after `Bearer` may be written for a URL or for a shell.
fn after_escaped_bearer(text: &str) -> String {
    let lower = text.to_ascii_lowercase();
    let end = ["bearer%20", "bearer\\ "].iter().find_map(|it| Some(lower.find(it)? + it.len()));
    let Some((before, secret)) = end.map(|end| text.split_at(end)) else { return text.into() };
    let rest = secret.trim_start_matches(|c: char| !c.is_whitespace() && !",;&'\"".contains(c));
    format!("{before}{HIDDEN}{}", after_escaped_bearer(rest))
}

pub fn redact_labels(labels: &IndexMap<String, String>) -> IndexMap<String, String> {
    labels.iter().map(|(name, value)| (name.clone(), redact_value(name, value))).collect()
}

/// A value may hold options, headers or a connection string: `a=X`, `a: X`, `--a X`, `Bearer X`.
fn redact_pairs(text: &str) -> String {
    let (mut shown, mut rest) = (String::new(), text);
    while let Some(at) = rest.find(['=', ':', ' ', '\t']) {
        let (before, after) = rest.split_at(at + 1);
        let name = before[..at].trim_end_matches(['\'', '"']).rsplit(|c| !is_in_name(c)).next();
        let name = name.unwrap_or_default();
        let hides = match before.ends_with(['=', ':']) {
            true => is_secret_name(name),
            false => precedes_secret(name),
        };
        let value =
            if before.ends_with('=') { after } else { after.trim_start_matches([' ', '\t']) };
        shown.extend([before, &after[..after.len() - value.len()]]);
        rest = value;
        if hides && !["--", "//", "***@"].iter().any(|start| value.starts_with(start)) {
            let place = first_value(value);
            shown.extend([&value[..place.start], if place.is_empty() { "" } else { HIDDEN }]);
            rest = &value[place.end..];
        }
    }
    shown + rest
}

/// The range of the value at the start of `text`, without its quotes.
fn first_value(text: &str) -> Range<usize> {
    if let Some(quote) = text.chars().next().filter(|c| matches!(c, '\'' | '"')) {
        return 1..text[1..].find(quote).map_or(text.len(), |at| at + 1);
    }
    let secret = match text.split_once(' ') {
        Some((first, rest)) if SCHEMES.contains(&&*first.to_lowercase()) => rest.trim_start(),
        _ => text,
    };
    let word = secret.split(char::is_whitespace).next().unwrap_or_default();
    0..text.len() - secret.len() + word.trim_end_matches(['\'', '"']).len()
}

/// Whether the word after this one is a secret.
fn precedes_secret(word: &str) -> bool {
    let last = word.rsplit(|c| !is_in_name(c)).next().unwrap_or_default();
    last.eq_ignore_ascii_case("bearer")
        || (word.starts_with('-') && is_name(word) && is_secret_name(word))
}

/// `key` is the name of the field that holds `json`.
fn redact_json(key: &str, json: &Value) -> Value {
    match json {
        Value::String(text) => redact_value(key, text).into(),
        Value::Number(_) if is_secret_name(key) => HIDDEN.into(),
        Value::Object(fields) => {
            fields.iter().map(|(key, it)| (key, redact_json(key, it))).collect()
        }
        // A list may be a command line.
        Value::Array(items) => {
            let words: Vec<_> = items.iter().map(|item| item.as_str().unwrap_or("")).collect();
            let pairs = items.iter().zip(redact_args(&words));
            pairs
                .map(|(it, word)| if it.is_string() { word.into() } else { redact_json("", it) })
                .collect()
        }
        _ => json.clone(),
    }
}

/// A command line as it may be shown: `--password X` and `token=X` lose their values.
pub fn redact_args(args: &[impl AsRef<std::ffi::OsStr>]) -> Vec<String> {
    let words = args.iter().map(|arg| redact_withheld(&arg.as_ref().to_string_lossy()));
    redact_words(words, redact_argument)
}

fn redact_words(
    words: impl Iterator<Item = impl AsRef<str>>,
    show: fn(&str) -> String,
) -> Vec<String> {
    let mut is_next_secret = false;
    let mut redact = |word: &str| {
        let is_value = is_next_secret && !word.starts_with("--");
        is_next_secret = precedes_secret(word);
        if is_value { HIDDEN.into() } else { show(word) }
    };
    words.map(|word| redact(word.as_ref())).collect()
}

fn redact_argument(arg: &str) -> String {
    match arg.split_once(": ") {
        Some((header, _)) if is_name(header) && is_secret_name(header) => {
            format!("{header}: {HIDDEN}")
        }
        // A script for `sh -c` is a command line itself.
        _ if arg.contains([' ', '\t', '\n']) && !arg.starts_with(['{', '[', '-']) => {
            redact_script(arg)
        }
        _ => redact_assignment(arg),
    }
}

fn is_name(text: &str) -> bool {
    text.chars().all(is_in_name)
}

fn is_in_name(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '_' | '-' | '.')
}

fn redact_assignment(word: &str) -> String {
    match word.split_once('=') {
        Some((name, value)) if !name.contains([' ', '/', '"', ':']) => {
            format!("{name}={}", redact_value(name, value))
        }
        _ => redact_value("", word),
    }
}

pub fn redact_script(script: &str) -> String {
    let show = |word: &str| {
        let in_quotes = |quote| {
            let inner = word.strip_prefix(quote)?.strip_suffix(quote)?;
            let assigns_secret = inner
                .split_once('=')
                .is_some_and(|(name, _)| is_name(name) && is_secret_name(name));
            let show = if assigns_secret { redact_assignment } else { redact_argument };
            (!inner.contains(quote)).then(|| format!("{quote}{}{quote}", show(inner)))
        };
        in_quotes('\'').or_else(|| in_quotes('"')).unwrap_or_else(|| redact_assignment(word))
    };
    // URLs come first, since a password may hold a space or a `;`.
    let script = &redact_credentials(script);
    let places = words_of_script(script);
    let words = redact_words(places.iter().map(|place| &script[place.clone()]), show);
    let (mut shown, mut end) = (String::new(), 0);
    for (place, word) in places.into_iter().zip(words) {
        shown.extend([&script[end..place.start], &word]);
        end = place.end;
    }
    shown + &script[end..]
}

/// Where each word is, with its quotes. `base::shell` will not do here: secrets also stand in
/// comments and here-documents, and in text that no shell would take.
fn words_of_script(script: &str) -> Vec<Range<usize>> {
    let (mut words, mut start, mut quote) = (Vec::new(), 0, None);
    let (mut is_url, mut is_escaped) = (false, false);
    for (at, c) in script.char_indices() {
        is_url |= script[at..].starts_with("://");
        let continues_line = c == '\\' && script[at + 1..].starts_with(['\r', '\n']);
        // A link's query has to be hidden whole.
        let separates = c.is_whitespace() || continues_line || (!is_url && ";&|(".contains(c));
        let was_escaped = is_escaped;
        is_escaped = c == '\\' && !was_escaped && !continues_line && quote != Some('\'');
        match quote {
            _ if was_escaped => {}
            Some(open) if c == open => quote = None,
            Some(_) => {}
            // An apostrophe in a comment has no partner on its line, and opens nothing.
            None if matches!(c, '\'' | '"') && opens_quote(c, &script[..at], &script[at + 1..]) => {
                quote = Some(c)
            }
            None if separates => {
                words.extend((start < at).then_some(start..at));
                (start, is_url) = (at + c.len_utf8(), false);
            }
            None => {}
        }
    }
    words.extend((start < script.len()).then_some(start..script.len()));
    words
}

fn opens_quote(quote: char, before: &str, rest: &str) -> bool {
    before.ends_with('=')
        || rest.find([quote, '\n']).is_some_and(|at| rest[at..].starts_with(quote))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_loses_the_secrets_inside_it() {
        for (value, shown) in [
            ("Bearer S", "Bearer ***"),
            ("X-Id: bearer  S.S-S=", "X-Id: bearer  ***"),
            ("Authorization:Basic S", "Authorization:***"),
            ("a=1,Authorization=Bearer S", "a=1,Authorization=***"),
            (
                "-Xmx1g -Ddb.pass=S --token S --auth --lr 1",
                "-Xmx1g -Ddb.pass=*** --token *** --auth --lr 1",
            ),
            ("{'password': 'S S', 'user': 'me'}", "{'password': '***', 'user': 'me'}"),
            ("Server=a;Pwd=S", "Server=a;Pwd=***"),
            ("pg://token:S@db/x", "pg://token:***@db/x"),
            ("a=Bearer%20S,b=1", "a=Bearer%20***,b=1"),
            ("X:\\ Bearer\\ S", "X:\\ Bearer\\ ***"),
            ("one token a pass", "one token a pass"),
        ] {
            assert_eq!(redact_value("OPTIONS", value), shown);
        }
    }

    #[test]
    fn scripts_lose_secrets_however_they_are_laid_out() {
        for (script, shown) in [
            (
                "t.py --hf_token  S\t--api-key \\\n  S --lr 1",
                "t.py --hf_token  ***\t--api-key \\\n  *** --lr 1",
            ),
            ("cd /;HF_TOKEN=S cmd&&(A_KEY=S b)", "cd /;HF_TOKEN=*** cmd&&(A_KEY=*** b)"),
            ("curl -H 'Authorization: Bearer S' x", "curl -H 'Authorization: ***' x"),
            ("run -e 'API_KEY=S S' --password=S\\&S x", "run -e 'API_KEY=***' --password=*** x"),
            ("PASSWORD=\"S S\nS\" x", "PASSWORD=*** x"),
            ("password=S: x", "password=*** x"),
            ("Authorization: Bearer S", "Authorization: ***"),
            (
                "curl --header=\"X-Id: Bearer S\" -H Bearer S",
                "curl --header=\"X-Id: Bearer ***\" -H Bearer ***",
            ),
            ("get 'https://u:1/S S@h/a' now", "get 'https://***@h/a' now"),
            ("bash -c \"t.py --token S\"", "bash -c \"t.py --token ***\""),
            ("get https://h/a?b=1&sig=S now", "get https://h/a?*** now"),
            ("# don't\nt.py --token S # isn't", "# don't\nt.py --token *** # isn't"),
        ] {
            assert_eq!(redact_args(&[script]), [shown]);
        }
    }

    #[test]
    fn arguments_and_json_lose_secret_values() {
        let args = ["--password", "a", "--use_auth_token", "--lr=1", "db.password=b", "--n", "c"];
        let shown = "--password *** --use_auth_token --lr=1 db.password=*** --n c";
        assert_eq!(redact_args(&args).join(" "), shown);
        let script = "OPENAI_KEY='a b' python x.py --hf_token c\nexport WANDB_API_KEY=d";
        let shown = "OPENAI_KEY=*** python x.py --hf_token ***\nexport WANDB_API_KEY=***";
        assert_eq!(redact_args(&["sh", "-c", script])[2], shown);
        let json = r#"{"hp":{"hf_token":"a","lr":1},"args":["--api_key","b"]}"#;
        let shown = r#"{"hp":{"hf_token":"***","lr":1},"args":["--api_key","***"]}"#;
        assert_eq!(redact_value("SM_TRAINING_ENV", json), shown);
        assert_eq!(redact_value("SM_HPS", r#"{"lr": 1e-05}"#), r#"{"lr": 1e-05}"#);
    }
}
