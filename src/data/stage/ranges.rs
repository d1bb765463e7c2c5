//! Downloads plain files: many at once, large ones in ranges, each written where it belongs as it
//! arrives. Nothing waits for its turn, so nothing is buffered.

use std::cmp::Reverse;
use std::sync::Arc;

use tokio::task::JoinSet;

use crate::data::archive::treatment::Treatment;
use crate::data::dest::Work;
use crate::data::fault::Fallible;
use crate::data::format::sniff::Sniffer;
use crate::data::request::Unpack;
use crate::data::source::{Item, wrong_checksum};
use crate::data::store::ranges::{Connection, Ranges, Verdict};
use crate::data::store::transfer::Readable;
use crate::data::transfer::Session;

#[derive(Clone)]
struct Downloader {
    work: Arc<Work>,
    ranges: Ranges,
}

/// Downloads objects of one source. Returns those that turned out to be archives to unpack.
pub fn download(session: &Session, work: &Arc<Work>, mut items: Vec<Item>) -> Fallible<Vec<Item>> {
    // A store without ranges has made its batches for this order.
    if items.iter().any(|item| !item.object().ranged) {
        items.sort_by_key(|item| Reverse(item.size()));
    }
    let Some(source) = items.first().map(|item| &item.source) else { return Ok(items) };
    let ranges =
        Ranges::new(source.store.connections(source.limits.connections), Some(work.options));
    let downloader = Downloader { work: work.clone(), ranges };
    let mut files = JoinSet::new();
    let result = session.block_on(async {
        let mut archives = Vec::new();
        for item in items {
            let (downloader, connection) =
                (downloader.clone(), downloader.ranges.connection().await?);
            while let Some(result) = files.try_join_next() {
                archives.extend(result??);
            }
            files.spawn(async move {
                match downloader.file(&item, connection).await {
                    Ok(done) => Ok((!done).then_some(item)),
                    Err(fault) => Err(fault.context(item.name())),
                }
            });
        }
        while let Some(result) = files.join_next().await {
            archives.extend(result??);
        }
        Ok(archives)
    });
    // The caller cleans the work folder, so nothing may still be creating files in it.
    session.runtime.block_on(files.shutdown());
    result
}

impl Downloader {
    /// Returns false, having written nothing, if the object is to be unpacked or decoded instead.
    async fn file(&self, item: &Item, connection: Connection) -> Fallible<bool> {
        let mut first = Ranges::first(Arc::new(item.clone()));
        // With the first bytes the store knows how they are encoded.
        let mut head = Vec::from(first.next().await?.unwrap_or_default());
        if item.comes_in_order() && item.checksum().is_none() {
            return Ok(false);
        }
        if item.source.request.unpack != Unpack::Never {
            let mut sniffer = Sniffer::default();
            let mut found = sniffer.feed(&head);
            while found.is_none()
                && let Some(bytes) = first.next().await?
            {
                found = sniffer.feed(&bytes);
            }
            if Treatment::of(item, found.unwrap_or_else(|| sniffer.finish()))? != Treatment::Copy {
                return Ok(false);
            }
            head = sniffer.into_head();
        }
        let file = Arc::new(self.work.create_file(item)?);
        let mut verdict = self.ranges.write(head, first, connection, &file).await?;
        // The way here may have been at fault, and not the store.
        if matches!(verdict, Verdict::WrongChecksum)
            || matches!(&verdict, Verdict::WrongDigest(mismatch) if !mismatch.is_given)
        {
            let (again, connection) = (Arc::new(item.clone()), self.ranges.connection().await?);
            let mut first = Ranges::first(again);
            let head = first.next().await?.unwrap_or_default();
            verdict = self.ranges.write(head.into(), first, connection, &file).await?;
        }
        // What looks damaged may only have been replaced in mid-transfer.
        item.confirm().await?;
        match verdict {
            Verdict::Sound => {}
            Verdict::WrongChecksum => return Err(wrong_checksum()),
            Verdict::WrongDigest(mismatch) => return Err(mismatch.into()),
        }
        self.work.finish_file(item, &file)?;
        Ok(true)
    }
}
