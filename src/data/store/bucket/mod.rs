//! S3, Google Cloud Storage and Azure Blob Storage.

mod client;
mod exclusive;
mod existing;
mod parts;
mod probe;
mod sink;
mod source;
mod tree;
mod wire;

use self::client::Client;
pub use self::client::Cloud;
use super::reading::Store;
use super::sink::Sink;
use super::url::{Address, StoreUrl};
use crate::base::error::{Error, Result};
use crate::data::fault::Fallible;
use crate::data::request::Request;
use crate::data::transfer::Session;

#[derive(Debug)]
struct BucketUrl(Cloud, Address);

pub fn parse(cloud: Cloud, at: Address) -> Result<Box<dyn StoreUrl>> {
    let marks = if cloud == Cloud::Azure { "-._@$" } else { "-._" };
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || marks.contains(c);
    if at.authority.is_empty() || !at.authority.chars().all(is_allowed) {
        return Err(Error::settings(format!("a {}:// URL names no bucket", at.scheme))
            .hint(format!("write {}://BUCKET/PATH, with credentials in variables", at.scheme)));
    }
    Ok(Box::new(BucketUrl(cloud, at)))
}

impl StoreUrl for BucketUrl {
    fn identity(&self) -> String {
        self.1.identity()
    }

    fn open(&self, _request: &Request, session: &Session) -> Fallible<Box<dyn Store>> {
        Ok(Box::new(source::Bucket::new(Client::open(self.0, &self.1, session)?)?))
    }

    fn sink(&self, session: &Session) -> Fallible<Box<dyn Sink>> {
        let guards_names = session.cached(self.identity(), (), || Ok(Default::default()))?;
        Ok(Box::new(sink::BucketSink::new(Client::open(self.0, &self.1, session)?, guards_names)))
    }
}
