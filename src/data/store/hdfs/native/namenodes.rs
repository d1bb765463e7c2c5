//! The NameNodes of a cluster. The library fails over from one that refuses or is on standby, but
//! would wait for ever on one that has gone silent; here the next is then put first.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use hdfs_native::{Client, ClientBuilder};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::turns::Turns;
use crate::data::fault::{Fallible, Fault};
use crate::data::store::hdfs::account::Account;
use crate::data::store::hdfs::faults::{fault, is_beyond_us};
use crate::data::store::hdfs::rest::servers::Servers;
use crate::data::store::hdfs::site::{HA_LIST, RPC_ADDRESS, Site, split_port};
use crate::data::store::hdfs::tokens::login::Login;
use crate::data::store::url::Address;
use crate::data::transfer::{Limits, within};
use crate::os::host::Facts;

const DEFAULT_PORT: &str = "8020";
/// So that many nodes together stay within a NameNode's queue.
const CALLS_AT_ONCE: usize = 32;
/// Version 9 of Hadoop's RPC, without SASL.
pub const GREETING: &[u8] = b"hrpc\x09\x00\x00";

pub struct NameNodes {
    authority: String,
    pub user: String,
    settings: HashMap<String, String>,
    pub limits: Limits,
    pub facts: Arc<Facts>,
    login: Arc<Login>,
    is_secure: AtomicBool,
    calls: Turns,
    /// How many times the order was rotated, and the client for that order.
    current: Mutex<(usize, Option<Client>)>,
}

impl NameNodes {
    pub fn new(at: &Address, site: Site, facts: &Arc<Facts>, limits: Limits) -> Fallible<Self> {
        let Account { user, authority } = Account::of(at, &site, facts)?;
        let authority = name_service_or_address(&authority, &site);
        let login = Login::of(&authority, Servers::beside(&authority, &site).into(), facts, &site);
        let is_secure = site.uses_kerberos().into();

        let mut settings = site.values;
        let lists = settings.iter().filter(|(name, _)| name.starts_with(HA_LIST));
        // One round of the NameNodes; the pauses, the messages and the deadline are the caller's.
        let failovers = lists.map(|(_, list)| list.matches(',').count()).max().unwrap_or(0);
        settings.insert("dfs.client.failover.max.attempts".into(), failovers.to_string());
        settings.insert("dfs.client.failover.sleep.base.millis".into(), "10".into());
        let millis = limits.idle_timeout.as_millis().max(1);
        settings.insert("dfs.client.socket-timeout".into(), millis.to_string());
        let (facts, current) = (facts.clone(), Mutex::default());
        let calls = Turns::new(CALLS_AT_ONCE, limits.idle_timeout);
        Ok(Self { authority, user, settings, limits, facts, login, is_secure, calls, current })
    }

    /// If the cluster is known to require Kerberos.
    pub fn login(&self) -> Option<&Arc<Login>> {
        self.is_secure.load(Relaxed).then_some(&self.login)
    }

    /// A cluster may require Kerberos although no site configuration says so. It just hangs up on
    /// the library, so after a failure it is asked why.
    pub async fn connect(&self) -> Fallible<()> {
        let look = || self.call(async |client| client.get_file_info("/").await);
        if self.login().is_none() {
            match look().await {
                Err(Fault::Retryable(_)) if self.refuse_simple_authentication().await => {}
                Err(fault @ Fault::Retryable(_)) => return Err(fault),
                _ => return Ok(()),
            }
            self.is_secure.store(true, Relaxed);
            self.current.lock().1 = None;
        }
        self.login.begin().await?;
        match look().await {
            Err(fault @ Fault::Retryable(_)) => Err(fault),
            Err(fault) if is_beyond_us(&fault) || self.login.is_refused() => Err(fault),
            _ => Ok(()),
        }
    }

    pub fn client(&self) -> Fallible<Client> {
        let mut current = self.current.lock();
        if let Some(client) = &current.1 {
            return Ok(client.clone());
        }
        let mut settings = self.settings.clone();
        for (_, list) in settings.iter_mut().filter(|(name, _)| name.starts_with(HA_LIST)) {
            *list = rotated(list, current.0).join(",");
        }
        let mut authority = self.authority.as_str();
        if let Some(login) = self.login() {
            authority = login.serve_library()?;
            settings = self.as_name_service(authority, settings);
            settings.insert("hadoop.security.authentication".into(), "kerberos".into());
        }
        // The files have been read already, more completely than the library would.
        let builder = ClientBuilder::new().with_config_dir("/dev/null").with_config(settings);
        let builder = builder.with_url(format!("hdfs://{authority}")).with_user(&self.user);
        let client = builder.with_io_runtime(tokio::runtime::Handle::current()).build();
        Ok(current.1.insert(client.map_err(fault)?).clone())
    }

