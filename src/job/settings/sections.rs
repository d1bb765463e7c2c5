//! The settings that have parts of their own: hosts, data, outputs, roles and set-up steps.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;
use std::path::PathBuf;

use indexmap::IndexMap;

use super::choices::Ending;
use super::command::Arguments;
use super::fleet::Login;
use super::pairs;
use super::pairs::Pair;
use super::problems::{Problems, excerpt};
use super::schema::{self, Schema};
use super::text::{Text, hide_inner_equals};
use super::value::{Item, Nproc, Value, expected, lines, read_scalar, words};
use super::yaml::{Node, Shape};
use crate::base::cluster::Role;
use crate::data::Unpack;

pub type Env = IndexMap<String, String>;
/// Variables whose values may name others.
pub type TextEnv = IndexMap<String, Text>;

/// `host`, `host:port`, an IPv6 address, or `[address]:port`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Address {
    /// Without brackets.
    pub host: String,
    pub port: Option<u16>,
}

impl Value for Address {
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let is_v6 =
            |host: &str| host.split('%').next().is_some_and(|a| a.parse::<Ipv6Addr>().is_ok());
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !is_v6(text) && !text.ends_with(']') => (host, Some(port)),
            _ => (text, None),
        };
        let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        // Hosts end up in hostfiles and on ssh's command line, so nothing else may pass for one.
        let in_names = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '-' | '_');
        let is_name = !host.is_empty() && !host.starts_with('-') && host.chars().all(in_names);
        let is_address = is_v6(host) && host.chars().all(|c| in_names(c) || matches!(c, ':' | '%'));
        if !(is_name || is_address) || host.len() > 253 {
            return Err(expected("a host name or address", text));
        }
        Ok(Self { host: host.into(), port: port.map(u16::parse).transpose()? })
    }
}

impl Item for Address {}

/// A GPU as `CUDA_VISIBLE_DEVICES` names it.
struct Device(String);

impl Value for Device {
    fn parse(text: &str) -> Result<Self, String> {
        let is_device =
            text.parse::<i32>().is_ok() || text.starts_with("GPU-") || text.starts_with("MIG-");
        if is_device {
            Ok(Self(text.into()))
        } else {
            Err(expected("GPU numbers or UUIDs, as in [0, 1]", text))
        }
    }
}

impl Item for Device {}

/// One machine of a cluster that is described by hand.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Host {
    pub address: String,
    /// The framework port of its first role; later roles count up from it.
    pub port: Option<u16>,
    /// Never empty. One copy of trainit runs for each.
    pub roles: Vec<Role>,
    /// Becomes `CUDA_VISIBLE_DEVICES`.
    pub devices: Option<Vec<String>>,
    /// More placeholders.
    pub vars: IndexMap<String, String>,
    /// Where `fleet` logs in, when that is not the address at which the nodes reach each other.
    pub ssh_host: Option<String>,
    pub login: Login,
}

/// Up to here the number in `host:8` is meant as mpirun and horovodrun read it, or as ssh's port.
const MOST_SLOTS: u16 = 64;

impl Value for Host {
    /// `[ROLE=]HOST[:PORT]`
    fn parse(text: &str) -> Result<Self, String> {
        let (role, address) = text.split_once('=').unwrap_or(("worker", text));
        let address = address.trim_end_matches([',', ' ']);
        let with_advice = |why: String| match () {
            () if address.contains('@') => format!("{why}; a user goes in the host's `user` key"),
            () if address.contains(['[', ',', ' ']) => format!("{why}; list each host on its own"),
            () => why,
        };
        let Address { host, port } = Address::parse(address).map_err(with_advice)?;
        if role.ends_with("slots") || port.is_some_and(|port| port <= MOST_SLOTS) {
            let advice = "give ranks with --nproc-per-node, and ssh's port with `ssh-port`";
            return Err(format!(
                "{} is no [ROLE=]HOST[:PORT] for the framework; {advice}",
                excerpt(text)
            ));
        }
        Ok(Self { address: host, port, roles: vec![Role::parse(role)?], ..Self::default() })
    }

    fn read(node: &Node, key: &str, problems: &mut Problems) -> Option<Self> {
        if !matches!(node.shape, Shape::Map(_)) {
            return read_scalar(node, key, problems);
        }
        node.fields(problems, |fields| {
            let address: Option<Address> = fields.require("address");
            let roles: Vec<Role> = fields.or_default("roles");
            let host = Self {
                roles: if roles.is_empty() { vec![Role::Worker] } else { roles },
                devices: fields.get("devices").map(|devices: Vec<Device>| {
                    devices.into_iter().map(|device| device.0).collect()
                }),
                vars: fields.or_default("vars"),
                ssh_host: fields.get("ssh-host").map(|Address { host, .. }| host),
                login: Login::read(fields),
                ..Self::default()
            };
            address.map(|Address { host: address, port }| Self { address, port, ..host })
        })?
    }
}

