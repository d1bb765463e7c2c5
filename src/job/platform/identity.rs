//! Finds this node in a list of hosts.

use std::net::IpAddr;

use crate::base::cluster::is_local_host;
use crate::os::host::{Facts, first_label};

/// The places in `hosts` that name this node, by the strongest evidence that finds any: the whole
/// name, the whole first label, an address of its own, a name from `/etc/hosts`, then loopback.
pub fn find(hosts: &[Option<&str>], names: &[&str], facts: &Facts) -> Vec<usize> {
    let by_name = |name: &str| {
        let whole = matching(hosts, |host| same_name(host, name));
        // A name that is qualified differently is another host's.
        let related = |host: &str| extends(host, name) || extends(name, host);
        let label = |host: &str| same_name(first_label(host), first_label(name));
        let all = [whole, matching(hosts, |it| label(it) && related(it)), matching(hosts, label)];
        all.into_iter().find(|found| !found.is_empty())
    };
    let by_address = || {
        let is_outward = |host: &str| {
            !is_local_host(host) && host.parse().is_ok_and(|address| facts.has_address(address))
        };
        Some(matching(hosts, is_outward)).filter(|found| !found.is_empty())
    };
    let by_alias = || facts.aliases().iter().find_map(|alias| by_name(alias));
    let named = names.iter().find_map(|name| by_name(name));
    // Loopback fits every node, so it comes last.
    named.or_else(by_address).or_else(by_alias).unwrap_or_else(|| matching(hosts, is_local_host))
}

/// The last resort, as it asks DNS about every host.
pub fn resolve(hosts: &[Option<&str>], facts: &Facts) -> Vec<usize> {
    let mut names: Vec<_> = hosts.iter().flatten().copied().collect();
    names.retain(|name| name.parse::<IpAddr>().is_err());
    names.dedup();
    let here = facts.resolving_here(&names);
    matching(hosts, |host| here.contains(&host))
}

pub fn same_name(a: &str, b: &str) -> bool {
    match (a.parse::<IpAddr>(), b.parse::<IpAddr>()) {
        (Ok(a), Ok(b)) => a == b,
        _ => a.trim_end_matches('.').eq_ignore_ascii_case(b.trim_end_matches('.')),
    }
}

/// Whether `long` is `short` with more labels after it.
pub fn extends(long: &str, short: &str) -> bool {
    let split = long.split_at_checked(short.len()).filter(|_| long.parse::<IpAddr>().is_err());
    split.is_some_and(|(head, rest)| head.eq_ignore_ascii_case(short) && rest.starts_with('.'))
}

fn matching(hosts: &[Option<&str>], test: impl Fn(&str) -> bool) -> Vec<usize> {
    (0..hosts.len()).filter(|&place| hosts[place].is_some_and(&test)).collect()
}
