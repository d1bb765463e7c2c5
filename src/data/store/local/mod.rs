//! Files and folders on a mounted file system.

mod exclusive;
mod files;
mod sink;
mod source;

use std::path::PathBuf;

pub use self::files::{Links, single, walk};
use self::source::Local;
use super::reading::Store;
use super::sink::Sink;
use super::url::StoreUrl;
use crate::data::fault::Fallible;
use crate::data::request::Request;
use crate::data::transfer::Session;

impl StoreUrl for PathBuf {
    fn identity(&self) -> String {
        let path = std::path::absolute(self).unwrap_or_else(|_| self.clone());
        path.components().collect::<Self>().to_string_lossy().into_owned()
    }

    fn open(&self, request: &Request, _session: &Session) -> Fallible<Box<dyn Store>> {
        // A link's target might be in another node's share.
        let links = if request.shard.is_some() { Links::Follow } else { Links::KeepInner };
        let dest = request.dest.clone();
        let both = self.canonicalize().ok().zip(dest.canonicalize().ok());
        let inside = both.and_then(|(root, dest)| Some(root.strip_prefix(dest).ok()?.to_owned()));
        Ok(Box::new(Local { root: self.clone(), dest, links, inside }))
    }

    fn sink(&self, _session: &Session) -> Fallible<Box<dyn Sink>> {
        Ok(Box::new(sink::LocalSink(self.clone())))
    }
}