impl Item for Host {
    fn split(text: &str) -> Vec<&str> {
        text.lines().flat_map(|line| words(line.split('#').next().unwrap_or(line))).collect()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Source {
    pub source: Text,
    pub dest: Text,
    /// `DEST=SOURCE` unparted, where only its variables can tell whether it is one path.
    pub whole: Option<Text>,
    /// `None` follows the `unpack` setting.
    pub unpack: Option<Unpack>,
    pub sha256: Option<String>,
    pub shard: bool,
    pub overlay: bool,
    /// Empty means every role, or every training role if it is sharded.
    pub roles: Vec<Role>,
    pub env: TextEnv,
}

pub const DEFAULT_DEST: &str = "data";

type ReadText = fn(&str) -> Result<Text, String>;

/// A variable is parted neither at an `=` in its default nor, later, at one in its value.
fn parted_outside_variables(
    text: &str,
    part: fn(&str) -> Result<Option<Pair<'_>>, String>,
) -> Result<Option<Pair<'_>>, String> {
    let at = part(&hide_inner_equals(text))?.map(|(first, _)| first.len());
    Ok(at.map(|at| (&text[..at], &text[at + 1..])))
}

impl Source {
    fn parted(text: &str, pair: Option<Pair>, read: ReadText) -> Result<Self, String> {
        let (dest, source) = pair.unwrap_or((DEFAULT_DEST, text));
        if dest.is_empty() || source.is_empty() {
            return Err(expected("[DEST=]SOURCE", text));
        }
        Ok(Self { source: read(source)?, dest: read(dest)?, ..Self::default() })
    }
}

impl Value for Source {
    /// `[DEST=]SOURCE`
    fn parse(text: &str) -> Result<Self, String> {
        Self::parted(text, pairs::dest_and_source(text)?, Text::parse)
    }

    fn parse_in_file(text: &str) -> Result<Self, String> {
        let pair = parted_outside_variables(text, pairs::dest_and_source)?;
        let whole = Text::parse_in_file(text)?;
        let whole = Some(whole).filter(|whole| pair.is_some() && whole.as_plain().is_none());
        Ok(Self { whole, ..Self::parted(text, pair, Text::parse_in_file)? })
    }

    fn read(node: &Node, key: &str, problems: &mut Problems) -> Option<Self> {
        if !matches!(node.shape, Shape::Map(_)) {
            return read_scalar(node, key, problems);
        }
        node.fields(problems, |fields| Self {
            source: fields.require("source").unwrap_or_default(),
            dest: fields.get("dest").unwrap_or_else(|| Text::plain(DEFAULT_DEST)),
            whole: None,
            unpack: fields.get("unpack"),
            sha256: fields.get("sha256").map(|Sha256(digest)| digest),
            shard: fields.or_default("shard"),
            overlay: fields.or_default("overlay"),
            roles: fields.or_default("roles"),
            env: fields.or_default("env"),
        })
    }
}

impl Item for Source {
    const OPTIONAL: bool = true;

    fn split(text: &str) -> Vec<&str> {
        lines(text)
    }
}

struct Sha256(String);

impl Value for Sha256 {
    fn parse(text: &str) -> Result<Self, String> {
        let digest = text.trim().to_ascii_lowercase();
        let valid = digest.len() == 64 && digest.bytes().all(|byte| byte.is_ascii_hexdigit());
        if valid { Ok(Self(digest)) } else { Err(expected("64 hexadecimal digits", text)) }
    }

