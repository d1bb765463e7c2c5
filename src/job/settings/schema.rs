//! The parts of the job file's JSON Schema, which is for editors and linters.
//! The schema checks form; only `trainit plan` checks meaning.

use clap::ValueEnum;
use serde_json::{Map, json};

use super::spelling::{OFF_WORDS, ON_WORDS};

pub type Schema = serde_json::Value;

const NUMBER: &str = r"[0-9]+(\.[0-9]+)?";
const TIME_UNITS: &str = "nanos|nsec|ns|usec|us|µs|millis|msec|ms|seconds?|secs?|s|minutes?|mins?|m|\
    hours?|hrs?|h|days?|d|weeks?|wks?|w|months?|years?|yrs?|y";

/// One key of a mapping with fixed keys.
#[derive(Debug, Clone, Copy)]
pub struct Key {
    pub name: &'static str,
    pub required: bool,
    pub schema: fn() -> Schema,
}

/// The whole file's schema, from each key's name, help and own schema.
pub fn document<'a>(keys: impl Iterator<Item = (&'a str, &'a str, Schema)>) -> Schema {
    let properties = keys.map(|(name, help, schema)| {
        (name.to_owned(), union(json!({"description": help.trim()}), optional(schema)))
    });
    let head = json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "Generated from src/job/settings by `make schema`.",
        "title": "trainit job file",
    });
    let mut schema = union(head, optional(closed_mapping(properties.collect())));
    add_spellings(&mut schema, "#");
    schema
}

/// Lets each fixed key be spelt in any way, by a reference to its schema. `pointer` is
/// the JSON Pointer of `schema`.
fn add_spellings(schema: &mut Schema, pointer: &str) {
    let keys =
        Vec::from_iter(schema["properties"].as_object().into_iter().flat_map(Map::keys).cloned());
    for key in keys {
        let place = format!("{pointer}/properties/{key}");
        add_spellings(&mut schema["properties"][&key], &place);
        schema["patternProperties"][format!("^{}$", any_spelling(&key))] = json!({"$ref": place});
    }
    for keyword in ["items", "additionalProperties"] {
        if let Some(inner) = schema.get_mut(keyword).filter(|inner| inner.is_object()) {
            add_spellings(inner, &format!("{pointer}/{keyword}"));
        }
    }
}

/// The pattern in either case, and with `_` for `-`. JSON Schema has no flag for that.
pub fn any_spelling(pattern: &str) -> String {
    let either = |c: char| match c {
        'a'..='z' => format!("[{c}{}]", c.to_ascii_uppercase()),
        '-' => "[-_]".into(),
        _ => c.into(),
    };
    pattern.chars().map(either).collect()
}

/// A mapping with these keys and no others.
pub fn section(keys: &[Key]) -> Schema {
    let property = |key: &Key| {
        let schema = (key.schema)();
        (key.name.to_owned(), if key.required { schema } else { optional(schema) })
    };
    let mut schema = closed_mapping(keys.iter().map(property).collect());
    let required: Vec<_> = keys.iter().filter(|key| key.required).map(|key| key.name).collect();
    if !required.is_empty() {
        schema["required"] = json!(required);
    }
    schema
}

fn closed_mapping(properties: Map<String, Schema>) -> Schema {
    json!({
        "type": ["object"],
        "properties": properties,
        "patternProperties": {"^[xX][-_]": true},
        "additionalProperties": false,
    })
}

/// trainit reads every scalar as text, but other readers see `3` as a number and `true` as a boolean.
pub fn text() -> Schema {
    json!({"type": ["string", "number", "boolean"]})
}

pub fn matching(pattern: &str) -> Schema {
    json!({"type": ["string"], "pattern": format!("^({pattern})$")})
}

pub fn boolean() -> Schema {
    let schema = union(matching("0|1"), json!({"examples": ["true", "false"]}));
    or_words(schema, &[&ON_WORDS[..], &OFF_WORDS].concat(), or_bit())
}

pub fn or_boolean(choices: Schema) -> Schema {
    or_words(choices, &[&["0", "1"][..], &ON_WORDS, &OFF_WORDS].concat(), or_bit())
}

fn or_bit() -> Schema {
    json!({"type": ["boolean", "integer"], "minimum": 0, "maximum": 1})
}

