//! Reads arbitrary text as a job file's tree. An error must name its line. What is accepted must
//! keep to the limits, survive a round trip, and agree with `serde_json` where it is JSON.
#![no_main]
#![allow(dead_code, unused_imports)] // The product's files are taken whole.

#[path = "../../src/base"]
mod base {
    pub mod error;
    pub mod secret;
}
#[path = "../../src/job/settings/yaml.rs"]
mod yaml;

use std::collections::HashSet;

use serde_json::Value;
use yaml::{Node, Shape};

/// The limits that the documentation states.
const MAX_DEPTH: usize = 16;
const MAX_VALUES: usize = 500_000;

/// Writes the tree in flow style, with no aliases or merges, and checks it on the way.
fn write(node: &Node, depth: usize, values: &mut usize) -> String {
    *values += 1;
    let is_nested = matches!(node.shape, Shape::List(_) | Shape::Map(_));
    assert!(*values <= MAX_VALUES && depth + usize::from(is_nested) <= MAX_DEPTH);
    let mut inner = |node| write(node, depth + 1, values);
    match &node.shape {
        // An anchor is the only way to write an empty item.
        Shape::Null => "&empty ".into(),
        Shape::Text(text) => {
            let escaped: String = text.chars().map(|c| format!("\\U{:08x}", c as u32)).collect();
            format!("\"{escaped}\"")
        }
        Shape::List(items) => format!("[{}]", Vec::from_iter(items.iter().map(inner)).join(", ")),
        Shape::Map(pairs) => {
            let keys: HashSet<_> = pairs.iter().map(|(key, _)| key.text().unwrap()).collect();
            assert!(keys.len() == pairs.len() && !keys.contains("<<"), "{keys:?}");
            let pairs =
                pairs.iter().map(|(key, value)| format!("? {} : {}", inner(key), inner(value)));
            format!("{{{}}}", Vec::from_iter(pairs).join(", "))
        }
    }
}

fn agrees(node: &Node, json: &Value) -> bool {
    match (&node.shape, json) {
        (Shape::Text(text), Value::String(string)) => text == string && !node.spells_null,
        (Shape::Text(text), _) => {
            serde_json::from_str::<Value>(text).is_ok_and(|read| read == *json)
                && node.spells_null == json.is_null()
        }
        (Shape::List(items), Value::Array(array)) => {
            items.len() == array.len() && items.iter().zip(array).all(|(a, b)| agrees(a, b))
        }
        // JSON has no merges.
        (Shape::Map(_), Value::Object(object)) if object.contains_key("<<") => true,
        (Shape::Map(pairs), Value::Object(object)) => {
            pairs.len() == object.len()
                && node.entries().unwrap().all(|(key, value)| agrees(value, &object[key]))
        }
        _ => false,
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    let tree = match yaml::parse("job.yaml", text) {
        Ok(tree) => tree,
        Err(error) => {
            let line = error.message.strip_prefix("job.yaml:").and_then(|it| it.split_once(": "));
            let line: usize = line.and_then(|(line, _)| line.parse().ok()).expect(&error.message);
            return assert!((1..=text.split(['\n', '\r']).count() + 1).contains(&line), "{error}");
        }
    };
    let written = write(&tree, 0, &mut 0);
    let again = yaml::parse("again.yaml", &written).expect(&written);
    assert_eq!(write(&again, 0, &mut 0), written);
    if let Ok(json) = serde_json::from_str::<Value>(text) {
        assert!(agrees(&tree, &json), "{tree:?} is not {json}");
    }
});