    fn schema() -> Schema {
        schema::matching("[0-9a-fA-F]{64}")
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Upload {
    pub dir: Text,
    pub url: Text,
}

impl Upload {
    fn parted(text: &str, pair: Option<Pair>, read: ReadText) -> Result<Self, String> {
        let pair = pair.filter(|(dir, url)| !dir.is_empty() && !url.is_empty());
        let (dir, url) = pair.ok_or_else(|| expected("DIR=URL", text))?;
        Ok(Self { dir: read(dir)?, url: read(url)? })
    }
}

impl Value for Upload {
    /// `DIR=URL`
    fn parse(text: &str) -> Result<Self, String> {
        Self::parted(text, pairs::dir_and_url(text)?, Text::parse)
    }

    fn parse_in_file(text: &str) -> Result<Self, String> {
        let pair = parted_outside_variables(text, pairs::dir_and_url)?;
        Self::parted(text, pair, Text::parse_in_file)
    }

    fn read(node: &Node, key: &str, problems: &mut Problems) -> Option<Self> {
        if !matches!(node.shape, Shape::Map(_)) {
            return read_scalar(node, key, problems);
        }
        let parts =
            node.fields(problems, |fields| (fields.require("dir"), fields.require("url")))?;
        Some(Self { dir: parts.0?, url: parts.1? })
    }
}

impl Item for Upload {
    const OPTIONAL: bool = true;

    fn split(text: &str) -> Vec<&str> {
        lines(text)
    }
}

/// What a variable that is not empty adds to the command line.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum EnvFlag {
    /// The flag and the value: two arguments, or one if the flag ends in `=`.
    Valued(String),
    /// The flag alone.
    Switch(String),
}

impl Value for EnvFlag {
    fn parse(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            Err("the flag is empty".into())
        } else {
            Ok(Self::Valued(text.into()))
        }
    }

    fn read(node: &Node, key: &str, problems: &mut Problems) -> Option<Self> {
        if !matches!(node.shape, Shape::Map(_)) {
            return read_scalar(node, key, problems);
        }
        node.fields(problems, |fields| fields.require("switch").map(Self::Switch))?
    }
}

/// What differs for the nodes of one role.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct RoleSettings {
    /// Replaces the job's command.
    pub command: Option<Vec<Text>>,
    pub args: Vec<Text>,
    /// For index 0 of the role alone.
    pub first_args: Vec<Text>,
    pub env: TextEnv,
    pub nproc_per_node: Option<Nproc>,
    pub ending: Option<Ending>,
}

pub type Roles = BTreeMap<Role, RoleSettings>;

const FILE_ONLY: &str = "it can be given only in the job file";

impl Value for RoleSettings {
    fn parse(_: &str) -> Result<Self, String> {
        Err(FILE_ONLY.into())
    }

    fn read(node: &Node, _: &str, problems: &mut Problems) -> Option<Self> {
        node.fields(problems, |fields| Self {
            command: fields.get("command").map(|Arguments(words)| words),
            args: fields.or_default::<Arguments>("args").0,
            first_args: fields.or_default::<Arguments>("first-args").0,
            env: fields.or_default("env"),
            nproc_per_node: fields.get("nproc-per-node"),
            ending: fields.get("ending"),
        })
    }
}

impl Value for Roles {
    fn parse(_: &str) -> Result<Self, String> {
        Err(FILE_ONLY.into())
    }

    fn read(node: &Node, key: &str, problems: &mut Problems) -> Option<Self> {
        let mut roles = Self::new();
        for (name, node) in problems.check(node.entries())? {
            let role = Role::parse(name).map_err(|why| node.error(format!("`{key}`: {why}")));
            let role = problems.check(role);
            if role.is_some_and(|role| roles.contains_key(&role)) {
                problems.push(node.error(format!("`{key}`: {} is given twice", excerpt(name))));
            }
            roles.extend(role.zip(RoleSettings::read(node, name, problems)));
        }
        Some(roles)
    }

    fn schema() -> Schema {
        schema::mapping(Role::schema(), RoleSettings::schema())
    }
}

/// A step as the job file gives it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Setup {
    pub run: String,
    pub dir: Option<PathBuf>,
    pub env: TextEnv,
    pub inputs: Vec<PathBuf>,
    /// Empty means every role.
    pub roles: Vec<Role>,
}

impl Value for Setup {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(Self { run: String::parse(text)?, ..Self::default() })
    }

    fn read(node: &Node, key: &str, problems: &mut Problems) -> Option<Self> {
        if !matches!(node.shape, Shape::Map(_)) {
            return read_scalar(node, key, problems);
        }
        node.fields(problems, |fields| Self {
            run: fields.require("run").unwrap_or_default(),
            dir: fields.get("dir"),
            env: fields.or_default("env"),
            inputs: fields.or_default::<Vec<PathBuf>>("inputs"),
            roles: fields.or_default("roles"),
        })
    }
}

impl Item for Setup {
    const OPTIONAL: bool = true;

    fn split(text: &str) -> Vec<&str> {
        vec![text]
    }
}

/// A shell command that prepares a node, rerun only when something it depends on changes.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct SetupStep {
    pub run: String,
    pub dir: Option<PathBuf>,
    pub env: IndexMap<String, String>,
    pub inputs: Vec<PathBuf>,
}
