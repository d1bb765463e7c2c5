//! Addresses, and the entries of the `hosts` setting.

use std::net::Ipv6Addr;

use indexmap::IndexMap;

use super::fleet::Login;
use super::value::{Fields, Form, Separator, Value, expected};
use crate::base::cluster::Role;
use crate::base::error::excerpt;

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

impl Address {
    pub fn without_port(host: String) -> Self {
        Self { host, port: None }
    }
}

/// A GPU as `CUDA_VISIBLE_DEVICES` names it.
struct Device(String);

impl Value for Device {
    fn parse(text: &str) -> Result<Self, String> {
        let is_device =
            text.parse::<i32>().is_ok() || text.starts_with("GPU-") || text.starts_with("MIG-");
        let why = || expected("GPU numbers or UUIDs, as in [0, 1]", text);
        is_device.then(|| Self(text.into())).ok_or_else(why)
    }
}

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
    /// The values of this host's own placeholders.
    pub vars: IndexMap<String, String>,
    /// Where `fleet` logs in, when that is not the address at which the nodes reach each other.
    pub ssh_host: Option<String>,
    pub login: Login,
}

/// So low a number, as in `host:8`, was meant as mpirun's count of slots or as ssh's port.
const MOST_SLOTS: u16 = 64;

impl Value for Host {
    const FORM: Form = Form::Either;
    const SEPARATOR: Separator = Separator::CommentedWords;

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
            let found = excerpt(text);
            return Err(format!("{found} is no [ROLE=]HOST[:PORT] for the framework; {advice}"));
        }
        Ok(Self { address: host, port, roles: vec![Role::parse(role)?], ..Self::default() })
    }

    fn from_fields(fields: &mut Fields) -> Option<Self> {
        let address = fields.require("address");
        let roles = fields.get("roles").filter(|roles: &Vec<Role>| !roles.is_empty());
        let devices: Option<Vec<Device>> = fields.get("devices");
        let host = Self {
            roles: roles.unwrap_or(vec![Role::Worker]),
            devices: devices.map(|all| all.into_iter().map(|Device(name)| name).collect()),
            vars: fields.or_default("vars"),
            ssh_host: fields.get("ssh-host").map(|Address { host, .. }| host),
            login: Login::read(fields),
            ..Self::default()
        };
        address.map(|Address { host: address, port }| Self { address, port, ..host })
    }
}
