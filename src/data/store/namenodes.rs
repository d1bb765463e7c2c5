//! The NameNodes of a cluster. The library fails over from one that refuses or is on standby, but
//! would wait for ever on one that has gone silent; here the next is then put first.

use std::collections::HashMap;
use std::time::Duration;

use hdfs_native::{Client, ClientBuilder, HdfsError};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::hadoop_config::Site;
use crate::data::fault::{Attempt, Fault, scrub};
use crate::data::limits::Limits;
use crate::data::location::Address;
use crate::data::transfer::within;
use crate::error::Error;
use crate::host::Facts;

const DEFAULT_PORT: u16 = 8020;
const HA_LIST: &str = "dfs.ha.namenodes.";

pub struct NameNodes {
    url: String,
    authority: String,
    user: String,
    settings: HashMap<String, String>,
    idle_timeout: Duration,
    /// How many times the order was rotated, and the client for that order.
    current: Mutex<(usize, Option<Client>)>,
}

impl NameNodes {
    pub fn new(at: &Address, site: Site, facts: &Facts, limits: Limits) -> Attempt<Self> {
        let (scheme, authority) =
            match (at.authority.as_str(), site.default_fs().and_then(|fs| fs.split_once("://"))) {
                ("", Some((scheme @ ("hdfs" | "viewfs"), authority))) => {
                    (scheme, authority.trim_end_matches('/'))
                }
                ("", _) => {
                    return Err(Error::settings(
                        "the URL names no NameNode, and no site configuration gives fs.defaultFS",
                    )
                    .hint("write hdfs://HOST:PORT/PATH, or set HADOOP_CONF_DIR")
                    .into());
                }
                (authority, _) => (at.scheme.as_str(), authority),
            };
        let (url_user, authority) = authority
            .rsplit_once('@')
            .map_or((None, authority), |(user, host)| (user.split(':').next(), host));
        let has_port = authority.rsplit_once(':').is_some_and(|(_, port)| !port.ends_with(']'));
        let authority = match site.get(&format!("dfs.namenode.rpc-address.{authority}")) {
            _ if has_port
                || scheme == "viewfs"
                || site.get(&format!("{HA_LIST}{authority}")).is_some() =>
            {
                authority.to_owned()
            }
            Some(address) => address.to_owned(),
            None => format!("{authority}:{DEFAULT_PORT}"),
        };
        let login = || {
            nix::unistd::User::from_uid(nix::unistd::geteuid()).ok().flatten().map(|user| user.name)
        };
        let user = url_user
            .or(facts.var("HADOOP_USER_NAME"))
            .map(|user| user.trim().to_owned())
            .or_else(login);
        let user = user
            .or(facts.var("USER").map(Into::into))
            .unwrap_or_else(|| nix::unistd::geteuid().to_string());

        let url = format!("{scheme}://{authority}");
        let mut settings = site.values;
        let most = settings
            .iter()
            .filter(|(name, _)| name.starts_with(HA_LIST))
            .map(|(_, list)| list.split(',').count());
        // One round of the NameNodes; the pauses, the messages and the deadline are the caller's.
        let failovers = most.max().unwrap_or(1) - 1;
        settings.insert("dfs.client.failover.max.attempts".into(), failovers.to_string());
        settings.insert("dfs.client.failover.sleep.base.millis".into(), "10".into());
        settings.insert(
            "dfs.client.socket-timeout".into(),
            limits.idle_timeout.as_millis().max(1).to_string(),
        );
        Ok(Self {
            url,
            authority,
            user,
            settings,
            idle_timeout: limits.idle_timeout,
            current: Mutex::default(),
        })
    }

