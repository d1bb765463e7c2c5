//! A URL that names a place in some store.

use std::fmt::Debug;

use super::reading::Store;
use super::sink::Sink;
use crate::base::error::Error;
use crate::base::secret::public_url;
use crate::data::fault::Fallible;
use crate::data::request::Request;
use crate::data::transfer::Session;

pub const ENCODE_PASSWORD: &str = "percent-encode a password, such as / as %2F";

pub trait StoreUrl: Debug + Send + Sync {
    /// The same text for the same data, however it was signed or spelled. It is stored in ids.
    fn identity(&self) -> String;

    fn open(&self, request: &Request, session: &Session) -> Fallible<Box<dyn Store>>;

    fn sink(&self, session: &Session) -> Fallible<Box<dyn Sink>>;

    /// Whether `sink` can succeed at all.
    fn is_writable(&self) -> bool {
        true
    }
}

pub fn read_only() -> Error {
    Error::settings("nothing can be uploaded to such a URL")
        .hint("use hdfs://, s3://, gs://, az:// or a path")
}

/// A URL split as the stores' own tools split it: the path is taken literally, not decoded.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Address {
    pub scheme: String,
    pub authority: String,
    /// Without the slash that ends the authority.
    pub path: String,
}

impl Address {
    /// `None` for text that has no scheme.
    pub fn of(url: &str) -> Option<Self> {
        let (scheme, rest) = split_scheme(url)?;
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let scheme = scheme.to_ascii_lowercase();
        Some(Self { scheme, authority: authority.into(), path: path.into() })
    }

    /// The path, and the shared access signature that ends it, if any.
    pub fn split_signature(&self) -> (&str, Option<&str>) {
        let parts = self.path.split_once('?').filter(|(_, query)| query.contains("sig="));
        parts.map_or((&self.path, None), |(path, query)| (path, Some(query)))
    }

    pub fn identity(&self) -> String {
        let root = public_url(&format!("{}://{}/", self.scheme, self.authority));
        root + self.split_signature().0.trim_matches('/')
    }
}

pub fn split_scheme(text: &str) -> Option<(&str, &str)> {
    text.split_once("://").filter(|(scheme, _)| {
        scheme.starts_with(|c: char| c.is_ascii_alphabetic())
            && scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
    })
}
