//! The only reader of the environment, `/proc`, `/sys`, cgroups and interfaces.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::IpAddr;

/// What is true of this machine or container when trainit starts.
#[derive(Debug, Clone, Default)]
pub struct Facts {
    pub env: BTreeMap<OsString, OsString>,
    pub hostname: String,
    pub interfaces: Vec<Interface>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub addresses: Vec<IpAddr>,
}

impl Facts {
    /// A variable's text. An empty variable counts as unset.
    pub fn var(&self, name: &str) -> Option<&str> {
        self.env.get(std::ffi::OsStr::new(name))?.to_str().filter(|value| !value.is_empty())
    }
}