    pub fn client(&self) -> Attempt<Client> {
        let mut current = self.current.lock();
        if let Some(client) = &current.1 {
            return Ok(client.clone());
        }
        let mut settings = self.settings.clone();
        for (_, list) in settings.iter_mut().filter(|(name, _)| name.starts_with(HA_LIST)) {
            let mut names: Vec<_> =
                list.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
            let turns = current.0 % names.len().max(1);
            names.rotate_left(turns);
            *list = names.join(",");
        }
        // The files have been read already, more completely than the library would.
        let builder = ClientBuilder::new()
            .with_url(&self.url)
            .with_config_dir("/dev/null")
            .with_config(settings);
        let client = builder
            .with_user(&self.user)
            .with_io_runtime(tokio::runtime::Handle::current())
            .build();
        Ok(current.1.insert(client.map_err(fault)?).clone())
    }

    pub async fn call<T, F>(&self, call: impl FnOnce(Client) -> F) -> Attempt<T>
    where
        F: Future<Output = hdfs_native::Result<T>>,
    {
        self.call_within(self.idle_timeout, call).await
    }

    pub async fn call_within<T, F>(
        &self,
        limit: Duration,
        call: impl FnOnce(Client) -> F,
    ) -> Attempt<T>
    where
        F: Future<Output = hdfs_native::Result<T>>,
    {
        let rotations = self.current.lock().0;
        let answer = within(limit, call(self.client()?)).await;
        let mut current = self.current.lock();
        if answer.is_err() && current.0 == rotations {
            *current = (rotations + 1, None);
        }
        answer?.map_err(fault)
    }

    /// Opens a connection as a client without Kerberos would, and reads the objection, if any.
    pub async fn refuses_simple_authentication(&self) -> bool {
        let prefix = format!("dfs.namenode.rpc-address.{}.", self.authority);
        let members = self
            .settings
            .iter()
            .filter(|(name, _)| name.starts_with(&prefix))
            .map(|(_, address)| address);
        let mut addresses: Vec<_> = members.collect();
        if addresses.is_empty() {
            addresses.push(&self.authority);
        }
        let objections = addresses.into_iter().map(|address| {
            within(Duration::from_secs(1), async move {
                let mut connection = TcpStream::connect(address).await?;
                connection.write_all(b"hrpc\x09\x00\x00").await?;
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

pub fn fault(error: HdfsError) -> Fault {
    match error {
        HdfsError::FileNotFound(_) => absent(),
        HdfsError::RPCError(class, trace) | HdfsError::FatalRPCError(class, trace) => {
            let class = class.rsplit('.').next().unwrap_or_default();
            let cause = format!("{class}: {}", scrub(trace.lines().next().unwrap_or_default()));
            match class {
                "FileNotFoundException" => absent(),
                "AccessControlException" | "AuthorizationException" => {
                    Error::settings(cause).hint("HADOOP_USER_NAME chooses the user").into()
                }
                _ if class.contains("QuotaExceeded") => Error::infrastructure(cause).hint("free space in HDFS").into(),
                "InvalidPathException" | "ParentNotDirectoryException" | "RpcNoSuchProtocolException" => Error::settings(cause).into(),
                _ => Fault::Passing(cause),
            }
        }
        HdfsError::DataTransferError(cause) if cause.starts_with("All DataNodes failed") => Fault::Passing(
            "no DataNode that holds the block could be read (if their addresses cannot be reached \
             from here, set dfs.client.use.datanode.hostname)"
                .into(),
        ),
        HdfsError::SASLError(_) | HdfsError::NoSASLMechanism | HdfsError::UnsupportedFeature(_) | HdfsError::UnsupportedErasureCodingPolicy(_) => {
            Error::settings(error.to_string()).hint("set TRAINIT_HDFS_CLIENT=hadoop to use the image's `hadoop` command").into()
        }
        HdfsError::InvalidPath(_) | HdfsError::InvalidArgument(_) | HdfsError::UrlParseError(_) | HdfsError::AlreadyExists(_) | HdfsError::IsADirectoryError(_) => {
            Error::settings(error.to_string().lines().next().unwrap_or_default()).into()
        }
        HdfsError::IOError(cause) => Fault::Passing(format!("cannot talk to HDFS: {cause}")),
        _ => Fault::Passing(scrub(error.to_string().lines().next().unwrap_or_default())),
    }
}

pub fn absent() -> Fault {
    Error::data("there is no such file or folder").hint("check the path").into()
}
