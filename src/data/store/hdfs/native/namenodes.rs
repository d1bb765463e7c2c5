//! The NameNodes of a cluster. The library fails over from one that refuses or is on standby, but
//! would wait for ever on one that has gone silent; here the next is then put first.

use std::collections::HashMap;
use std::time::Duration;

use hdfs_native::client::FileStatus;
use hdfs_native::{Client, ClientBuilder};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault};
use crate::data::store::hdfs::faults::fault;
use crate::data::store::hdfs::site::Site;
use crate::data::store::url::Address;
use crate::data::transfer::{Limits, within};
use crate::os::host::Facts;

const DEFAULT_PORT: &str = "8020";
const HA_LIST: &str = "dfs.ha.namenodes.";
const ADDRESS: &str = "dfs.namenode.rpc-address.";
/// Version 9 of Hadoop's RPC, without SASL.
pub const GREETING: &[u8] = b"hrpc\x09\x00\x00";

pub struct NameNodes {
    authority: String,
    pub user: String,
    settings: HashMap<String, String>,
    pub limits: Limits,
    /// How many times the order was rotated, and the client for that order.
    current: Mutex<(usize, Option<Client>)>,
}

impl NameNodes {
    pub fn new(at: &Address, site: Site, facts: &Facts, limits: Limits) -> Fallible<Self> {
        let default = site.default_fs().and_then(|fs| fs.strip_prefix("hdfs://"));
        let own = Some(at.authority.as_str()).filter(|it| !it.is_empty());
        let authority = own.or(default.map(|it| it.trim_end_matches('/'))).ok_or_else(|| {
            let cause = "the URL names no NameNode, and no site configuration gives fs.defaultFS";
            Error::settings(cause).hint("write hdfs://HOST:PORT/PATH, or set HADOOP_CONF_DIR")
        })?;
        let (url_user, authority) = authority
            .rsplit_once('@')
            .map_or((None, authority), |(user, host)| (user.split(':').next(), host));
        let authority = name_service_or_address(authority, &site);
        let uid = nix::unistd::geteuid();
        let login = || Some(nix::unistd::User::from_uid(uid).ok()??.name);
        let user = url_user.or(facts.var("HADOOP_USER_NAME")).map(|user| user.trim().to_owned());
        let user = user.or_else(login).or(facts.var("USER").map(Into::into));
        let user = user.unwrap_or_else(|| uid.to_string());

        let mut settings = site.values;
        let lists = settings.iter().filter(|(name, _)| name.starts_with(HA_LIST));
        // One round of the NameNodes; the pauses, the messages and the deadline are the caller's.
        let failovers = lists.map(|(_, list)| list.matches(',').count()).max().unwrap_or(0);
        settings.insert("dfs.client.failover.max.attempts".into(), failovers.to_string());
        settings.insert("dfs.client.failover.sleep.base.millis".into(), "10".into());
        let millis = limits.idle_timeout.as_millis().max(1);
        settings.insert("dfs.client.socket-timeout".into(), millis.to_string());
        Ok(Self { authority, user, settings, limits, current: Mutex::default() })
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
        // The files have been read already, more completely than the library would.
        let builder = ClientBuilder::new().with_config_dir("/dev/null").with_config(settings);
        let builder = builder.with_url(format!("hdfs://{}", self.authority)).with_user(&self.user);
        let client = builder.with_io_runtime(tokio::runtime::Handle::current()).build();
        Ok(current.1.insert(client.map_err(fault)?).clone())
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
        let rotations = self.current.lock().0;
        let answer = within(limit, call(self.client()?)).await;
        let mut current = self.current.lock();
        if answer.is_err() && current.0 == rotations {
            *current = (rotations + 1, None);
        }
        answer?.map_err(fault)
    }

    pub async fn status(&self, path: &str) -> Fallible<FileStatus> {
        self.call(|client| async move { client.get_file_info(path).await }).await
    }

    /// Each NameNode's `host:port`, in the order in which the client tries them.
    pub fn addresses(&self) -> Vec<&str> {
        let members = self.settings.get(&format!("{HA_LIST}{}", self.authority));
        let Some(members) = members else { return vec![&self.authority] };
        let address = |name| self.settings.get(&format!("{ADDRESS}{}.{name}", self.authority));
        let members = rotated(members, self.current.lock().0).into_iter();
        members.filter_map(address).map(String::as_str).collect()
    }

    /// Such a cluster just hangs up on the library, so after a failure it is asked why.
    pub async fn need_kerberos(&self) -> Fallible<bool> {
        match self.status("/").await {
            Err(Fault::Retryable(_)) if self.refuse_simple_authentication().await => Ok(true),
            Err(fault @ Fault::Retryable(_)) => Err(fault),
            _ => Ok(false),
        }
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
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, port),
        _ => (authority, ""),
    };
    let port = if port.is_empty() { DEFAULT_PORT } else { port };
    match site.get(&format!("{ADDRESS}{host}")) {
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
