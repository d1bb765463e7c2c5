//! HDFS over WebHDFS, as NameNodes and HttpFS gateways serve it.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::channel::mpsc;
use futures::{SinkExt, StreamExt, TryStreamExt, stream};
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE};
use reqwest::{Method, RequestBuilder, Response};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::file_system::{
    Content, FileSystem, IDLE_TIMEOUTS_OF_A_BLOCK, MOST_CONNECTIONS, OnReached, Status, StoredFile,
    time_to_close,
};
use super::glob;
use super::web_entries::{DirectoryListing, Entries, Entry, FileStatus, Type};
use crate::base::error::Error;
use crate::data::fault::{Fallible, Fault};
use crate::data::net::request_fault;
use crate::data::store::hdfs::account::Account;
use crate::data::store::hdfs::faults::{
    absent, exception, is_kerberos_required, is_unknown_operation,
};
use crate::data::store::hdfs::path::parent;
use crate::data::store::hdfs::rest::answer::{accepted, json};
use crate::data::store::hdfs::rest::client::{Call, Rest, at, redirected, transmit};
use crate::data::store::hdfs::rest::servers::Servers;
use crate::data::store::hdfs::site::Site;
use crate::data::store::hdfs::tokens::login::Login;
use crate::data::store::object::Object;
use crate::data::store::reading::Body;
use crate::data::store::url::Address;
use crate::data::transfer::buffers::CHUNK;
use crate::data::transfer::{Limits, within};
use crate::os::host::Facts;

/// Some versions' DataNodes decode a path twice, and would take another file for one with these.
const MISREAD: [char; 2] = ['%', '+'];
/// No more than the first piece of a `Content`.
const COMPARED_TAIL: u64 = CHUNK as u64;

#[derive(Clone)]
pub struct Web(Arc<Shared>);

struct Shared {
    rest: Rest,
    limits: Limits,
    facts: Arc<Facts>,
    user: String,
    login: Arc<Login>,
    is_secure: AtomicBool,
    /// Before Hadoop 2.8 a listing has no pages.
    lists_at_once: AtomicBool,
}

struct WebFile {
    web: Web,
    path: String,
    size: u64,
}

impl Web {
    pub fn new(at: &Address, site: &Site, facts: &Arc<Facts>, limits: Limits) -> Fallible<Self> {
        let Account { user, authority } = Account::of(at, site, facts)?;
        let servers = Arc::new(Servers::named(&authority, at.scheme == "swebhdfs", site));
        let login = Login::of(&authority, servers, facts, site);
        Self::with(user, login, site.uses_kerberos(), facts, limits)
    }

    pub fn signed_in(login: Arc<Login>, facts: &Arc<Facts>, limits: Limits) -> Fallible<Self> {
        Self::with(String::new(), login, true, facts, limits)
    }

    fn with(
        user: String,
        login: Arc<Login>,
        is_secure: bool,
        facts: &Arc<Facts>,
        limits: Limits,
    ) -> Fallible<Self> {
        let rest = Rest::new(login.servers(), facts, limits.idle_timeout)?;
        let (facts, is_secure, lists_at_once) = (facts.clone(), is_secure.into(), false.into());
        Ok(Self(Shared { rest, limits, facts, user, login, is_secure, lists_at_once }.into()))
    }

    pub fn has_answered(&self) -> bool {
        self.0.login.servers().have_answered()
    }

    /// The user need not be allowed to see the root.
    async fn sign_in(&self) -> Fallible<()> {
        if !self.0.is_secure.load(Relaxed) {
            match self.entry("/").await {
                Err(fault) if is_kerberos_required(&fault) => self.0.is_secure.store(true, Relaxed),
                Err(Fault::Fatal(_)) if self.has_answered() => return Ok(()),
                answer => return answer.map(drop),
            }
        }
        self.0.login.begin().await?;
        match self.entry("/").await {
            Err(Fault::Fatal(_)) if self.has_answered() && !self.0.login.is_refused() => Ok(()),
            answer => answer.map(drop),
        }
    }

