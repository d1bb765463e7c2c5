//! Finds a cluster's token in the file that YARN, Oozie, Spark or `hdfs fetchdt` has made.

use std::net::{IpAddr, ToSocketAddrs};
use std::path::Path;

use super::token::{Token, read_file};
use crate::base::error::{Error, Result};
use crate::data::fault::shown;
use crate::data::store::hdfs::site::{HA_LIST, RPC_ADDRESS, Site, split_port};

pub const TOKEN_FILE: &str = "HADOOP_TOKEN_FILE_LOCATION";
const LARGEST_FILE: u64 = 16 << 20;

/// What a token may call a cluster.
#[derive(Clone)]
pub struct Names {
    /// The URL's own name service, or its `host:port`.
    pub authority: String,
    addresses: Vec<String>,
    /// The name services that have a NameNode on the URL's host.
    services: Vec<String>,
}

impl Names {
    pub fn new(authority: &str, web_addresses: impl Iterator<Item = String>, site: &Site) -> Self {
        let (mut addresses, mut services) = (Vec::from_iter(web_addresses), Vec::new());
        let host = split_port(authority).0;
        for service in site.values.keys().filter_map(|key| key.strip_prefix(HA_LIST)) {
            let prefix = format!("{RPC_ADDRESS}.{service}.");
            for (_, address) in site.values.iter().filter(|(key, _)| key.starts_with(&prefix)) {
                addresses.extend((service == host).then(|| address.clone()));
                services.extend((split_port(address).0 == host).then(|| service.to_owned()));
            }
        }
        if site.get(&format!("{HA_LIST}{host}")).is_none() {
            addresses.push(authority.into());
        }
        Self { authority: authority.into(), addresses, services }
    }

    /// Blocks. Of the tokens that fit best it takes the one that lives longest.
    pub fn find_in(&self, files: &str) -> Result<Option<Token>> {
        let mut tokens = Vec::new();
        for file in files.split(',').map(str::trim).filter(|it| !it.is_empty()) {
            tokens.extend(read(file.as_ref())?);
        }
        // By default Hadoop names a host by its address.
        let resolve = |address: &String| {
            let found = (split_port(address).0.trim_matches(['[', ']']), 0).to_socket_addrs();
            found.into_iter().flatten().map(|it| it.ip()).collect::<Vec<_>>()
        };
        let resolved: Vec<_> = self.addresses.iter().map(resolve).collect();
        let ranked =
            tokens.into_iter().filter_map(|it| Some((self.fit(&it.service, &resolved)?, it)));
        Ok(ranked.max_by_key(|(fit, token)| (*fit, token.end_of_life())).map(|(_, token)| token))
    }

    /// More is better. The port may differ, since one NameNode has several.
    fn fit(&self, service: &str, resolved: &[Vec<IpAddr>]) -> Option<u8> {
        let (host, port) = split_port(service);
        if matches!(host, "ha-hdfs" | "ha-webhdfs" | "ha-swebhdfs") {
            let is_named = port == split_port(&self.authority).0;
            return if is_named {
                Some(3)
            } else {
                self.services.contains(&port.into()).then_some(1)
            };
        }
        let ip = host.trim_matches(['[', ']']).parse::<IpAddr>().ok();
        let fits = self.addresses.iter().zip(resolved).filter_map(|(address, ips)| {
            let (own_host, own_port) = split_port(address);
            let is_host =
                own_host.eq_ignore_ascii_case(host) || ip.is_some_and(|it| ips.contains(&it));
            is_host.then_some(if own_port == port { 2 } else { 0 })
        });
        fits.max()
    }
}

fn read(file: &Path) -> Result<Vec<Token>> {
    let tokens =
        file.metadata().and_then(|found| match found.is_file() && found.len() <= LARGEST_FILE {
            true => std::fs::read(file).map(|bytes| read_file(&bytes)),
            false => Ok(None),
        });
    let cause = match tokens {
        Ok(Some(tokens)) => return Ok(tokens),
        Ok(None) => "it is no token file".into(),
        Err(error) => error.to_string(),
    };
    Err(Error::settings(format!("cannot read {}, which {TOKEN_FILE} names: {cause}", shown(file)))
        .hint("make one with `hdfs fetchdt FILE`, or unset the variable"))
}
