//! `%{name}` in arguments, variables and paths.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use indexmap::IndexMap;

use crate::base::cluster::{Placement, Role};
use crate::base::error::{Error, Result};
use crate::job::framework::{Layout, Scope, Task, joined};
use crate::job::settings::value::Value;

pub const NAMES: &[&str] = &[
    "rank",
    "local_rank",
    "world_size",
    "node_rank",
    "num_nodes",
    "nproc_per_node",
    "role",
    "role_index",
    "leader",
    "port",
    "endpoint",
];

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

    pub fn expand_str(&self, text: &str) -> Result<String> {
        Ok(self.expand(text.as_ref())?.to_string_lossy().into_owned())
    }

    /// `None` for a name that is no placeholder.
    fn get(&self, name: &str) -> Result<Option<String>> {
        let Self { layout, task, .. } = *self;
        let member = &layout.me.member;
        let ranks = || match self.scope {
            Scope::Rank(Placement { rank, local_rank, .. }) => Ok((rank, local_rank)),
            Scope::Service => Ok((task.index, 0)),
            Scope::Node | Scope::Job => {
                Err(Error::settings("it has a value only in a rank's command")
                    .hint("this is used once for the whole node, so use %{node_rank}"))
            }
        };
        Ok(Some(match name {
            "rank" => ranks()?.0.to_string(),
            "local_rank" => ranks()?.1.to_string(),
            "world_size" => match self.scope {
                Scope::Rank(placement) => placement.world_size.to_string(),
                _ => layout.first.world_size.to_string(),
            },
            "node_rank" => member.node_rank.to_string(),
            "num_nodes" => layout.num_nodes.to_string(),
            "nproc_per_node" => layout.first.local_size.max(1).to_string(),
            "role" => member.role.to_string(),
            "role_index" => task.index.to_string(),
            "leader" => layout.leader()?.into(),
            "port" => layout.base_port.to_string(),
            "endpoint" => task.endpoint()?,
            _ if name.starts_with("port+") => {
                let offset = &name["port+".len()..];
                let port = offset.parse().ok().and_then(|n| layout.base_port.checked_add(n));
                port.ok_or_else(|| Error::settings("it gives no port up to 65535"))?.to_string()
            }
            _ if name.starts_with("endpoints.") => {
                let role = &name["endpoints.".len()..];
                joined(layout.of_role(Role::parse(role).map_err(Error::settings)?), Task::endpoint)?
            }
            _ => match self.host_vars.get(name) {
                Some(Some(value)) => value.clone(),
                Some(None) => return Err(Error::settings("this host's `vars` do not define it")),
                None => return Ok(None),
            },
        }))
    }
}

/// The names that `text` puts between `%{` and `}`.
pub fn names_in(text: &OsStr) -> Vec<String> {
    let mut names = Vec::new();
    let note = |name: &str| {
        names.push(name.to_owned());
        Ok(None)
    };
    substitute(text.as_bytes(), note).map(|_| names).unwrap_or_default()
}

/// What `value_of` does not know stays as it is: `curl -w '%{http_code}'` is someone's command too.
fn substitute(
    text: &[u8],
    mut value_of: impl FnMut(&str) -> Result<Option<String>>,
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
            && let Some(value) =
                value_of(name).map_err(|why| why.context(format!("%{{{name}}}")))?
        {
            expanded.extend(value.bytes());
            rest = &inside[end + 1..];
            continue;
        }
        expanded.push(*byte);
        rest = after;
    }
    Ok(expanded)
}
