//! `%{name}` in arguments, variables and paths.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use indexmap::IndexMap;

use crate::base::cluster::Role;
use crate::base::error::{Error, Result};
use crate::job::framework::{Layout, Scope, Task, joined};
use crate::job::settings::value::Value;

type Getter = fn(&Values) -> Result<String>;

/// The placeholders that take no parameter.
const PLAIN: [(&str, Getter); 11] = [
    ("rank", |it| Ok(it.ranks()?.0.to_string())),
    ("local_rank", |it| Ok(it.ranks()?.1.to_string())),
    ("world_size", |it| Ok(it.scope.placement().unwrap_or(it.layout.first).world_size.to_string())),
    ("node_rank", |it| Ok(it.layout.me.member.node_rank.to_string())),
    ("num_nodes", |it| Ok(it.layout.num_nodes.to_string())),
    ("nproc_per_node", |it| Ok(it.layout.first.local_size.max(1).to_string())),
    ("role", |it| Ok(it.layout.me.member.role.to_string())),
    ("role_index", |it| Ok(it.task.index.to_string())),
    ("leader", |it| it.layout.leader().map(String::from)),
    ("port", |it| Ok(it.layout.base_port.to_string())),
    ("endpoint", |it| it.task.endpoint()),
];

pub fn plain_names() -> [&'static str; PLAIN.len()] {
    PLAIN.map(|(name, _)| name)
}

/// Placeholders that the user's host list adds. `None` marks one that only other hosts define.
pub type HostVars = IndexMap<String, Option<String>>;

/// What the placeholders mean for one process.
pub struct Values<'a> {
    pub layout: &'a Layout<'a>,
    pub scope: Scope,
    pub task: &'a Task<'a>,
    pub host_vars: &'a HostVars,
}

impl Values<'_> {
    pub fn expand(&self, text: &OsStr) -> Result<OsString> {
        substitute(text.as_bytes(), |name| self.get(name)).map(OsString::from_vec)
    }

    /// The rank and the local rank.
    fn ranks(&self) -> Result<(u32, u32)> {
        match self.scope {
            Scope::Rank(at) => Ok((at.rank, at.local_rank)),
            Scope::Service => Ok((self.task.index, 0)),
            Scope::Node | Scope::Job => {
                Err(Error::settings("it has a value only in a rank's command")
                    .hint("this is used once for the whole node, so use %{node_rank}"))
            }
        }
    }

    /// `None` for a name that is no placeholder.
    fn get(&self, name: &str) -> Option<Result<String>> {
        if let Some((_, get)) = PLAIN.iter().find(|(plain, _)| *plain == name) {
            return Some(get(self));
        }
        if let Some(offset) = name.strip_prefix("port+") {
            let port = offset.parse().ok().and_then(|n| self.layout.base_port.checked_add(n));
            let port = port.ok_or_else(|| Error::settings("it gives no port up to 65535"));
            return Some(port.map(|port| port.to_string()));
        }
        if let Some(role) = name.strip_prefix("endpoints.") {
            let role = Role::parse(role).map_err(Error::settings);
            return Some(role.and_then(|role| joined(self.layout.of_role(role), Task::endpoint)));
        }
        let value = self.host_vars.get(name)?.clone();
        Some(value.ok_or_else(|| Error::settings("this host's `vars` do not define it")))
    }
}

/// The names that `text` puts between `%{` and `}`.
pub fn names_in(text: &OsStr) -> Vec<String> {
    let mut names = Vec::new();
    let note = |name: &str| {
        names.push(name.to_owned());
        None
    };
    substitute(text.as_bytes(), note).map(|_| names).unwrap_or_default()
}

/// What `value_of` does not know stays as it is: `curl -w '%{http_code}'` is someone's command too.
fn substitute(
    text: &[u8],
    mut value_of: impl FnMut(&str) -> Option<Result<String>>,
) -> Result<Vec<u8>> {
    const LONGEST_NAME: usize = 64;
    let mut expanded = Vec::with_capacity(text.len());
    let mut rest = text;
    while let [byte, after @ ..] = rest {
        if let Some(after) = rest.strip_prefix(b"%%{") {
            expanded.extend(b"%{");
            rest = after;
            continue;
        }
        if let Some(inside) = rest.strip_prefix(b"%{")
            && let Some(end) = inside.iter().take(LONGEST_NAME).position(|&byte| byte == b'}')
            && let Ok(name) = str::from_utf8(&inside[..end])
            && let Some(value) = value_of(name)
        {
            expanded.extend(value.map_err(|why| why.context(format!("%{{{name}}}")))?.bytes());
            rest = &inside[end + 1..];
            continue;
        }
        expanded.push(*byte);
        rest = after;
    }
    Ok(expanded)
}
