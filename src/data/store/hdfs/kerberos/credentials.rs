//! Finds the user's keytab or ticket cache.

use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use rskrb5::Principal;
use rskrb5::ccache::{self, CCache, Credential};
pub use rskrb5::client::AsRepSession as Ticket;
use rskrb5::keytab::{EncryptionKey, Keytab};

use super::config::Config;
use crate::base::error::{Error, Result};
use crate::data::fault::shown;
use crate::os::host::Facts;

/// MIT's name, then Hadoop's.
const KEYTAB_VARIABLES: [&str; 2] = ["KRB5_CLIENT_KTNAME", "KRB5KEYTAB"];
const PRINCIPAL: &str = "KRB5PRINCIPAL";
pub const SIGN_IN: &str = "run kinit, or name a keytab in KRB5_CLIENT_KTNAME";
const LARGEST_FILE: u64 = 16 << 20;

pub struct Credentials {
    pub user: Principal,
    pub file: PathBuf,
    pub proof: Proof,
}

pub enum Proof {
    Keytab(Keytab),
    Tickets(Vec<Ticket>),
}

impl Credentials {
    /// A keytab that a variable names comes first, since it never expires.
    pub fn read(facts: &Facts, config: &Config) -> Result<Self> {
        let cache = from_cache(facts, config);
        let named = KEYTAB_VARIABLES.iter().find_map(|name| facts.var(name));
        let usual = config.default_for("default_client_keytab_name").map(expanded);
        let usual = usual.filter(|name| cache.is_err() && keytab_path(name).exists());
        match named.or(usual.as_deref()) {
            Some(name) => from_keytab(keytab_path(name), facts, cache.ok().map(|it| it.user)),
            None => cache,
        }
    }
}

pub fn full_name(principal: &Principal) -> String {
    format!("{}@{}", principal.name(), principal.realm)
}

fn keytab_path(name: &str) -> &Path {
    Path::new(name.strip_prefix("FILE:").or(name.strip_prefix("WRFILE:")).unwrap_or(name))
}

fn from_keytab(file: &Path, facts: &Facts, signed_in: Option<Principal>) -> Result<Credentials> {
    let unusable = |cause: String| {
        Error::settings(format!("cannot read the keytab {}: {cause}", shown(file)))
            .hint("check that it is mounted, and that `klist -k` can read it as this user")
    };
    let keytab = Keytab::parse(&read(file).map_err(unusable)?);
    let keytab = keytab.map_err(|error| unusable(error.to_string()))?;
    let owners = keytab.entries().iter().map(|entry| &entry.principal);
    let owners: Vec<_> =
        owners.map(|it| Principal::new(&it.realm, it.name_type, &it.components)).collect();
    let first = owners.first().ok_or_else(|| unusable("it holds no key".into()))?;
    let find = |name: &str| owners.iter().find(|it| full_name(it) == name || it.name() == name);
    let user = match facts.var(PRINCIPAL).map(str::trim) {
        Some(name) => find(name).ok_or_else(|| {
            Error::settings(format!("the keytab {} has no key for {name}", shown(file)))
                .hint(format!("set {PRINCIPAL} to one that it has, such as {}", full_name(first)))
        })?,
        None => signed_in.and_then(|it| find(&full_name(&it))).unwrap_or(first),
    };
    Ok(Credentials { user: user.clone(), file: file.into(), proof: Proof::Keytab(keytab) })
}

fn from_cache(facts: &Facts, config: &Config) -> Result<Credentials> {
    let usual = PathBuf::from(expanded("/tmp/krb5cc_%{uid}"));
    let file = match (facts.var("KRB5CCNAME"), config.default_for("default_ccache_name")) {
        (Some(name), _) => cache_path(name)?,
        // Java ignores this setting, so Hadoop's users may have their tickets in the usual file.
        (None, Some(name)) => match cache_path(&expanded(name)) {
            Ok(file) if file.exists() => file,
            _ if usual.exists() => usual,
            other => other?,
        },
        (None, None) => usual,
    };
    let unusable = |cause: String| {
        Error::settings(format!("there is no valid ticket in {}: {cause}", shown(&file)))
            .hint(SIGN_IN)
    };
    let cache = CCache::parse(&read(&file).map_err(unusable)?);
    let cache = cache.map_err(|error| unusable(error.to_string()))?;
    let tickets = Proof::Tickets(cache.entries().into_iter().map(ticket).collect());
    Ok(Credentials { user: principal(cache.default_principal()), file, proof: tickets })
}

fn cache_path(name: &str) -> Result<PathBuf> {
    match name.split_once(':').filter(|(kind, _)| !kind.contains('/')) {
        None => Ok(name.into()),
        Some(("FILE", file)) => Ok(file.into()),
        Some(("DIR", rest)) => Ok(rest.strip_prefix(':').map(Into::into).unwrap_or_else(|| {
            let primary = read(&Path::new(rest).join("primary")).unwrap_or("tkt".into());
            Path::new(rest).join(String::from_utf8_lossy(&primary).trim())
        })),
        Some((kind, _)) => {
            let cause = format!("the tickets are in a {kind} cache, and trainit reads only files");
            Err(Error::settings(cause)
                .hint(format!("set KRB5CCNAME=FILE:/tmp/krb5cc and {SIGN_IN}")))
        }
    }
}

fn expanded(name: &str) -> String {
    let (real, effective) = (nix::unistd::getuid(), nix::unistd::geteuid());
    let name = name.replace("%{uid}", &real.to_string()).replace("%{USERID}", &real.to_string());
    name.replace("%{euid}", &effective.to_string()).replace("%{TEMP}", "/tmp")
}

fn read(file: &Path) -> Result<Vec<u8>, String> {
    let found = file.metadata().map_err(|error| error.to_string())?;
    if !found.is_file() || found.len() > LARGEST_FILE {
        return Err("it is not a small file".into());
    }
    std::fs::read(file).map_err(|error| error.to_string())
}

fn principal(name: &ccache::Principal) -> Principal {
    Principal::new(&name.realm, name.name_type, &name.components)
}

fn ticket(cached: &Credential) -> Ticket {
    let (times, time) = (&cached.times, |it: u32| UNIX_EPOCH + Duration::from_secs(it.into()));
    Ticket {
        client: principal(&cached.client),
        service: principal(&cached.server),
        session_key: EncryptionKey { etype: cached.key.etype, value: cached.key.value.clone() },
        ticket: cached.ticket.clone(),
        ticket_flags: cached.ticket_flags,
        auth_time: time(times.auth_time),
        start_time: time(times.start_time.max(times.auth_time)),
        end_time: time(times.end_time),
        renew_till: Some(time(times.renew_till)),
        key_expiration: None,
    }
}
