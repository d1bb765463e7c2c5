//! The reading side of a store. Each call makes one attempt; the caller retries.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{BoxStream, StreamExt};

use super::digest::Digest;
use super::object::{Listing, Object};
use crate::data::fault::Fallible;
use crate::data::folders::Time;

pub type Body = BoxStream<'static, Fallible<Bytes>>;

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

    /// The hash that the store has listed for the object. No file is staged that fails it.
    fn digest(&self, _object: &Object) -> Option<Digest> {
        None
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

/// The `wanted` part of a body that begins at `start`.
pub fn cut(body: Body, start: u64, wanted: Range<u64>) -> Body {
    let pieces = body.scan(start, move |offset, bytes| {
        let at = *offset;
        *offset += bytes.as_ref().map_or(0, |bytes| bytes.len() as u64);
        let cut = |bytes: Bytes| {
            let index = |edge: u64| edge.saturating_sub(at).min(bytes.len() as u64) as usize;
            bytes.slice(index(wanted.start)..index(wanted.end))
        };
        std::future::ready((at < wanted.end).then(|| bytes.map(cut)))
    });
    pieces.boxed()
}