pub fn or_off(schema: Schema) -> Schema {
    // Other readers of YAML see `false`, and maybe `off`, as a boolean.
    or_words(schema, &OFF_WORDS, json!({"type": ["boolean"], "not": {"const": true}}))
}

fn or_words(schema: Schema, words: &[&str], other_types: Schema) -> Schema {
    let pattern = format!("{}|{}", alternatives(&schema), any_spelling(&words.join("|")));
    union(union(schema, matching(&pattern)), other_types)
}

/// The pattern from which `matching` made the schema.
fn alternatives(schema: &Schema) -> &str {
    let pattern = schema["pattern"].as_str().and_then(|pattern| pattern.strip_prefix("^("));
    pattern.and_then(|pattern| pattern.strip_suffix(")$")).unwrap_or_default()
}

/// A whole number, quoted or not, or one of the words.
pub fn number_or(low: u32, high: u32, words: &[&str]) -> Schema {
    let number = json!({"type": ["integer"], "minimum": low, "maximum": high});
    union(number, text_or("[0-9]+", words))
}

/// A duration, a number of seconds, or one of the words.
pub fn duration_or(words: &[&str]) -> Schema {
    let pattern = format!("{NUMBER}|({NUMBER} ?({}) ?)+", any_spelling(TIME_UNITS));
    union(json!({"type": ["number"], "minimum": 0}), text_or(&pattern, words))
}

pub fn size() -> Schema {
    let with_unit = matching(&format!("{NUMBER} ?([kKmMgGtTpPeE][iI]?)?[bB]?"));
    union(json!({"type": ["number"], "minimum": 0}), with_unit)
}

fn text_or(pattern: &str, words: &[&str]) -> Schema {
    let all = [pattern.to_owned()].into_iter().chain(words.iter().map(|word| any_spelling(word)));
    let mut schema = matching(&Vec::from_iter(all).join("|"));
    if !words.is_empty() {
        schema["examples"] = json!(words);
    }
    schema
}

/// The names and aliases of `T`, or one of the other words.
pub fn choice_or<T: ValueEnum>(words: &[&str]) -> Schema {
    let choices: Vec<_> = T::value_variants().iter().filter_map(T::to_possible_value).collect();
    let mut names: Vec<_> = choices.iter().map(|choice| choice.get_name()).collect();
    names.extend(words);
    let aliases = choices.iter().flat_map(|choice| choice.get_name_and_aliases().skip(1));
    let all: Vec<_> = names.iter().copied().chain(aliases).collect();
    union(matching(&any_spelling(&all.join("|"))), json!({"examples": names}))
}

pub fn list(item: Schema) -> Schema {
    json!({"type": ["array"], "items": optional(item)})
}

/// A list, one item by itself, or several in one string.
pub fn one_or_many(item: Schema) -> Schema {
    let mut alone = item.clone();
    if item.get("examples").is_some() {
        alone = union(alone, matching(&format!("[, ]*(({})([, ]+|$))*", alternatives(&item))));
    }
    union(alone, list(item))
}

/// A mapping whose keys are the user's own.
pub fn mapping(names: Schema, value: Schema) -> Schema {
    json!({"type": ["object"], "propertyNames": names, "additionalProperties": optional(value)})
}

/// A key with no value counts as absent.
fn optional(schema: Schema) -> Schema {
    let has_choices = schema.get("enum").is_some();
    union(schema, if has_choices { json!({"enum": [null]}) } else { json!({"type": ["null"]}) })
}

/// Merges schemas of different types, which works because each keyword applies to one type.
/// `anyOf` would give worse messages: validators could say only that no alternative fits.
pub fn union(mut all: Schema, more: Schema) -> Schema {
    for (keyword, value) in more.as_object().into_iter().flatten() {
        match (&mut all[keyword], value) {
            (Schema::Array(types), Schema::Array(more)) => {
                let new: Vec<_> = more.iter().filter(|t| !types.contains(t)).cloned().collect();
                types.extend(new);
            }
            (slot, value) => *slot = value.clone(),
        }
    }
    all
}

/// The words that a shell's completion offers for a value.
pub fn suggestions(schema: &Schema) -> Vec<String> {
    let words = schema["examples"].as_array().into_iter().flatten();
    words.filter_map(Schema::as_str).map(Into::into).collect()
}
