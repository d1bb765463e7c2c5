//! Where a cluster serves WebHDFS.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::data::store::hdfs::site::{HA_LIST, RPC_ADDRESS, Site, split_port};

#[derive(Clone, Copy)]
struct Scheme {
    name: &'static str,
    /// The defaults of Hadoop 3 and 2.
    ports: [&'static str; 2],
}

const HTTP: Scheme = Scheme { name: "http", ports: ["9870", "50070"] };
const HTTPS: Scheme = Scheme { name: "https", ports: ["9871", "50470"] };

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Server {
    pub scheme: &'static str,
    pub host: String,
    pub port: String,
}

/// The places to try, of which one is active.
#[derive(Default)]
pub struct Servers {
    pub all: Vec<Server>,
    /// Counts from 1, and is 0 until one has answered.
    pub last_active: AtomicUsize,
}

impl Server {
    pub fn address(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    pub fn url(&self) -> String {
        format!("{}://{}", self.scheme, self.address())
    }
}

impl Scheme {
    fn at(self, host: &str, port: &str) -> Server {
        Server { scheme: self.name, host: host.into(), port: port.into() }
    }

    /// `member` is what ends the keys of one NameNode, such as `.service.nn1`.
    fn configured<'s>(self, site: &'s Site, member: &str) -> Option<(&'s str, &'s str)> {
        let get = |end| site.get(&format!("dfs.namenode.{}-address{end}", self.name));
        get(member).or_else(|| get("")).map(split_port)
    }

    fn of_member(self, site: &Site, member: &str, rpc_host: &str) -> Vec<Server> {
        let own = site.get(&format!("dfs.namenode.{}-address{member}", self.name)).is_some();
        match self.configured(site, member) {
            Some((host, port)) if own && !matches!(host, "" | "0.0.0.0" | "[::]") => {
                vec![self.at(host, port)]
            }
            Some((_, port)) => vec![self.at(rpc_host, port)],
            None => self.ports.map(|port| self.at(rpc_host, port)).into(),
        }
    }

    fn of_service(self, site: &Site, service: &str) -> Option<Vec<Server>> {
        let members = site.get(&format!("{HA_LIST}{service}"))?.split(',');
        let servers = members.flat_map(|id| {
            let member = format!(".{service}.{}", id.trim());
            let rpc = site.get(&format!("{RPC_ADDRESS}{member}")).unwrap_or_default();
            self.of_member(site, &member, split_port(rpc).0)
        });
        Some(servers.filter(|server| !server.host.is_empty()).collect())
    }

    /// For a host that the site configuration does not describe.
    fn guessed(self, site: &Site, host: &str) -> Vec<Server> {
        let configured = self.configured(site, "").map(|(_, port)| port);
        let usual = self.ports.into_iter().filter(|&port| Some(port) != configured);
        configured.into_iter().chain(usual).map(|port| self.at(host, port)).collect()
    }
}

impl Servers {
    pub fn have_answered(&self) -> bool {
        self.last_active.load(Relaxed) > 0
    }

    /// Those that a `webhdfs://` or `swebhdfs://` URL names.
    pub fn named(authority: &str, has_tls: bool, site: &Site) -> Self {
        let (scheme, (host, port)) = (if has_tls { HTTPS } else { HTTP }, split_port(authority));
        let all = scheme.of_service(site, host).unwrap_or_else(|| match port {
            "" => scheme.guessed(site, host),
            port => vec![scheme.at(host, port)],
        });
        Self { all, ..Self::default() }
    }

    /// Those of a name service, or of the NameNode with this RPC address.
    pub fn beside(authority: &str, site: &Site) -> Self {
        let schemes: &[Scheme] = match site.get("dfs.http.policy").map(str::to_uppercase).as_deref()
        {
            Some("HTTPS_ONLY") => &[HTTPS],
            Some("HTTP_AND_HTTPS") => &[HTTPS, HTTP],
            None if !site.uses_kerberos() => &[HTTP, HTTPS],
            _ => &[HTTP],
        };
        let host = split_port(authority).0;
        let members = site.values.iter().filter(|(_, address)| *address == authority);
        let member = members.filter_map(|(key, _)| key.strip_prefix(RPC_ADDRESS)).max();
        let default = site.default_fs().and_then(|url| url.split('/').nth(2));
        let member = member.or(default.filter(|it| split_port(it).0 == host).map(|_| ""));
        let all = schemes.iter().flat_map(|scheme| {
            scheme.of_service(site, authority).unwrap_or_else(|| match member {
                Some(member) => scheme.of_member(site, member, host),
                None => scheme.guessed(site, host),
            })
        });
        Self { all: all.collect(), ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn site(text: &str) -> Site {
        let pairs = text.split_whitespace().filter_map(|pair| pair.split_once('='));
        let pair = |(key, value): (&str, &str)| (key.replace('~', "dfs.namenode."), value.into());
        Site { values: pairs.map(pair).collect() }
    }

    fn urls(servers: Servers) -> String {
        servers.all.iter().map(Server::url).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn the_web_address_is_found_beside_the_rpc_address() {
        let beside = |authority, text: &str| {
            let site = site(&format!("hadoop.security.authentication=kerberos {text}"));
            urls(Servers::beside(authority, &site))
        };
        let one = "fs.defaultFS=hdfs://a ~http-address=web:1";
        assert_eq!(beside("a:8020", one), "http://web:1");
        // Another cluster's token must not come from the default one.
        assert_eq!(beside("b:8020", one), "http://b:1 http://b:9870 http://b:50070");
        assert_eq!(beside("a:9", "~rpc-address=a:9 ~http-address=0.0.0.0:1"), "http://a:1");
        let two = "dfs.ha.namenodes.ns=x,y ~rpc-address.ns.x=a:9 ~rpc-address.ns.y=b:9 \
                   ~https-address.ns.x=web:1 ~https-address=a:2 dfs.http.policy=https_only";
        assert_eq!(beside("ns", two), "https://web:1 https://b:2");
        assert_eq!(beside("a:9", two), "https://web:1");
        assert_eq!(urls(Servers::named("ns", true, &site(two))), "https://web:1 https://b:2");
        assert_eq!(
            urls(Servers::named("[::1]", false, &site(""))),
            "http://[::1]:9870 http://[::1]:50070"
        );
    }
}
