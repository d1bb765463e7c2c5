//! Gets and renews tokens, which a NameNode does only for a user who comes with Kerberos.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use reqwest::Method;
use serde_json::Value;
use tokio::task::spawn_blocking;

use super::token::{Token, time};
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault};
use crate::data::store::hdfs::faults::is_kerberos_required;
use crate::data::store::hdfs::kerberos::Kerberos;
use crate::data::store::hdfs::rest::answer::json;
use crate::data::store::hdfs::rest::client::{Authorize, Call, Rest};
use crate::data::store::hdfs::rest::servers::Servers;
use crate::data::store::hdfs::site::Site;
use crate::os::host::Facts;

/// Short, as a firewall may hide a port that was only guessed.
const SILENCE: Duration = Duration::from_secs(10);
const USUAL_TERM: Duration = Duration::from_secs(24 * 60 * 60);

pub struct Issuer {
    pub kerberos: Arc<Kerberos>,
    pub servers: Arc<Servers>,
    pub facts: Arc<Facts>,
    term: Duration,
}

impl Issuer {
    pub fn new(servers: Arc<Servers>, facts: Arc<Facts>, site: &Site) -> Self {
        let term = site.get("dfs.namenode.delegation.token.renew-interval");
        let term = term.and_then(|it| it.parse().ok()).map_or(USUAL_TERM, Duration::from_millis);
        let kerberos = Kerberos::new(facts.clone(), site).into();
        Self { kerberos, servers, facts, term: term.min(USUAL_TERM) }
    }

    /// A new token, and when it expires. With no renewer named, that is the user.
    pub async fn issue(&self) -> Fallible<(Token, SystemTime)> {
        let answer = self.ask(Call::new(Method::GET, "GETDELEGATIONTOKEN", "/")).await?;
        let token = answer["Token"]["urlString"].as_str().and_then(Token::from_url);
        let token = token.ok_or_else(|| {
            Error::settings("the NameNode gives no delegation token")
                .hint("check that hadoop.security.authentication is the same here and there")
        })?;
        // Only a renewal tells how long a token lasts.
        let expiry = self.renew(&token).await.unwrap_or_else(|_| SystemTime::now() + self.term);
        Ok((token, expiry))
    }

    pub async fn renew(&self, token: &Token) -> Fallible<SystemTime> {
        let call = Call::new(Method::PUT, "RENEWDELEGATIONTOKEN", "/");
        let expiry = self.ask(call.with("token", token.for_url())).await?["long"].as_i64();
        expiry.map(time).ok_or_else(|| Fault::Retryable("the NameNode gave no expiry".into()))
    }

    async fn ask(&self, call: Call) -> Fallible<Value> {
        // A client of its own, since connections end with the runtime that made them.
        let rest = Rest::new(self.servers.clone(), &self.facts, SILENCE)?;
        match rest.send(&call.with_proxy_user(&self.facts), Some(self)).await {
            Err(fault) if is_kerberos_required(&fault) => {
                Err(Error::settings("the NameNode does not accept the ticket")
                    .hint(
                        "check this machine's clock, and that the URL has the NameNode's full name",
                    )
                    .into())
            }
            Err(Fault::Retryable(cause))
                if !self.servers.have_answered() && cause.contains("://") =>
            {
                let advice = "its address is dfs.namenode.http-address in HADOOP_CONF_DIR";
                Err(Fault::Retryable(format!("no WebHDFS gives a token ({advice}): {cause}")))
            }
            answer => json(answer?, SILENCE).await,
        }
    }
}

#[async_trait]
impl Authorize for Issuer {
    async fn header(&self, host: &str) -> Fallible<String> {
        let (kerberos, host) = (self.kerberos.clone(), host.to_owned());
        spawn_blocking(move || kerberos.negotiate(&host)).await?
    }
}
