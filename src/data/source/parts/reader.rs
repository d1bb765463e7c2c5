//! Looks at the first and the last bytes of objects, while a source is being listed.

use std::ops::Range;
use std::os::unix::fs::FileExt;

use futures::StreamExt;

use crate::data::fault::{Fallible, Fault, OnDisk};
use crate::data::format::sniff::{Format, LONGEST_HEAD, Sniffer};
use crate::data::store::{Object, Store, cut};
use crate::data::transfer::{Session, retry, within};

/// Settles the format of all but bzip2.
const SHORT_HEAD: u64 = 32 << 10;

pub struct Reader<'a> {
    pub session: &'a Session,
    pub store: &'a dyn Store,
    /// Fit for a log.
    pub source: &'a str,
}

impl Reader<'_> {
    /// What the objects are when joined, and their first bytes.
    pub async fn head(&self, objects: &[&Object]) -> Fallible<(Format, Vec<u8>)> {
        let mut sniffer = Sniffer::default();
        for object in objects {
            let end = object.size.unwrap_or(0).min(LONGEST_HEAD as u64);
            for range in [0..end.min(SHORT_HEAD), SHORT_HEAD..end] {
                if let Some(format) = sniffer.feed(&self.read(object, range).await?) {
                    return Ok((format, sniffer.into_head()));
                }
            }
        }
        Ok((sniffer.finish(), sniffer.into_head()))
    }

    pub async fn tail(&self, object: &Object, length: u64) -> Fallible<Vec<u8>> {
        let size = object.size.unwrap_or(0);
        self.read(object, size.saturating_sub(length)..size).await
    }

    async fn read(&self, object: &Object, range: Range<u64>) -> Fallible<Vec<u8>> {
        if range.is_empty() {
            return Ok(Vec::new());
        }
        let Some(file) = self.store.open_local(object)? else {
            let attempt = || self.read_remote(object, range.clone());
            return retry(self.source, &self.session.limits, &self.session.progress, attempt).await;
        };
        let mut bytes = vec![0; (range.end - range.start) as usize];
        file.read_exact_at(&mut bytes, range.start).reading(&object.name).map(|()| bytes)
    }

    async fn read_remote(&self, object: &Object, range: Range<u64>) -> Fallible<Vec<u8>> {
        let silence = self.store.silence(self.session.limits.idle_timeout);
        let body = within(silence, self.store.read(object, range.clone())).await??;
        let ranged = object.ranged && !self.store.is_streamed(object);
        let mut body = cut(body, if ranged { range.start } else { 0 }, range.clone());
        let mut wanted = Vec::new();
        while (wanted.len() as u64) < range.end - range.start {
            wanted.extend(within(silence, body.next()).await?.ok_or_else(Fault::closed_early)??);
        }
        Ok(wanted)
    }
}