    async fn send(&self, call: Call) -> Fallible<Response> {
        let Shared { rest, login, user, facts, is_secure, .. } = &*self.0;
        if !is_secure.load(Relaxed) {
            return rest.send(&call.with("user.name", user).with_proxy_user(facts), None).await;
        }
        let token = login.token().await?;
        match rest.send(&call.with("delegation", token.for_url()), None).await {
            Err(fault) => Err(login.review(&token, fault).await),
            answer => answer,
        }
    }

    async fn ask<T: DeserializeOwned>(&self, call: Call) -> Fallible<T> {
        json(self.send(call).await?, self.0.rest.silence).await
    }

    async fn entry(&self, path: &str) -> Fallible<Entry> {
        let call = Call::new(Method::GET, "GETFILESTATUS", path);
        Ok(self.ask::<FileStatus<Entry>>(call).await?.inner)
    }

    async fn pages(&self, folder: &str) -> Fallible<Vec<Entry>> {
        let (mut all, first) =
            (Vec::<Entry>::new(), Call::new(Method::GET, "LISTSTATUS_BATCH", folder));
        loop {
            let after = all.last().map(|last| last.path_suffix.clone());
            let call = after.iter().fold(first.clone(), |call, it| call.with("startAfter", it));
            let page = self.ask::<DirectoryListing>(call).await?.page;
            all.extend(page.partial_listing.inner.inner);
            if page.remaining_entries == 0 {
                return Ok(all);
            }
            if all.last().map(|last| &last.path_suffix) == after.as_ref() {
                return Err(Fault::Retryable("the listing does not get any further".into()));
            }
        }
    }

    async fn is_open(&self, path: &str) -> Fallible<bool> {
        let call = Call::new(Method::GET, "GET_BLOCK_LOCATIONS", path).with("length", 1);
        let answer: Value = self.ask(call).await?;
        Ok(answer["LocatedBlocks"]["isUnderConstruction"] == true)
    }

    async fn ask_datanode(&self, request: RequestBuilder, server: &str) -> Fallible<Response> {
        let answer = transmit(request).await.map_err(|fault| at(server, fault))?;
        match accepted(answer, self.0.rest.silence).await? {
            answer if answer.status().is_success() => Ok(answer),
            _ => Err(Fault::Retryable(format!("{server} redirects again"))),
        }
    }

    /// The same place, by a path that no DataNode misreads. The file itself is a draft, whose name
    /// is plain.
    async fn for_writing(&self, path: &str) -> Fallible<String> {
        let folder = parent(path);
        if !folder.contains(MISREAD) {
            return Ok(path.into());
        }
        self.make_folders(folder).await?;
        Ok(by_number(folder, &self.entry(folder).await?) + &path[folder.len()..])
    }

