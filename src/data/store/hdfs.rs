//! HDFS over its own protocol, with no Java.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use hdfs_native::client::FileStatus;
use hdfs_native::file::FileReader;
use hdfs_native::{Client, WriteOptions};
use parking_lot::Mutex;

use super::hadoop_command::HadoopCommand;
use super::hadoop_config::Site;
use super::namenodes::{NameNodes, fault};
use super::{Body, Kind, Listing, Object, Store, below, split_key};
use crate::data::buffers::read_fully;
use crate::data::fault::{Attempt, Fault, OnDisk};
use crate::data::folders::Time;
use crate::data::limits::Limits;
use crate::data::location::Address;
use crate::data::progress::Progress;
use crate::data::source::Id;
use crate::data::transfer::within;
use crate::error::Error;
use crate::host::Facts;

/// Each read may queue 6 MiB inside the library.
const MOST_CONNECTIONS: usize = 16;
const LISTINGS_AT_ONCE: usize = 8;
const CLIENT_CHOICE: &str = "TRAINIT_HDFS_CLIENT";

pub fn open(at: &Address, facts: &Facts, limits: Limits) -> Attempt<Box<dyn Store>> {
    let command =
        |why: &str| Ok(Box::new(HadoopCommand::find(at, facts, limits, why)?) as Box<dyn Store>);
    if !matches!(at.scheme.as_str(), "hdfs" | "viewfs") {
        return command(&format!("trainit does not itself speak {}://", at.scheme));
    }
    match facts.var(CLIENT_CHOICE).map(str::trim) {
        None | Some("auto") => {}
        Some("hadoop") => return command(&format!("{CLIENT_CHOICE} is `hadoop`")),
        Some(other) => {
            let error = Error::settings(format!("{CLIENT_CHOICE} is `{other}`"));
            return Err(error.hint("choose `auto` or `hadoop`").into());
        }
    }
    let site = Site::load(facts)?;
    if site.uses_kerberos() {
        return command(KERBEROS);
    }
    Ok(Box::new(Hdfs {
        namenodes: NameNodes::new(at, site, facts, limits)?,
        path: format!("/{}", at.path.trim_matches('/')),
        limits,
        readers: Arc::default(),
        command: HadoopCommand::find(at, facts, limits, KERBEROS).map_err(Fault::into_error),
        needs_kerberos: OnceLock::new(),
    }))
}

const KERBEROS: &str = "the cluster requires Kerberos, which a static binary cannot load";

struct Hdfs {
    namenodes: NameNodes,
    path: String,
    limits: Limits,
    /// The block locations of the files under way, so that each range need not ask for them.
    readers: Arc<Mutex<HashMap<String, Arc<FileReader>>>>,
    /// For a cluster that turns out to need Kerberos although no site configuration said so.
    command: Result<HadoopCommand, Error>,
    needs_kerberos: OnceLock<bool>,
}

impl Hdfs {
    fn command(&self) -> Attempt<Option<&HadoopCommand>> {
        match self.needs_kerberos.get() {
            Some(true) => self.command.as_ref().map(Some).map_err(|error| error.clone().into()),
            _ => Ok(None),
        }
    }

    /// Such a cluster just hangs up on the library, so after a first failure it is asked why.
    async fn first_contact<T>(&self, result: Attempt<T>) -> Attempt<Option<T>> {
        if self.needs_kerberos.get().is_none() {
            match &result {
                Ok(_) => drop(self.needs_kerberos.set(false)),
                Err(Fault::Passing(_)) if self.namenodes.refuses_simple_authentication().await => {
                    self.needs_kerberos.get_or_init(|| true);
                }
                Err(_) => {}
            }
        }
        if self.command()?.is_some() { Ok(None) } else { result.map(Some) }
    }

    async fn status(&self, path: &str) -> Attempt<FileStatus> {
        self.namenodes.call(|client| async move { client.get_file_info(path).await }).await
    }

    async fn list_natively(&self) -> Attempt<Listing> {
        let (base, found) = match (self.status(&self.path).await, glob_base(&self.path)) {
            (Ok(status), _) if !status.isdir => {
                return Ok(Listing::One(object(&split_key(&self.path).0.into(), &status)));
            }
            (Ok(_), _) => (
                format!("{}/", self.path.trim_end_matches('/')),
                self.children(self.path.clone()).await?,
            ),
            (Err(fault), Some(base)) if fault.is_about_data() => {
                let glob = |client: Client| async move { client.glob_status(&self.path).await };
                (
                    base.to_owned(),
                    self.namenodes.call_within(10 * self.limits.idle_timeout, glob).await?,
                )
            }
            (Err(fault), _) => return Err(fault),
        };
        let (base, mut objects, mut folders) = (Arc::from(base), Vec::new(), Vec::new());
        let mut listings = futures::stream::FuturesUnordered::new();
        let mut found = Some(found);
        while let Some(statuses) = found {
            for status in statuses {
                objects.push(object(&base, &status));
                folders.extend(status.isdir.then_some(status.path));
            }
            while listings.len() < LISTINGS_AT_ONCE
                && let Some(folder) = folders.pop()
            {
                listings.push(self.children(folder));
            }
            found = listings.try_next().await?;
        }
        Ok(Listing::Folder(objects))
    }

