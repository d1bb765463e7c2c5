//! Hyperparameters as command-line arguments.

use crate::base::python::{self, Object, Value};
use crate::base::secret::{HIDDEN, is_secret_name, redact_args};
use crate::job::settings::HyperparameterStyle;

impl HyperparameterStyle {
    pub fn arguments(self, hyperparameters: &Object) -> Vec<String> {
        python::sorted(hyperparameters).flat_map(|(key, value)| self.render(key, value)).collect()
    }

    /// The arguments as logs may show them.
    pub fn masked_arguments(self, hyperparameters: &Object) -> Vec<String> {
        self.arguments(&masked_fields(hyperparameters))
    }

    pub fn render(self, key: &str, value: &Value) -> Vec<String> {
        match (self, boolean(value)) {
            (Self::Toolkit, _) => vec![flag(key), toolkit(value)],
            (Self::BareFlags, Some(true)) => vec![flag(key)],
            (Self::BareFlags, Some(false)) => Vec::new(),
            (Self::Json | Self::BareFlags, _) => vec![flag(key), json(value)],
            (Self::KeyValue, _) => vec![format!("{key}={}", json(value))],
            (Self::Hydra, Some(truth)) => vec![format!("{key}={truth}")],
            (Self::Hydra, None) => vec![format!("{key}={}", hydra(value))],
        }
    }
}

pub fn masked_fields(fields: &Object) -> Object {
    fields.iter().map(|(key, value)| (key.clone(), masked(key, value))).collect()
}

fn masked(key: &str, value: &Value) -> Value {
    match value {
        _ if (is_secret_name(key) || key.ends_with("_key")) && boolean(value).is_none() => {
            HIDDEN.into()
        }
        Value::Text(text) => redact_args(&text.split(' ').collect::<Vec<_>>()).join(" ").into(),
        Value::List(items) => {
            let flags =
                items.iter().map(|item| item.as_text().filter(|text| text.starts_with('-')));
            let preceding = [None].into_iter().chain(flags).map(Option::unwrap_or_default);
            Value::list(preceding.zip(items).map(|(flag, item)| masked(flag, item)))
        }
        Value::Object(fields) => masked_fields(fields).into(),
        other => other.clone(),
    }
}

/// The SDK's plain `Estimator` sends booleans as Python prints them.
fn boolean(value: &Value) -> Option<bool> {
    match value {
        Value::Bool(truth) => Some(*truth),
        Value::Text(text) if text == "True" => Some(true),
        Value::Text(text) if text == "False" => Some(false),
        _ => None,
    }
}

fn flag(key: &str) -> String {
    let dashes = key.chars().take(2).count();
    format!("{}{key}", "-".repeat(dashes))
}

fn toolkit(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::Object(fields) => {
            let pairs =
                python::sorted(fields).map(|(key, value)| format!("{key}={}", value.to_str()));
            python::join(pairs, ",")
        }
        other => other.to_str(),
    }
}

fn json(value: &Value) -> String {
    match (value, boolean(value)) {
        (_, Some(truth)) => truth.to_string(),
        (Value::Text(text), _) => text.clone(),
        (other, _) => other.to_json(),
    }
}

fn hydra(value: &Value) -> String {
    match value {
        Value::Text(text) if is_hydra_word(text) => text.clone(),
        Value::Text(text) => hydra_quoted(text),
        Value::Float(_) => value.repr(),
        Value::List(items) => format!("[{}]", python::join(items.iter().map(hydra), ",")),
        Value::Object(fields) => {
            let pair = |(key, value): (&String, _)| format!("{}:{}", hydra_key(key), hydra(value));
            format!("{{{}}}", python::join(fields.iter().map(pair), ","))
        }
        other => other.to_json(),
    }
}

/// Whether Hydra reads the text, unquoted, as that same string.
fn is_hydra_word(text: &str) -> bool {
    const LITERALS: [&str; 5] = ["true", "false", "null", "inf", "nan"];
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-./:".contains(c))
        && !LITERALS.iter().any(|literal| text.eq_ignore_ascii_case(literal))
}

/// Inside quotes a backslash is special only where a quote follows it.
fn hydra_quoted(text: &str) -> String {
    let double_last_backslashes = |piece: &str| {
        let backslashes = &piece[piece.trim_end_matches('\\').len()..];
        format!("{piece}{backslashes}")
    };
    format!("'{}'", python::join(text.split('\'').map(double_last_backslashes), "\\'"))
}

/// The keys of a map cannot be quoted, only escaped.
fn hydra_key(key: &str) -> String {
    key.chars()
        .flat_map(|c| "\\()[]{}:=, \t".contains(c).then_some('\\').into_iter().chain([c]))
        .collect()
}
