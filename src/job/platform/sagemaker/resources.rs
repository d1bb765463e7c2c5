//! `resourceconfig.json`: the job's hosts, and which of them this is.

use std::fmt::Display;

use super::layout::{ConfigFile, Layout};
use crate::base::error::{Error, Result};
use crate::base::python::{Object, Value};
use crate::job::settings::Address;
use crate::job::settings::value::Value as _;

pub const FILE_NAME: &str = "resourceconfig.json";

#[derive(Debug, Clone)]
pub struct Resources {
    pub file: ConfigFile,
    /// The whole file, with no defaults added.
    pub raw: Object,
    pub current_host: String,
    pub hosts: Vec<String>,
    pub interface: String,
    pub instance_type: String,
    pub group_name: String,
    pub groups: Vec<Group>,
}

#[derive(Debug, Clone)]
pub struct Group {
    pub raw: Object,
    pub name: String,
    pub hosts: Vec<String>,
}

impl Resources {
    pub fn read(layout: &Layout) -> Result<Self> {
        let (file, raw) = ConfigFile::read(layout, FILE_NAME)?;
        let top = Fields { file: &file, within: String::new(), fields: &raw };
        let (current_host, hosts) = (top.name("current_host")?, top.hosts()?);
        if !hosts.contains(&current_host) {
            let problem = format!("is `{current_host}`, which `hosts` does not list");
            return Err(top.error("current_host", problem));
        }
        Ok(Self {
            interface: top.name_or("network_interface_name", "eth0")?,
            instance_type: top.name_or("current_instance_type", "local")?,
            group_name: top.name_or("current_group_name", "homogeneousCluster")?,
            groups: top.groups()?,
            current_host,
            hosts,
            raw,
            file,
        })
    }
}

/// An object inside a file. `within` is its path there, for messages.
struct Fields<'a> {
    file: &'a ConfigFile,
    within: String,
    fields: &'a Object,
}

impl Fields<'_> {
    fn error(&self, field: &str, problem: impl Display) -> Error {
        self.file.error(&format!("{}{field}", self.within), problem)
    }

    fn wrong(&self, field: &str, wanted: &str, found: &Value) -> Error {
        self.error(field, format!("must be {wanted}, not {}", found.kind()))
    }

    fn required(&self, field: &str) -> Result<&Value> {
        self.fields.get(field).ok_or_else(|| self.error(field, "is missing"))
    }

    fn word(&self, field: &str, value: &Value) -> Result<String> {
        let text = value.as_text().ok_or_else(|| self.wrong(field, "a string", value))?;
        if text.is_empty() || text.contains(|c: char| c.is_control() || c.is_whitespace()) {
            return Err(self.error(field, format!("must be a name, not {text:?}")));
        }
        Ok(text.to_owned())
    }

    fn name(&self, field: &str) -> Result<String> {
        self.word(field, self.required(field)?)
    }

    fn name_or(&self, field: &str, default: &str) -> Result<String> {
        match self.fields.get(field) {
            None | Some(Value::Null) => Ok(default.to_owned()),
            Some(value) => self.word(field, value),
        }
    }

    fn hosts(&self) -> Result<Vec<String>> {
        let items = match self.required("hosts")? {
            Value::List(items) => items,
            other => return Err(self.wrong("hosts", "a list of names", other)),
        };
        let named = |(index, item)| {
            let field = format!("hosts[{index}]");
            let name = self.word(&field, item)?;
            Address::parse(&name)
                .map_err(|why| self.error(&field, format!("is no host: {why}")))?;
            Ok(name)
        };
        let hosts = items.iter().enumerate().map(named).collect::<Result<Vec<_>>>()?;
        let mut seen = std::collections::BTreeSet::new();
        match hosts.iter().find(|host| !seen.insert(*host)) {
            Some(host) => Err(self.error("hosts", format!("lists `{host}` twice"))),
            None => Ok(hosts),
        }
    }

    fn groups(&self) -> Result<Vec<Group>> {
        let items = match self.fields.get("instance_groups") {
            None | Some(Value::Null) => return Ok(Vec::new()),
            Some(Value::List(items)) => items,
            Some(other) => return Err(self.wrong("instance_groups", "a list", other)),
        };
        let group = |(index, item): (usize, &Value)| {
            let place = format!("instance_groups[{index}]");
            let Value::Object(fields) = item else {
                return Err(self.wrong(&place, "an object", item));
            };
            let group = Fields { file: self.file, within: format!("{place}."), fields };
            let (name, hosts) = (group.name("instance_group_name")?, group.hosts()?);
            Ok(Group { raw: fields.clone(), name, hosts })
        };
        items.iter().enumerate().map(group).collect()
    }
}
