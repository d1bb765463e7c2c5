//! One user's token for one cluster, kept valid for as long as the process lives.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tracing::{info, warn};

use super::given::{Names, TOKEN_FILE};
use super::handover::hand_over;
use super::issuer::Issuer;
use super::token::Token;
use crate::base::error::{Context, Error};
use crate::data::fault::{Fallible, Fault};
use crate::data::store::hdfs::faults::is_token_refused;
use crate::data::store::hdfs::rest::servers::{Server, Servers};
use crate::data::store::hdfs::site::Site;
use crate::data::transfer::within;
use crate::os::host::Facts;

/// For the user's files, a few KDCs and a few NameNodes.
const DEADLINE: Duration = Duration::from_secs(90);
/// The library passes over a token that has less than a minute to live.
const LAST_MOMENTS: Duration = Duration::from_secs(62);
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60 * 60);

/// They outlive each transfer: by the time a job uploads, its ticket may have expired.
static LOGINS: Mutex<Vec<Arc<Login>>> = Mutex::new(Vec::new());

pub struct Login {
    /// A name service of its own, by which the library tells this token from those of other users.
    service: String,
    is_handed_over: AtomicBool,
    is_refused: AtomicBool,
    /// Whether the cluster has ever been reached, with a token or without.
    pub has_connected: AtomicBool,
    names: Names,
    issuer: Issuer,
    held: Mutex<Option<Held>>,
    /// Is locked while a token is being got.
    is_kept: tokio::sync::Mutex<bool>,
}

#[derive(Clone)]
struct Held {
    token: Arc<Token>,
    /// `None` for a token from the user's file, which is theirs to renew.
    lease: Option<Lease>,
}

#[derive(Clone)]
struct Lease {
    user: String,
    expiry: SystemTime,
}

impl Login {
    /// Sources with the same variables share one. It does no I/O.
    pub fn of(
        authority: &str,
        servers: Arc<Servers>,
        facts: &Arc<Facts>,
        site: &Site,
    ) -> Arc<Self> {
        let mut logins = LOGINS.lock();
        let is_same = |it: &Issuer| it.servers.all == servers.all && it.facts.env == facts.env;
        if let Some(login) =
            logins.iter().find(|it| it.names.authority == authority && is_same(&it.issuer))
        {
            return login.clone();
        }
        let login = Arc::new(Self {
            service: format!("trainit-login-{}", logins.len()),
            is_handed_over: false.into(),
            is_refused: false.into(),
            has_connected: false.into(),
            names: Names::new(authority, servers.all.iter().map(Server::address), site),
            issuer: Issuer::new(servers, facts.clone(), site),
            held: Mutex::default(),
            is_kept: false.into(),
        });
        logins.push(login.clone());
        login
    }

    pub fn servers(&self) -> Arc<Servers> {
        self.issuer.servers.clone()
    }

    /// Whether the user's own token has turned out not to be valid.
    pub fn is_refused(&self) -> bool {
        self.is_refused.load(Relaxed)
    }

    /// From now on the library gets each token, for the name service that this returns.
    pub fn serve_library(&self) -> Fallible<&str> {
        let held = self.held.lock();
        self.is_handed_over.store(true, Relaxed);
        held.as_ref().map(|held| hand_over(&self.service, &held.token)).transpose()?;
        Ok(&self.service)
    }

    /// Begins a transfer. Since the last one, the file may have got a new token, or the user may
    /// have signed in as another.
    pub async fn begin(self: &Arc<Self>) -> Fallible<()> {
        let held = self.held.lock().clone();
        if let Some(Held { token, lease }) = held {
            let is_outdated = match lease {
                Some(lease) => self.user().await.is_ok_and(|user| user != lease.user),
                None => matches!(self.given().await, Ok(Some(given)) if given != *token),
            };
            if is_outdated {
                self.drop_token(&token);
            }
        }
        self.token().await.map(drop)
    }

    pub async fn token(self: &Arc<Self>) -> Fallible<Arc<Token>> {
        if let Some(token) = self.valid() {
            return Ok(token);
        }
        let token = within(DEADLINE, self.obtain()).await?;
        token.map_err(|fault| fault.context("the cluster requires Kerberos"))
    }

    /// Makes a refusal of `token` one to retry, if another token can be had.
    pub async fn review(&self, token: &Arc<Token>, fault: Fault) -> Fault {
        if !is_token_refused(&fault) {
            return fault;
        }
        if self.given().await.is_ok_and(|given| given.as_ref() == Some(token)) {
            self.is_refused.store(true, Relaxed);
            return Error::settings(format!("the token in {TOKEN_FILE} is not valid: {fault}"))
                .hint(
                    "get a new one; trainit renews only tokens that it gets itself, with Kerberos",
                )
                .into();
        }
        self.drop_token(token);
        Fault::Retryable(fault.to_string())
    }