    async fn upload(
        &self,
        call: Call,
        (content, mut offset): (Content<'_>, u64),
        reached: OnReached<'_>,
    ) -> Fallible<()> {
        let method = call.method.clone();
        let url = redirected(&self.send(call).await?)?.ok_or_else(|| {
            Error::settings("the server names no place to send the file to")
                .hint("check that it is WebHDFS or HttpFS, and that no proxy follows its redirects")
        })?;
        let (server, (mut feed, body)) = (url.origin().ascii_serialization(), mpsc::channel(0));
        let request = self.0.rest.http.request(method, url);
        let request = request.header(CONTENT_TYPE, "application/octet-stream");
        let request = request.header(CONTENT_LENGTH, content.size() - offset);
        let request = request.body(reqwest::Body::wrap_stream(body.map(Ok::<_, Fault>)));
        let feeding = async {
            let mut pieces = content.from(offset);
            while let Some(bytes) = pieces.try_next().await? {
                offset += bytes.len() as u64;
                let limit = IDLE_TIMEOUTS_OF_A_BLOCK * self.limits().idle_timeout;
                // If it has been closed, the answer says why.
                if within(limit, feed.send(bytes)).await?.is_err() {
                    break;
                }
                reached(offset);
            }
            drop(feed);
            within(time_to_close(self.limits()), std::future::pending()).await
        };
        tokio::select! {
            answer = self.ask_datanode(request, &server) => answer.map(drop),
            failed = feeding => failed,
        }
    }

    /// Hadoop 2.7 reports success even if it could not close the file.
    async fn check_size(&self, path: &str, content: Content<'_>) -> Fallible<()> {
        let (stored, sent) = (self.entry(path).await?.length, content.size());
        let cause = format!("the DataNode stored {stored} of {sent} bytes");
        match stored.cmp(&sent) {
            Ordering::Equal => Ok(()),
            Ordering::Less => Err(Fault::Retryable(format!("{cause}; a quota may be reached"))),
            // A broken upload added more after it was resumed, so it has to start again.
            Ordering::Greater => Err(Error::infrastructure(cause).into()),
        }
    }

    /// Whether it was done. HttpFS ignores the option, and only says no.
    async fn try_renaming(&self, from: &str, to: &str, replaces: bool) -> Fallible<bool> {
        let call = Call::new(Method::PUT, "RENAME", from).with("destination", to);
        let answer =
            self.send(call.with("renameoptions", if replaces { "OVERWRITE" } else { "NONE" }));
        let answer = answer.await?;
        if answer.content_length() == Some(0) {
            return Ok(true);
        }
        let text = within(self.0.rest.silence, answer.text()).await?.map_err(request_fault)?;
        Ok(!text.contains("false"))
    }
}

impl WebFile {
    /// An append cannot name its offset. If an earlier one came late, bytes are there twice, and
    /// all that follows is shifted.
    async fn ends_like(&self, content: Content<'_>) -> Fallible<bool> {
        let start = self.size.saturating_sub(COMPARED_TAIL);
        let stored =
            async { self.read(start..self.size).await?.map_ok(Vec::from).try_concat().await };
        let stored =
            within(IDLE_TIMEOUTS_OF_A_BLOCK * self.web.limits().idle_timeout, stored).await??;
        let own = content.from(start).try_next().await?.unwrap_or_default();
        Ok(stored.len() as u64 == self.size - start && own.starts_with(&stored))
    }
}

fn by_number(path: &str, entry: &Entry) -> String {
    let number = entry.file_id.filter(|&number| number > 0 && path.contains(MISREAD));
    number.map_or(path.into(), |number| format!("/.reserved/.inodes/{number}"))
}

#[async_trait]
impl FileSystem for Web {
    fn limits(&self) -> &Limits {
        &self.0.limits
    }

    async fn connect(&self) -> Fallible<()> {
        self.sign_in().await.map(|()| self.0.login.has_connected.store(true, Relaxed))
    }

    fn has_connected(&self) -> bool {
        self.0.login.has_connected.load(Relaxed)
    }

    fn may_need_java(&self) -> bool {
        true
    }

    fn files_at_once(&self) -> usize {
        MOST_CONNECTIONS
    }

    async fn status(&self, path: &str) -> Fallible<Status> {
        Ok(Entry { path_suffix: String::new(), ..self.entry(path).await? }.status(path))
    }

    async fn children(&self, folder: &str) -> Fallible<Vec<Status>> {
        let statuses = |all: Vec<Entry>| all.into_iter().map(|it| it.status(folder)).collect();
        if !self.0.lists_at_once.load(Relaxed) {
            match self.pages(folder).await {
                Err(fault) if is_unknown_operation(&fault) => {
                    self.0.lists_at_once.store(true, Relaxed)
                }
                found => return found.map(statuses),
            }
        }
        let all: Entries = self.ask(Call::new(Method::GET, "LISTSTATUS", folder)).await?;
        Ok(statuses(all.inner.inner))
    }

    async fn glob(&self, pattern: &str) -> Fallible<Vec<Status>> {
        glob::matches(self, pattern).await
    }