    /// Adds the settings that describe this cluster under another name.
    fn as_name_service(
        &self,
        name: &str,
        mut all: HashMap<String, String>,
    ) -> HashMap<String, String> {
        let (own, members) = (&self.authority, format!("{RPC_ADDRESS}.{}.", self.authority));
        let renamed = all.iter().filter_map(|(key, value)| {
            let member = key.strip_prefix(&members).map(|id| format!("{RPC_ADDRESS}.{name}.{id}"));
            let other = || Some(format!("{}.{name}", key.strip_suffix(own)?.strip_suffix('.')?));
            Some((member.or_else(other)?, value.clone()))
        });
        let renamed: Vec<_> = renamed.collect();
        all.insert(format!("{HA_LIST}{name}"), "only".into());
        all.insert(format!("{RPC_ADDRESS}.{name}.only"), own.clone());
        all.extend(renamed);
        all
    }

    pub async fn call<T, F: Future<Output = hdfs_native::Result<T>>>(
        &self,
        call: impl FnOnce(Client) -> F,
    ) -> Fallible<T> {
        self.call_within(self.limits.idle_timeout, call).await
    }

    pub async fn call_within<T, F: Future<Output = hdfs_native::Result<T>>>(
        &self,
        limit: Duration,
        call: impl FnOnce(Client) -> F,
    ) -> Fallible<T> {
        let token = match self.login() {
            Some(login) => Some(login.token().await?),
            None => None,
        };
        let turn = self.calls.take().await?;
        let rotations = self.current.lock().0;
        let answer = within(limit, call(self.client()?)).await.inspect_err(|_| {
            let mut current = self.current.lock();
            if current.0 == rotations {
                *current = (rotations + 1, None);
            }
        })?;
        self.calls.note_progress();
        drop(turn);
        match (answer.map_err(fault), token) {
            (Err(fault), Some(token)) => Err(self.login.review(&token, fault).await),
            (answer, _) => answer,
        }
    }

    /// Each NameNode's `host:port`, in the order in which the client tries them.
    pub fn addresses(&self) -> Vec<&str> {
        let members = self.settings.get(&format!("{HA_LIST}{}", self.authority));
        let Some(members) = members else { return vec![&self.authority] };
        let address = |name| self.settings.get(&format!("{RPC_ADDRESS}.{}.{name}", self.authority));
        let members = rotated(members, self.current.lock().0).into_iter();
        members.filter_map(address).map(String::as_str).collect()
    }

    /// Opens a connection as a client without Kerberos would, and reads the objection, if any.
    async fn refuse_simple_authentication(&self) -> bool {
        let objections = self.addresses().into_iter().map(|address| {
            within(Duration::from_secs(1), async move {
                let mut connection = TcpStream::connect(address).await?;
                connection.write_all(GREETING).await?;
                let mut answer = Vec::new();
                connection.take(4096).read_to_end(&mut answer).await.map(|_| answer)
            })
        });
        let answers = futures::future::join_all(objections).await.into_iter().flatten().flatten();
        answers.into_iter().any(|answer| {
            memchr::memmem::find(&answer, b"SIMPLE authentication is not enabled").is_some()
        })
    }
}

/// Hive and Spark add the default port to the name of a service, which has none.
fn name_service_or_address(authority: &str, site: &Site) -> String {
    let (host, port) = split_port(authority);
    let port = if port.is_empty() { DEFAULT_PORT } else { port };
    match site.get(&format!("{RPC_ADDRESS}.{host}")) {
        _ if site.get(&format!("{HA_LIST}{host}")).is_some() => host.into(),
        Some(address) if port == DEFAULT_PORT => address.into(),
        _ => format!("{host}:{port}"),
    }
}

fn rotated(list: &str, turns: usize) -> Vec<&str> {
    let mut names: Vec<_> =
        list.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
    let turns = turns % names.len().max(1);
    names.rotate_left(turns);
    names
}
