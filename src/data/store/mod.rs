//! The places that data is read from and written to.
//!
//! To add a store, write a module that implements `StoreUrl`, and give it a line in `STORES`. One
//! that wraps others denies `clippy::missing_trait_methods`, so that no default hides their methods.

mod bucket;
pub mod digest;
mod glob;
mod hdfs;
mod http;
pub mod hub;
pub mod journal;
pub mod local;
mod object;
pub mod partial;
pub mod ranges;
mod reading;
pub mod sink;
mod trailing;
pub mod transfer;
pub mod url;

use std::path::Path;

use self::bucket::Cloud;
pub use self::digest::Digest;
pub use self::object::{Kind, Listing, Object, split_key};
pub use self::reading::{Body, Store, cut};
use self::url::{Address, StoreUrl};
use crate::base::error::Result;

/// Gets the URL both split and as it was written, and does no I/O.
type Parse = fn(Address, &str) -> Result<Box<dyn StoreUrl>>;

/// Local paths have no scheme, and `file://` is only a way to write one.
const STORES: &[(&[&str], Parse)] = &[
    (&["s3", "s3a", "s3n"], |at, _| bucket::parse(Cloud::S3, at)),
    (&["gs", "gcs"], |at, _| bucket::parse(Cloud::Google, at)),
    (&["az", "azure", "abfs", "abfss", "wasb", "wasbs"], |at, _| bucket::parse(Cloud::Azure, at)),
    (&["hdfs", "viewfs", "afs", "webhdfs", "swebhdfs"], HADOOP),
    (&["http", "https"], |_, url| http::parse(url)),
    (&["hf"], |at, _| hub::parse(&at)),
];

/// It takes unknown schemes too, as the `hadoop` command may know them.
const HADOOP: Parse = |at, _| Ok(hdfs::parse(at, mount_target));

fn find(scheme: &str) -> Option<Parse> {
    STORES.iter().find(|(schemes, _)| schemes.contains(&scheme)).map(|&(_, parse)| parse)
}

pub fn is_scheme(word: &str) -> bool {
    word == "file" || find(word).is_some()
}

pub fn parse(at: Address, url: &str) -> Result<Box<dyn StoreUrl>> {
    find(&at.scheme).unwrap_or(HADOOP)(at, url)
}

/// The store that serves the target of a viewfs mount, if one can stand in for a file system.
fn mount_target(at: &Address) -> Option<Box<dyn StoreUrl>> {
    if at.scheme == "file" {
        return Some(Box::new(Path::new("/").join(&at.path)));
    }
    let url = format!("{}://{}/{}", at.scheme, at.authority, at.path);
    parse(at.clone(), &url).ok().filter(|store| store.is_writable())
}
