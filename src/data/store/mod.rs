//! The places that data is read from and written to. A store makes one attempt at each call;
//! the callers retry.

mod bucket;
mod clouds;
mod hadoop_command;
mod hadoop_config;
mod hadoop_pool;
mod hadoop_sink;
mod hadoop_source;
mod hadoop_writing;
mod hdfs;
mod hdfs_faults;
mod hdfs_open_files;
mod hdfs_path;
mod hdfs_sink;
mod hdfs_source;
mod http;
mod link_name;
pub mod local;
mod local_sink;
mod mount_table;
mod namenodes;
pub mod sink;
mod viewfs;
mod web_page;

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;

use super::fault::Fallible;
use super::folders::Time;
use super::location::Location;
use super::request::Request;
use super::transfer::limits::Limits;
use crate::base::error::Error;
use crate::os::host::Facts;

pub type Body = BoxStream<'static, Fallible<Bytes>>;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    File,
    Folder,
    Link(PathBuf),
}

#[derive(Debug, Clone, Default)]
pub struct Object {
    /// Its path below the listed folder, and so below the destination.
    pub name: PathBuf,
    /// The store's name for that folder, ending in a slash unless it is empty.
    pub base: Arc<str>,
    pub kind: Kind,
    pub size: Option<u64>,
    /// Changes when the content does.
    pub version: Option<String>,
    /// Whether any range of it can be read, with a check that it is still this version.
    pub ranged: bool,
    pub mode: Option<u32>,
    pub time: Option<Time>,
}

impl Object {
    fn key(&self) -> String {
        format!("{}{}", self.base, self.name.display())
    }

    fn folder(name: impl Into<PathBuf>) -> Self {
        Self {
            name: name.into(),
            kind: Kind::Folder,
            version: Some(String::new()),
            ..Self::default()
        }
    }
}

pub enum Listing {
    One(Object),
    Folder(Vec<Object>),
}

#[async_trait]
pub trait Store: Send + Sync {
    /// Sets its own deadlines, as a long listing takes many requests.
    async fn list(&self) -> Fallible<Listing>;

    /// The bytes of `range`, or all bytes if the object is not `ranged`.
    async fn read(&self, object: &Object, range: Range<u64>) -> Fallible<Body>;

    /// Whether what `read` yields has a gzip encoding to undo. Asked once a read has answered.
    fn is_encoded(&self, _object: &Object) -> bool {
        false
    }

    /// Whether the store turned out to send all of a `ranged` object for any range, and perhaps
    /// another number of bytes than it listed. Asked once a read of its first bytes has answered.
    fn is_streamed(&self, _object: &Object) -> bool {
        false
    }

    /// When the file was written, which a read may tell better than the listing did.
    fn time(&self, object: &Object) -> Option<Time> {
        object.time
    }

    /// Notices a change after the transfer, where the reads themselves cannot.
    async fn confirm(&self, _object: &Object) -> Fallible<()> {
        Ok(())
    }

    /// The same for all objects together, where one question takes seconds.
    async fn confirm_all(&self, _objects: &[Object]) -> Fallible<()> {
        Ok(())
    }

    /// A source may lie inside its destination, as long as no file lands in it.
    fn refuse_to_overwrite(&self, _path_in_dest: &Path) -> Fallible<()> {
        Ok(())
    }

    /// Announces which objects will be read. Fails for one that cannot be had whole.
    async fn expect(&self, _objects: &[&Object]) -> Fallible<()> {
        Ok(())
    }

    /// The object as a file, in which case `read` is not used.
    fn open_local(&self, _object: &Object) -> Fallible<Option<File>> {
        Ok(None)
    }

    fn connections(&self, allowed: usize) -> usize {
        allowed
    }

    /// How long a read may yield nothing.
    fn silence(&self, idle_timeout: Duration) -> Duration {
        idle_timeout
    }
}

pub fn open(
    location: &Location,
    request: &Request,
    facts: &Facts,
    limits: Limits,
) -> Fallible<Box<dyn Store>> {
    Ok(match location {
        Location::Local(path) => Box::new(local::Local::new(path, request)),
        Location::Bucket(cloud, at) => Box::new(bucket::Bucket::new(*cloud, at, facts, limits)?),
        Location::Hadoop(at) => hdfs::open(at, request, facts, limits)?,
        Location::Http(url) => Box::new(http::Http::new(url, request, facts, limits)?),
        Location::Git { .. } => return Err(Error::settings("a repository has no listing").into()),
    })
}

pub fn sink(location: &Location, facts: &Facts, limits: Limits) -> Fallible<Box<dyn sink::Sink>> {
    Ok(match location {
        Location::Local(path) => Box::new(local_sink::LocalSink(path.clone())),
        Location::Bucket(cloud, at) => {
            Box::new(bucket::sink::BucketSink::new(*cloud, at, facts, limits)?)
        }
        Location::Hadoop(at) => hdfs::sink(at, facts, limits)?,
        Location::Http(_) | Location::Git { .. } => return Err(read_only().into()),
    })
}

pub fn read_only() -> Error {
    Error::settings("nothing can be uploaded to such a URL")
        .hint("use hdfs://, s3://, gs://, az:// or a path")
}

/// `name` below `root`, or `root` itself if `name` is empty.
fn below(root: &str, name: &Path) -> Fallible<String> {
    let name =
        name.to_str().ok_or_else(|| Error::data("its name is not UTF-8").hint("rename it"))?;
    let slash = if name.is_empty() || root.is_empty() || root.ends_with('/') { "" } else { "/" };
    Ok(format!("{root}{slash}{name}"))
}

/// Splits a key into the folder, with its slash, and the last name.
fn split_key(key: &str) -> (&str, &str) {
    key.split_at(key.rfind('/').map_or(0, |slash| slash + 1))
}
