//! `~/.aws/config` and `~/.aws/credentials`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::host::Facts;

pub struct Profiles {
    chosen: String,
    /// A nested key is written `outer.inner`.
    sections: HashMap<String, HashMap<String, String>>,
}

impl Profiles {
    pub fn load(facts: &Facts) -> Result<Self> {
        let named = facts.var("AWS_PROFILE").or(facts.var("AWS_DEFAULT_PROFILE")).map(str::trim);
        let mut profiles =
            Self { chosen: named.unwrap_or("default").into(), sections: HashMap::new() };
        for (variable, name) in
            [("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")]
        {
            let usual = facts.var("HOME").map(|home| Path::new(home).join(".aws").join(name));
            // The AWS tools, too, pass over a file that they cannot read.
            if let Some(text) = facts
                .var(variable)
                .map(PathBuf::from)
                .or(usual)
                .and_then(|path| std::fs::read(path).ok())
            {
                profiles.read(&String::from_utf8_lossy(&text));
            }
        }
        match named {
            Some(name) if name != "default" && !profiles.sections.contains_key(name) => {
                Err(Error::settings(format!("there is no AWS profile `{name}`"))
                    .hint("mount ~/.aws, or name its files in AWS_CONFIG_FILE and AWS_SHARED_CREDENTIALS_FILE"))
            }
            _ => Ok(profiles),
        }
    }

    fn read(&mut self, text: &str) {
        let indent = |line: &str| line.len() - line.trim_start().len();
        let (mut section, mut outer) = (String::new(), None::<(String, usize)>);
        for line in text
            .trim_start_matches('\u{feff}')
            .lines()
            .filter(|line| !line.trim_start().starts_with(['#', ';']))
        {
            if let Some((name, _)) =
                line.trim().strip_prefix('[').and_then(|rest| rest.split_once(']'))
            {
                let name = name.split_whitespace().collect::<Vec<_>>().join(" ");
                section = name.strip_prefix("profile ").unwrap_or(&name).trim_matches('"').into();
                self.sections.entry(section.clone()).or_default();
                outer = None;
            } else if let Some((key, value)) = line.split_once('=') {
                let (mut key, value) = (key.trim().to_ascii_lowercase(), value.trim());
                outer = outer.filter(|(_, depth)| indent(line) > *depth);
                match &outer {
                    Some((outer, _)) => key = format!("{outer}.{key}"),
                    None if value.is_empty() => outer = Some((key.clone(), indent(line))),
                    None => {}
                }
                self.sections.entry(section.clone()).or_default().insert(key, value.into());
            }
        }
    }

    pub fn chosen(&self) -> &str {
        &self.chosen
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
