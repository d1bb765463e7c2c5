//! `~/.aws/config` and `~/.aws/credentials`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use configparser::ini::Ini;
use indexmap::IndexMap;

use crate::base::error::{Error, Result};
use crate::os::host::{Facts, decode_lossy};

#[derive(Hash)]
pub struct Profiles {
    pub chosen: String,
    /// A nested key is written `outer.inner`.
    sections: BTreeMap<String, BTreeMap<String, String>>,
}

impl Profiles {
    pub fn load(facts: &Facts) -> Result<Self> {
        let named = facts.var("AWS_PROFILE").or(facts.var("AWS_DEFAULT_PROFILE")).map(str::trim);
        let mut profiles =
            Self { chosen: named.unwrap_or("default").into(), sections: BTreeMap::new() };
        for (variable, name) in
            [("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")]
        {
            let usual = facts.var("HOME").map(|home| Path::new(home).join(".aws").join(name));
            let Some(path) = facts.var(variable).map(PathBuf::from).or(usual) else { continue };
            // The AWS tools, too, pass over a file that they cannot read.
            let Ok(bytes) = std::fs::read(&path) else { continue };
            profiles.read(&decode_lossy(&bytes)).map_err(|why| {
                Error::settings(format!("cannot read {}: {why}", path.display()))
                    .hint("write `[profile NAME]` or `key = value` there")
            })?;
        }
        match named {
            Some(name) if name != "default" && !profiles.sections.contains_key(name) => {
                Err(Error::settings(format!("there is no AWS profile `{name}`"))
                    .hint("mount ~/.aws, or name its files in AWS_CONFIG_FILE and AWS_SHARED_CREDENTIALS_FILE"))
            }
            _ => Ok(profiles),
        }
    }

    fn read(&mut self, text: &str) -> Result<(), String> {
        for (name, pairs) in parse(text)? {
            let name = name.split_whitespace().collect::<Vec<_>>().join(" ");
            let name = name.strip_prefix("profile ").unwrap_or(&name).trim_matches('"');
            let section = self.sections.entry(name.into()).or_default();
            for (key, value) in pairs {
                let value = value.unwrap_or_default();
                let (value, indented) = value.split_once('\n').unwrap_or((&value, ""));
                // Below a key that has a value of its own, the indentation is a slip.
                let outer = if value.is_empty() { format!("{key}.") } else { String::new() };
                section.insert(key.to_ascii_lowercase(), value.into());
                for (inner, value) in parse(indented)?.into_values().flatten() {
                    let key = format!("{outer}{inner}").to_ascii_lowercase();
                    section.insert(key, value.unwrap_or_default());
                }
            }
        }
        Ok(())
    }

    pub fn get(&self, profile: &str, key: &str) -> Option<&str> {
        self.sections.get(profile)?.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn endpoint(&self, service: &str) -> Option<&str> {
        let key = format!("{service}.endpoint_url");
        let services = self
            .get(&self.chosen, "services")
            .and_then(|name| self.get(&format!("services {name}"), &key));
        services.or(self.get(&self.chosen, &key)).or(self.get(&self.chosen, "endpoint_url"))
    }
}

/// In the dialect of Python's `configparser`, which the AWS tools use.
fn parse(text: &str) -> Result<IndexMap<String, IndexMap<String, Option<String>>>, String> {
    let mut ini = Ini::new_cs();
    ini.set_default_section("");
    ini.set_inline_comment_symbols(Some(&[]));
    ini.set_multiline(true);
    ini.read(text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_literal_and_indentation_nests_only_below_an_empty_key() {
        let mut profiles = Profiles { chosen: "my lab".into(), sections: BTreeMap::new() };
        let text = "a title\n[profile  \"my lab\"] # ours\n  Region=x\n  ; note\n    output = y\n  \
                    credential_process = \"a b\" c\\d #e;f=g\n  S3 =\n\n    endpoint_url = http://h:1\n  last = z";
        profiles.read(text).unwrap();
        let values = ["region", "output", "credential_process", "last"];
        let values = values.map(|key| profiles.get("my lab", key).unwrap());
        assert_eq!(values, ["x", "y", "\"a b\" c\\d #e;f=g", "z"]);
        assert_eq!([profiles.endpoint("s3"), profiles.endpoint("sts")], [Some("http://h:1"), None]);
    }
}
