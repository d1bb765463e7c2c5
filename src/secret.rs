//! Values that must never reach a log.

mod withheld;

use std::fmt;
use std::ops::Range;

pub use self::withheld::{redact_withheld, withhold};

/// Holds the job's token, which no process that trainit starts may inherit.
pub const TOKEN_VARIABLE: &str = "TRAINIT_TOKEN";

/// A secret that prints as `***`; only `expose` gives its text.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("***")
    }
}

/// What stands in for a secret.
pub const HIDDEN: &str = "***";

/// Whether the name of a variable, flag or key suggests a secret value. It goes by whole words,
/// because training programs are full of `tokenizer`, `max_tokens` and `label_key`.
pub fn is_secret_name(name: &str) -> bool {
    const ANYWHERE: &[&str] =
        &["password", "passwd", "passphrase", "secret", "credential", "credentials", "signature"];
    const AT_THE_END: &[&str] = &["password", "apikey", "accesskey", "ugi", "authorization", "pwd"];
    const KEY_KINDS: &[&str] = &["api", "access", "private", "account", "auth", "storage", "wandb"];
    const VOCABULARY: &[&str] = &["bos", "eos", "pad", "unk", "mask", "sep", "cls", "per", "stop"];

    let words = words(name);
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    match words[..] {
        [] | ["pwd"] | ["oldpwd"] | [.., "file" | "path" | "dir" | "uri" | "url"] => false,
        [.., kind, "token"] if VOCABULARY.contains(&kind) => false,
        [.., "token"] | [.., "connection", "string"] | [.., "access", "key", "id"] => true,
        [.., kind, "key"] if KEY_KINDS.contains(&kind) => true,
        [_, .., "key"] if name.ends_with("_KEY") && !name.starts_with("SM_HP_") => true,
        [.., last] if AT_THE_END.iter().any(|end| last.ends_with(end)) => true,
        _ => words.iter().any(|word| ANYWHERE.contains(word)),
    }
}

/// The lower-case words of a name in snake, kebab or camel case.
fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut after_lower = false;
    for c in name.chars() {
        if after_lower && c.is_uppercase() {
            spaced.push(' ');
        }
        after_lower = c.is_lowercase();
        spaced.push(if c.is_alphanumeric() { c.to_ascii_lowercase() } else { ' ' });
    }
    spaced.split_whitespace().map(String::from).collect()
}

/// The text with the credentials and query values of every URL in it hidden.
pub fn redact_url(text: &str) -> String {
    let ends_url = |c: char| c.is_whitespace() || matches!(c, '"' | '`' | '<' | '>');
    let mut shown = String::new();
    let mut rest = &*redact_withheld(text);
    while let Some((before, after)) = rest.split_once("://") {
        let (url, after) = after.split_at(after.find(ends_url).unwrap_or(after.len()));
        // A colon that starts no port starts a password, which then holds a bare `/` or `?`.
        let head = url.split(['/', '?']).next().unwrap_or_default();
        let port = head.rsplit(['@', ']']).next().and_then(|host| host.split_once(':'));
        let in_password = port.is_some_and(|(_, port)| port.parse::<u16>().is_err());
        let password_end = url[head.len()..].find('@').filter(|_| in_password);
        let from = password_end.map_or(0, |at| head.len() + at);
        let query = url[from..].find('?').map(|at| from + at);
        let location = &url[..query.unwrap_or(url.len())];
        shown.extend([before, "://"]);
        let authority = if password_end.is_some() { location } else { head };
        match authority.rfind('@') {
            // Web URLs carry tokens as the user name; elsewhere a bare name is only a name.
            Some(at) if before.ends_with("http") || before.ends_with("https") => {
                shown.extend([HIDDEN, &location[at..]]);
            }
            Some(at) => match authority[..at].split_once(':') {
                Some((user, _)) => shown.extend([user, ":", HIDDEN, &location[at..]]),
                None => shown.push_str(location),
            },
            None => shown.push_str(location),
        }
        if query.is_some() {
            shown.extend(["?", HIDDEN]);
        }
        rest = after;
    }
    shown + rest
}

