//! Reads arbitrary text as Python's `json.loads` would. What is accepted must keep to the limit on
//! depth and survive a round trip, and only Python's extensions may set it apart from `serde_json`.
#![no_main]
#![allow(dead_code, unused_imports)] // The product's files are taken whole.

#[path = "../../src/base/python/mod.rs"]
mod python;

use python::Value;
use serde_json::Value as Json;

const MAX_DEPTH: usize = 256;

fn depth(value: &Value) -> usize {
    match value {
        Value::List(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// Unlike `==`, it takes NaN for equal to itself and tells the two zeros apart.
fn is_same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Float(a), Value::Float(b)) => a.to_bits() == b.to_bits(),
        (Value::List(a), Value::List(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_same(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| is_same(a, &b[key]))
        }
        _ => a == b,
    }
}

fn agrees(value: &Value, json: &Json) -> bool {
    match (value, json) {
        (Value::Null, Json::Null) => true,
        (Value::Bool(a), Json::Bool(b)) => a == b,
        (Value::Text(a), Json::String(b)) => a == b,
        (Value::Float(a), Json::Number(b)) => b.is_f64() && b.as_f64() == Some(*a),
        // `serde_json` makes a float of `-0`, and of what does not fit 64 bits.
        (Value::Integer(a), Json::Number(b)) if b.is_f64() => a.parse().ok() == b.as_f64(),
        (Value::Integer(a), Json::Number(b)) => *a == b.to_string(),
        (Value::List(a), Json::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| agrees(a, b))
        }
        (Value::Object(a), Json::Object(b)) => {
            a.keys().eq(b.keys()) && a.values().zip(b.values()).all(|(a, b)| agrees(a, b))
        }
        _ => false,
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    match (python::parse(text), serde_json::from_str::<Json>(text)) {
        (Ok(value), Ok(json)) => assert!(agrees(&value, &json), "{value:?} is not {json}"),
        (Err(fault), Ok(_)) => panic!("JSON was refused: {fault}"),
        (Ok(_), Err(error)) => {
            let said = text.to_lowercase() + &error.to_string();
            let extensions = ["nan", "infinity", "\\ud", "out of range", "recursion limit"];
            assert!(extensions.iter().any(|it| said.contains(it)), "accepted despite: {error}");
        }
        (Err(_), Err(_)) => {}
    }
    let lenient = python::parse_file(text);
    if let Ok(value) = python::parse(text) {
        assert!(is_same(&value, lenient.as_ref().unwrap()));
    }
    if let Ok(value) = lenient {
        assert!(depth(&value) <= MAX_DEPTH);
        for json in [value.to_json(), value.to_spaced_json()] {
            assert!(json.is_ascii() && is_same(&python::parse(&json).unwrap(), &value), "{json}");
        }
        assert!(!value.repr().contains(char::is_control));
    }
});