    fn valid(&self) -> Option<Arc<Token>> {
        let Held { token, lease } = self.held.lock().clone()?;
        lease.is_none_or(|lease| lease.expiry > SystemTime::now()).then_some(token)
    }

    fn drop_token(&self, token: &Arc<Token>) {
        self.held.lock().take_if(|held| held.token == *token);
    }

    fn hold(&self, token: Arc<Token>, lease: Option<Lease>) -> Fallible<Arc<Token>> {
        let mut held = self.held.lock();
        if self.is_handed_over.load(Relaxed) {
            hand_over(&self.service, &token)?;
        }
        self.is_refused.store(false, Relaxed);
        Ok(held.insert(Held { token, lease }).token.clone())
    }

    async fn given(&self) -> Fallible<Option<Token>> {
        let Some(files) = self.issuer.facts.var(TOKEN_FILE) else { return Ok(None) };
        let (names, files) = (self.names.clone(), files.to_owned());
        Ok(within(DEADLINE, spawn_blocking(move || names.find_in(&files))).await???)
    }

    async fn user(&self) -> Fallible<String> {
        let kerberos = self.issuer.kerberos.clone();
        within(DEADLINE, spawn_blocking(move || kerberos.user())).await??
    }

    async fn obtain(self: &Arc<Self>) -> Fallible<Arc<Token>> {
        let mut is_kept = self.is_kept.lock().await;
        if let Some(token) = self.valid() {
            return Ok(token);
        }
        if let Some(token) = self.given().await? {
            return self.hold(token.into(), None);
        }
        let user = self.user().await.map_err(|fault| match self.issuer.facts.var(TOKEN_FILE) {
            Some(_) => fault.context(format!("{TOKEN_FILE} has no token for it")),
            None => fault,
        })?;
        let token = self.issue(user.clone()).await?;
        if !*is_kept {
            info!("signed in to HDFS with Kerberos, as {user}");
            let (login, thread) = (self.clone(), std::thread::Builder::new());
            let keeper = thread.name("hdfs-token".into()).spawn(move || login.keep());
            keeper.or_infrastructure("cannot start a thread")?;
            *is_kept = true;
        }
        Ok(token)
    }

    async fn issue(&self, user: String) -> Fallible<Arc<Token>> {
        let (token, expiry) = self.issuer.issue().await?;
        let expiry = last_use(&token)
            .filter(|&it| it > SystemTime::now())
            .map_or(expiry, |it| it.min(expiry));
        self.hold(token.into(), Some(Lease { user, expiry }))
    }

    /// Runs while no transfer does, too. A ticket that has expired cannot be renewed any more.
    fn keep(&self) {
        let mut has_warned = false;
        loop {
            let expiry = || self.held.lock().as_ref()?.lease.as_ref().map(|lease| lease.expiry);
            let ends = [expiry(), self.issuer.kerberos.end()].into_iter().flatten();
            let left = ends.filter_map(|end| end.duration_since(SystemTime::now()).ok()).min();
            let pause = left.map_or(LAST_MOMENTS, |left| left / 2);
            std::thread::sleep(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
            // If this fails and it matters, so does the renewal below, now or later.
            let _ = self.issuer.kerberos.prolong();
            match (self.renew_on_this_thread(), expiry()) {
                (Ok(()), _) => has_warned = false,
                (Err(fault), Some(expiry)) if !std::mem::replace(&mut has_warned, true) => {
                    let (error, end) =
                        (fault.into_error(), humantime::format_rfc3339_seconds(expiry));
                    let hint = error.hint.map(|hint| format!("; {hint}")).unwrap_or_default();
                    warn!(
                        "cannot renew the HDFS token, which lasts until {end}: {}{hint}",
                        error.message
                    );
                }
                (Err(_), _) => {}
            }
        }
    }

    fn renew_on_this_thread(&self) -> Fallible<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.or_infrastructure("cannot start a runtime")?;
        let renewed = runtime.block_on(async { within(DEADLINE, self.renew()).await });
        runtime.shutdown_background();
        renewed?
    }

    /// Gets a new token where the old one cannot be renewed, or is near the end of its life.
    async fn renew(&self) -> Fallible<()> {
        let _turn = self.is_kept.lock().await;
        let held = self.held.lock().clone();
        let Some(Held { token, lease: Some(lease) }) = held else { return Ok(()) };
        match self.issuer.renew(&token).await {
            Ok(expiry) if last_use(&token).is_some_and(|last| expiry < last) => {
                self.hold(token, Some(Lease { expiry, ..lease })).map(drop)
            }
            Err(fault @ Fault::Retryable(_)) => Err(fault),
            _ => self.issue(self.user().await?).await.map(drop),
        }
    }
}

fn last_use(token: &Token) -> Option<SystemTime> {
    token.end_of_life()?.checked_sub(LAST_MOMENTS)
}
