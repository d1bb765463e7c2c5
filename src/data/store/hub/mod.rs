//! Repositories on the Hugging Face hub.

mod address;
mod cache;
mod client;
mod links;
mod refusal;
mod repository;
mod settings;
mod source;

use self::address::HubUrl;
use self::cache::Cache;
pub use self::cache::placed;
use self::client::Client;
use self::repository::Repository;
use self::source::Hub;
use super::reading::Store;
use super::sink::Sink;
use super::url::{Address, StoreUrl, read_only};
use crate::base::error::Result;
use crate::data::fault::Fallible;
use crate::data::request::Request;
use crate::data::transfer::Session;

pub fn parse(at: &Address) -> Result<Box<dyn StoreUrl>> {
    Ok(Box::new(HubUrl::parse(at)?))
}

impl StoreUrl for HubUrl {
    /// It leaves out the endpoint, as a mirror has the same data.
    fn identity(&self) -> String {
        let Self { kind, repository, revision, path } = self;
        format!("hf://{kind}/{repository}@{}/{path}", revision.replace('/', "%2F"))
    }

    fn open(&self, request: &Request, session: &Session) -> Fallible<Box<dyn Store>> {
        let (client, progress) = (Client::new(session)?, session.progress.clone());
        let agreement = session.agreement.clone();
        let repository = Repository { url: self.clone(), client, progress, agreement };
        Ok(Box::new(Hub::new(repository, Cache::at(&request.dest))))
    }

    fn sink(&self, _session: &Session) -> Fallible<Box<dyn Sink>> {
        Err(read_only().into())
    }

    fn is_writable(&self) -> bool {
        false
    }
}
