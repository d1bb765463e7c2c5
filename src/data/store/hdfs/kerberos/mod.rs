//! Proves who the user is to a web server, with Kerberos and no C library. Each call blocks, and
//! reads the user's files afresh, as kinit or a sidecar may have replaced them.

mod config;
mod credentials;
mod kdc;

use std::net::ToSocketAddrs;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rskrb5::Principal;
use rskrb5::spnego::{InitiatorContextOptions, authorization_header};

use self::config::Config;
use self::credentials::{Credentials, Proof, SIGN_IN, Ticket, full_name};
use self::kdc::Kdc;
use super::site::Site;
use crate::base::error::Error;
use crate::data::fault::{Fallible, shown};
use crate::os::host::Facts;

const WEB_PRINCIPAL: &str = "dfs.web.authentication.kerberos.principal";
const NAMENODE_PRINCIPAL: &str = "dfs.namenode.kerberos.principal";
const SERVICE_ON_HOST: i32 = 3;
/// A ticket must outlast its way to the server.
const MARGIN: Duration = Duration::from_secs(1);

pub struct Kerberos {
    facts: Arc<Facts>,
    /// What the site configuration says of the servers' principal.
    realm: Option<String>,
    host: Option<String>,
    /// The newest ticket-granting ticket. The user's cache is never written.
    granting: Mutex<Option<Ticket>>,
}

impl Kerberos {
    pub fn new(facts: Arc<Facts>, site: &Site) -> Self {
        let realm_in = |key| Some(site.get(key)?.split_once('@')?.1.to_owned());
        let host = site.get(WEB_PRINCIPAL).and_then(|name| name.split(['/', '@']).nth(1));
        Self {
            facts,
            realm: realm_in(WEB_PRINCIPAL).or_else(|| realm_in(NAMENODE_PRINCIPAL)),
            host: host.filter(|&host| host != "_HOST").map(Into::into),
            granting: Mutex::default(),
        }
    }

    pub fn user(&self) -> Fallible<String> {
        Ok(full_name(&self.credentials(&Config::load(&self.facts))?.user))
    }

    /// The `Authorization` header for one request to `host`.
    pub fn negotiate(&self, host: &str) -> Fallible<String> {
        let config = Config::load(&self.facts);
        let ticket = self.ticket_for(&host.to_lowercase(), &config)?;
        authorization_header(&ticket, InitiatorContextOptions::new()).map_err(|error| {
            Error::settings(format!("the ticket cannot be used: {error}")).hint(SIGN_IN).into()
        })
    }

    /// Renews a cache's ticket, as `kinit -R` would, if it has time to gain.
    pub fn prolong(&self) -> Fallible<()> {
        let config = Config::load(&self.facts);
        let credentials = self.credentials(&config)?;
        if matches!(credentials.proof, Proof::Tickets(_)) {
            let held = self.granting_ticket(&credentials, &config)?;
            if held.renew_till.is_some_and(|limit| limit > held.end_time) {
                let renewed = Kdc::new(&config).renew(&held)?;
                *self.granting.lock() = Some(renewed);
            }
        }
        Ok(())
    }

    /// When the ticket that was last used ends.
    pub fn end(&self) -> Option<SystemTime> {
        self.granting.lock().as_ref().map(|ticket| ticket.end_time)
    }

    /// A ticket that is held outlives its cache.
    fn credentials(&self, config: &Config) -> Fallible<Credentials> {
        Credentials::read(&self.facts, config).or_else(|error| {
            let user = self.granting.lock().clone().filter(is_valid).ok_or(error)?.client;
            Ok(Credentials { user, file: "memory".into(), proof: Proof::Tickets(Vec::new()) })
        })
    }

    fn granting_ticket(&self, credentials: &Credentials, config: &Config) -> Fallible<Ticket> {
        let Credentials { user, file, proof } = credentials;
        let held =
            self.granting.lock().clone().filter(|it| full_name(&it.client) == full_name(user));
        let ticket = match proof {
            Proof::Keytab(keytab) => match held.filter(is_valid) {
                Some(held) => Some(held),
                None => Some(Kdc::new(config).sign_in(user, keytab)?),
            },
            Proof::Tickets(tickets) => {
                let grants = |it: &&Ticket| it.service.components == ["krbtgt", &user.realm];
                tickets.iter().filter(grants).chain(&held).max_by_key(|it| it.end_time).cloned()
            }
        };
        let cause = match ticket {
            Some(ticket) if is_valid(&ticket) => {
                return Ok(self.granting.lock().insert(ticket).clone());
            }
            Some(ticket) => {
                let end = humantime::format_rfc3339_seconds(ticket.end_time);
                format!("that of {} expired at {end}", full_name(user))
            }
            None => "it holds none".into(),
        };
        let error =
            Error::settings(format!("there is no valid ticket in {}: {cause}", shown(file)));
        Err(error.hint(SIGN_IN).into())
    }

    fn ticket_for(&self, host: &str, config: &Config) -> Fallible<Ticket> {
        let credentials = self.credentials(config)?;
        let granting = self.granting_ticket(&credentials, config);
        if let Proof::Tickets(tickets) = &credentials.proof
            && let Some(cached) =
                tickets.iter().find(|it| it.service.components == ["HTTP", host] && is_valid(it))
        {
            return Ok(cached.clone());
        }
        let granting = granting?;
        let services = |host: String| {
            let known = self.realm.as_deref().or(config.realm_of(&host));
            let guesses = [config.default_for("default_realm"), Some(&credentials.user.realm)];
            let mut realms =
                Vec::from_iter(known.map_or(guesses, |it| [Some(it); 2]).into_iter().flatten());
            realms.dedup();
            let service = |realm| Principal::new(realm, SERVICE_ON_HOST, ["HTTP", &host]);
            realms.into_iter().map(service).collect::<Vec<_>>()
        };
        // The URL may have an address or an alias, while the principal has the host's real name.
        let real = std::iter::once(host).filter_map(real_name);
        let mut unknown = Vec::new();
        for service in
            [host.into()].into_iter().chain(self.host.clone()).chain(real).flat_map(services)
        {
            if !unknown.contains(&full_name(&service)) {
                match Kdc::new(config).ticket_for(&service, &granting)? {
                    Some(ticket) => return Ok(ticket),
                    None => unknown.push(full_name(&service)),
                }
            }
        }
        Err(Error::settings(format!("the KDC does not know {}", unknown.join(" or ")))
            .hint("use the NameNode's full name, and check [domain_realm] in krb5.conf")
            .into())
    }
}

fn is_valid(ticket: &Ticket) -> bool {
    ticket.end_time > SystemTime::now() + MARGIN
}

fn real_name(host: &str) -> Option<String> {
    let address = (host.trim_matches(['[', ']']), 0).to_socket_addrs().ok()?.next()?;
    Some(dns_lookup::lookup_addr(&address.ip()).ok()?.to_lowercase())
}