/// A variable's or a key's value as it may be shown. Secrets inside JSON are hidden too.
pub fn redact_value(name: &str, value: &str) -> String {
    if is_secret_name(name) && !value.is_empty() {
        return HIDDEN.into();
    }
    if value.starts_with(['{', '['])
        && let Ok(mut json) = serde_json::from_str(value)
        && redact_json(&mut json)
    {
        return json.to_string();
    }
    redact_url(value)
}

/// Returns whether anything was hidden.
fn redact_json(json: &mut serde_json::Value) -> bool {
    use serde_json::Value;
    let mut changed = false;
    let mut replace = |value: &mut Value, shown: String| {
        if value.as_str() != Some(&shown) {
            *value = shown.into();
            changed = true;
        }
    };
    let mut nested = false;
    match json {
        Value::Object(fields) => {
            for (key, value) in fields {
                match value {
                    Value::String(text) => {
                        let shown = redact_value(key, text);
                        replace(value, shown);
                    }
                    Value::Number(_) if is_secret_name(key) => replace(value, HIDDEN.into()),
                    _ => nested |= redact_json(value),
                }
            }
        }
        Value::Array(items) => {
            let words: Vec<_> = items.iter().map(|item| item.as_str().unwrap_or("")).collect();
            for (shown, item) in redact_args(&words).into_iter().zip(items) {
                if item.is_string() {
                    replace(item, shown);
                } else {
                    nested |= redact_json(item);
                }
            }
        }
        _ => {}
    }
    changed || nested
}

/// A command line as it may be shown: `--password X`, `--api-key=X` and `token=X` lose their values.
pub fn redact_args(args: &[impl AsRef<std::ffi::OsStr>]) -> Vec<String> {
    let words = args.iter().map(|arg| redact_withheld(&arg.as_ref().to_string_lossy()));
    redact_words(words, redact_argument)
}

fn redact_words(
    words: impl Iterator<Item = impl AsRef<str>>,
    show: fn(&str) -> String,
) -> Vec<String> {
    let mut after_secret_flag = false;
    let mut redact = |word: &str| {
        let is_value = after_secret_flag && !word.starts_with("--");
        after_secret_flag = word.starts_with('-') && !word.contains('=') && is_secret_name(word);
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
    text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '-'))
}

fn redact_assignment(word: &str) -> String {
    match word.split_once('=') {
        Some((name, value)) if !name.contains([' ', '/', '"']) => {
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
    let places = words_of_script(script);
    let words = redact_words(places.iter().map(|place| &script[place.clone()]), show);
    let (mut shown, mut end) = (String::new(), 0);
    for (place, word) in places.into_iter().zip(words) {
        shown.extend([&script[end..place.start], &word]);
        end = place.end;
    }
    shown + &script[end..]
}

/// Where each word is, with its quotes.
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
    fn names_are_judged_by_whole_words() {
        let secrets = ["HF_TOKEN", "--api-key", "PGPASSWORD", "AWS_SECRET_ACCESS_KEY", "authToken"];
        for name in secrets.into_iter().chain(["DATA_FS_UGI", "SM_HP_DB-PASSWORD"]) {
            assert!(is_secret_name(name), "{name}");
        }
        for name in ["tokenizer", "max_tokens", "--eos_token", "label_key", "token-file", "PWD"] {
            assert!(!is_secret_name(name), "{name}");
        }
    }

    #[test]
    fn urls_lose_credentials_and_queries() {
        for (url, shown) in [
            ("https://u:p@h/a?sig=1&b=2", "https://***@h/a?***"),
            ("git+https://tok@h/r.git@v1", "git+https://***@h/r.git@v1"),
            ("hdfs://me@nn:8020/a", "hdfs://me@nn:8020/a"),
            ("see pg://me:p@ss@db/x and s3://b/k", "see pg://me:***@db/x and s3://b/k"),
            ("/plain/path?", "/plain/path?"),
        ] {
            assert_eq!(redact_url(url), shown);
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
