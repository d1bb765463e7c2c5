//! The names and addresses that this node goes by.

use std::net::{IpAddr, ToSocketAddrs};

use super::facts::Facts;

/// How many names are looked up at once.
const LOOKUPS: usize = 64;

/// `a` for `a.b.c`. An IP address has no labels, and stays whole.
pub fn first_label(name: &str) -> &str {
    if name.parse::<IpAddr>().is_ok() { name } else { name.split('.').next().unwrap_or(name) }
}

impl Facts {
    pub fn has_address(&self, address: IpAddr) -> bool {
        self.interfaces.iter().any(|interface| interface.addresses.contains(&address))
    }

    /// A guess, without asking the network, at the address that peers would use.
    pub fn own_address(&self) -> Option<IpAddr> {
        let routes = self.read("/proc/net/route").unwrap_or_default();
        let default = routes.lines().find_map(|line| {
            let mut fields = line.split_whitespace();
            fields.next().filter(|_| fields.next() == Some("00000000"))
        });
        let preferred = default.and_then(|name| self.interface(name));
        let addresses = preferred.into_iter().chain(&self.interfaces).flat_map(|i| &i.addresses);
        addresses.copied().find(|address| match address {
            IpAddr::V4(v4) => !v4.is_loopback() && !v4.is_link_local(),
            IpAddr::V6(v6) => !v6.is_loopback() && !v6.is_unicast_link_local(),
        })
    }

    /// The names that `/etc/hosts` gives to this node's host name or to its outward addresses.
    pub fn aliases(&self) -> Vec<String> {
        let hosts = self.read("/etc/hosts").unwrap_or_default();
        let mut aliases = Vec::new();
        for line in hosts.lines() {
            let mut fields = line.split('#').next().unwrap_or_default().split_whitespace();
            let Some(Ok(address)) = fields.next().map(str::parse::<IpAddr>) else { continue };
            let outward = !address.is_loopback() && self.has_address(address);
            if outward || fields.clone().any(|name| name == self.hostname) {
                aliases
                    .extend(fields.filter(|name| !name.starts_with("localhost")).map(String::from));
            }
        }
        aliases
    }

    /// The names that resolve to an address of this node. The resolver's own timeouts bound the
    /// wait, and every thread has ended on return.
    pub fn resolving_here<'a>(&self, names: &[&'a str]) -> Vec<&'a str> {
        let is_here = |name: &str| {
            let mut addresses = (name, 0).to_socket_addrs().into_iter().flatten();
            addresses.any(|found| found.ip().is_loopback() || self.has_address(found.ip()))
        };
        let look_up = |batch: &[&'a str]| {
            std::thread::scope(|scope| {
                let start = |&name: &&'a str| {
                    let ask = move || is_here(name).then_some(name);
                    std::thread::Builder::new().spawn_scoped(scope, ask).map_err(|_| ask())
                };
                let lookups: Vec<_> = batch.iter().map(start).collect();
                let answers = lookups.into_iter().filter_map(|lookup| match lookup {
                    Ok(thread) => thread.join().ok().flatten(),
                    Err(answer) => answer,
                });
                answers.collect::<Vec<_>>()
            })
        };
        if self.online { names.chunks(LOOKUPS).flat_map(look_up).collect() } else { Vec::new() }
    }
}