    async fn open_among<'o>(&self, objects: &[&'o Object]) -> Fallible<Vec<&'o Object>> {
        let open = |index: usize| async move {
            let is_open =
                self.is_open(&objects[index].key()).await.map_err(Fault::changed_if_absent)?;
            Ok(Vec::from_iter(is_open.then_some(objects[index])))
        };
        let at_once = self.limits().connections.min(MOST_CONNECTIONS);
        match stream::iter(0..objects.len()).map(open).buffered(at_once).try_concat().await {
            // Gateways cannot tell.
            Err(fault) if is_unknown_operation(&fault) => Ok(Vec::new()),
            open => open,
        }
    }

    async fn open(&self, path: &str) -> Fallible<Arc<dyn StoredFile>> {
        let entry = self.entry(path).await?;
        if entry.r#type == Type::Directory {
            return Err(absent());
        }
        Ok(Arc::new(WebFile {
            web: self.clone(),
            path: by_number(path, &entry),
            size: entry.length,
        }))
    }

    async fn create(
        &self,
        path: &str,
        content: Content<'_>,
        reached: OnReached<'_>,
    ) -> Fallible<()> {
        let call = Call::new(Method::PUT, "CREATE", &self.for_writing(path).await?);
        let call = call.with("overwrite", false).with("permission", 644);
        self.upload(call, (content, 0), reached).await?;
        self.check_size(path, content).await
    }

    /// The DataNode closes a file whose connection has broken, and only then is its length true.
    async fn resume(
        &self,
        path: &str,
        content: Content<'_>,
        reached: OnReached<'_>,
    ) -> Fallible<()> {
        let given_up =
            || Error::infrastructure("the upload broke off, and cannot be resumed").into();
        let began = Instant::now();
        while self
            .is_open(path)
            .await
            .map_err(|it| if is_unknown_operation(&it) { given_up() } else { it })?
        {
            if began.elapsed() > self.limits().idle_timeout {
                return Err(given_up());
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        let entry = self.entry(path).await?;
        let file = WebFile { web: self.clone(), path: by_number(path, &entry), size: entry.length };
        if file.size > content.size() || !file.ends_like(content).await? {
            return Err(given_up());
        }
        self.upload(Call::new(Method::POST, "APPEND", &file.path), (content, file.size), reached)
            .await?;
        self.check_size(path, content).await
    }

    async fn set_time(&self, path: &str, time: u64) -> Fallible<()> {
        self.send(Call::new(Method::PUT, "SETTIMES", path).with("modificationtime", time))
            .await
            .map(drop)
    }

    async fn rename(&self, from: &str, to: &str, replaces: bool) -> Fallible<()> {
        // HttpFS would move the file into the folder.
        let occupant = match self.entry(to).await {
            Ok(found) => Some(found.r#type),
            Err(Fault::Fatal(_)) => None,
            Err(fault) => return Err(fault),
        };
        let taken = || exception("FileAlreadyExistsException", &format!("{to} already exists"));
        if occupant == Some(Type::Directory) {
            return self.entry(from).await.and(Err(taken()));
        }
        if self.try_renaming(from, to, replaces).await? {
            return Ok(());
        }
        self.entry(from).await?;
        self.entry(to).await?;
        if !replaces {
            return Err(taken());
        }
        self.delete(to, false).await?;
        match self.try_renaming(from, to, replaces).await? {
            true => Ok(()),
            false => Err(Fault::Retryable(format!("the server did not rename a file to {to}"))),
        }
    }

    async fn make_folders(&self, path: &str) -> Fallible<()> {
        self.ask::<Value>(Call::new(Method::PUT, "MKDIRS", path).with("permission", 755))
            .await
            .map(drop)
    }

    async fn delete(&self, path: &str, with_contents: bool) -> Fallible<()> {
        let call = Call::new(Method::DELETE, "DELETE", path).with("recursive", with_contents);
        self.ask::<Value>(call).await.map(drop)
    }
}

#[async_trait]
impl StoredFile for WebFile {
    fn size(&self) -> u64 {
        self.size
    }

    async fn read(&self, range: Range<u64>) -> Fallible<Body> {
        if range.is_empty() {
            return Ok(stream::empty().boxed());
        }
        let call = Call::new(Method::GET, "OPEN", &self.path).with("offset", range.start);
        let mut answer = self.web.send(call.with("length", range.end - range.start)).await?;
        if let Some(url) = redirected(&answer)? {
            let server = url.origin().ascii_serialization();
            answer = self.web.ask_datanode(self.web.0.rest.http.get(url), &server).await?;
        }
        Ok(answer.bytes_stream().map_err(request_fault).boxed())
    }
}