    async fn children(&self, folder: String) -> Attempt<Vec<FileStatus>> {
        let listing = self.namenodes.client()?.list_status_iter(&folder, false);
        let mut children = Vec::new();
        while let Some(child) =
            self.namenodes.call(|_| async { listing.next().await.transpose() }).await?
        {
            children.push(child);
        }
        Ok(children)
    }

    async fn put_natively(&self, file: &Path, name: &Path, progress: &Progress) -> Attempt<()> {
        let target = &below(&self.path, name)?;
        // A name of its own each time: the lease on an abandoned attempt lasts for a minute.
        let (folder, last) = split_key(target);
        let draft = &format!("{folder}.{last:.100}.{:x}._COPYING_", Id::random().0);
        let mut from = File::open(file).reading(file)?;
        let create =
            |client: Client| async move { client.create(draft, WriteOptions::default()).await };
        let mut writer = self.namenodes.call(create).await?;
        let (patience, mut sent) = (self.silence(self.limits.idle_timeout), 0);
        let result = async {
            loop {
                let mut bytes = vec![0; 1 << 20];
                let length = read_fully(&mut from, &mut bytes).reading(file)?;
                if length == 0 {
                    break;
                }
                bytes.truncate(length);
                within(patience, writer.write_bytes(bytes.into())).await?.map_err(fault)?;
                progress.add(length as u64);
                sent += length as u64;
            }
            within(patience, writer.close()).await?.map_err(fault)?;
            self.namenodes
                .call(|client| async move { client.rename(draft, target, true).await })
                .await
        }
        .await;
        if result.is_err() {
            progress.undo(sent);
            // The first error is the one to report.
            let _ = self
                .namenodes
                .call_within(Duration::from_secs(2), |client| async move {
                    client.delete(draft, false).await
                })
                .await;
        }
        result
    }
}

#[async_trait]
impl Store for Hdfs {
    async fn list(&self) -> Attempt<Listing> {
        loop {
            if let Some(command) = self.command()? {
                return command.list().await;
            }
            if let Some(listing) = self.first_contact(self.list_natively().await).await? {
                return Ok(listing);
            }
        }
    }

    async fn read(&self, object: &Object, range: Range<u64>) -> Attempt<Body> {
        if let Some(command) = self.command()? {
            return command.read(object, range).await;
        }
        let key = &object.key();
        let known = self.readers.lock().get(key).cloned();
        let reader = match known {
            Some(reader) => reader,
            None => {
                let opened =
                    self.namenodes.call(|client| async move { client.read(key).await }).await;
                let reader = Arc::new(opened.map_err(Fault::changed_if_absent)?);
                self.readers.lock().insert(key.clone(), reader.clone());
                reader
            }
        };
        // The library panics on a range past the end.
        if Some(reader.file_length() as u64) != object.size {
            return Err(Fault::Changed);
        }
        let body =
            reader.read_range_stream(range.start as usize, (range.end - range.start) as usize);
        let (readers, key) = (self.readers.clone(), key.clone());
        Ok(body
            .map_err(move |error| {
                // A reader shuns the DataNodes that failed it; the retry should try them all afresh.
                readers.lock().remove(&key);
                fault(error)
            })
            .boxed())
    }

    async fn confirm(&self, listed: &Object) -> Attempt<()> {
        if self.command()?.is_some() {
            return Ok(());
        }
        self.readers.lock().remove(&listed.key());
        let now = object(
            &listed.base,
            &self.status(&listed.key()).await.map_err(Fault::changed_if_absent)?,
        );
        if (now.size, &now.version) == (listed.size, &listed.version) {
            Ok(())
        } else {
            Err(Fault::Changed)
        }
    }

    async fn put(&self, file: &Path, name: &Path, progress: &Progress) -> Attempt<()> {
        loop {
            if let Some(command) = self.command()? {
                return command.put(file, name, progress).await;
            }
            if self.first_contact(self.put_natively(file, name, progress).await).await?.is_some() {
                return Ok(());
            }
        }
    }

    async fn put_all(&self, root: &Path, files: &[Object], progress: &Progress) -> Attempt<bool> {
        self.first_contact(self.status("/").await).await?;
        match self.command()? {
            Some(command) => command.put_all(root, files, progress).await,
            None => Ok(false),
        }
    }

    async fn confirm_all(&self, objects: &[Object]) -> Attempt<()> {
        match self.command()? {
            Some(command) => command.confirm_all(objects).await,
            None => Ok(()),
        }
    }

    fn expect(&self, objects: Vec<&Object>) {
        if let Ok(Some(command)) = self.command() {
            command.expect(objects);
        }
    }

    fn connections(&self, allowed: usize) -> usize {
        allowed.min(MOST_CONNECTIONS)
    }

    /// The library waits twice for each of three replicas before it gives up.
    fn silence(&self, idle_timeout: Duration) -> Duration {
        7 * idle_timeout
    }
}

/// For a pattern, the folder that precedes its first wildcard.
pub fn glob_base(path: &str) -> Option<&str> {
    Some(split_key(&path[..path.find(['*', '?', '[', '{'])?]).0)
}

fn object(base: &Arc<str>, status: &FileStatus) -> Object {
    let name = status.path.strip_prefix(&**base).unwrap_or(&status.path);
    if status.isdir {
        return Object::folder(name);
    }
    Object {
        name: name.into(),
        base: base.clone(),
        kind: Kind::File,
        size: Some(status.length as u64),
        version: Some(status.modification_time.to_string()),
        ranged: true,
        mode: None,
        time: Some(Time::from_millis(status.modification_time as i64)),
    }
}
