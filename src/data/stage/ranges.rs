//! Downloads plain files: many at once, large ones in ranges, each written where it belongs as it
//! arrives. Nothing waits for its turn, so nothing is buffered.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit as Permit, Semaphore};
use tokio::task::JoinSet;

use crate::data::archive::treatment::Treatment;
use crate::data::dest::Work;
use crate::data::fault::{Fallible, Fault, OnDisk};
use crate::data::format::sniff::Sniffer;
use crate::data::request::Unpack;
use crate::data::source::Item;
use crate::data::source::transfer::Transfer;
use crate::data::transfer::Session;

/// Long enough to hide a request's latency at the speed of one connection to S3.
const PART: u64 = 16 << 20;

#[derive(Clone)]
struct Downloader {
    work: Arc<Work>,
    connections: Arc<Semaphore>,
}

/// Downloads objects of one source. Returns those that turned out to be archives to unpack.
pub fn download(session: &Session, work: &Arc<Work>, items: Vec<Item>) -> Fallible<Vec<Item>> {
    let Some(source) = items.first().map(|item| &item.source) else { return Ok(items) };
    let connections = Arc::new(Semaphore::new(source.store.connections(source.limits.connections)));
    let downloader = Downloader { work: work.clone(), connections };
    let mut files = JoinSet::new();
    let result = session.block_on(async {
        let mut archives = Vec::new();
        for item in items {
            let (downloader, connection) = (downloader.clone(), downloader.connection().await?);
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
    async fn connection(&self) -> Fallible<Permit> {
        self.connections.clone().acquire_owned().await.map_err(|_| Fault::Cancelled)
    }

    /// Returns false, having written nothing, if the object is to be unpacked or decoded instead.
    async fn file(&self, item: &Item, connection: Permit) -> Fallible<bool> {
        let mut first = Transfer::new(item.clone(), 0..item.size().min(PART));
        // With the first bytes the store knows how they are encoded.
        let mut head = Vec::from(first.next().await?.unwrap_or_default());
        if item.comes_in_order() {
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
        file.write_all_at(&head, 0).writing(&item.object().name)?;
        item.source.progress.add(head.len() as u64);
        drop(head);
        tokio::try_join!(self.copy(first, &file, connection), self.later_parts(item, &file))?;
        item.confirm().await?;
        self.work.finish_file(item, &file)?;
        Ok(true)
    }

    async fn later_parts(&self, item: &Item, file: &Arc<File>) -> Fallible<()> {
        let mut parts = JoinSet::<Fallible<()>>::new();
        for start in (PART..item.size()).step_by(PART as usize) {
            let connection = self.connection().await?;
            while let Some(result) = parts.try_join_next() {
                result??;
            }
            let transfer = Transfer::new(item.clone(), start..item.size().min(start + PART));
            let (downloader, file) = (self.clone(), file.clone());
            parts.spawn(async move { downloader.copy(transfer, &file, connection).await });
        }
        while let Some(result) = parts.join_next().await {
            result??;
        }
        Ok(())
    }

    async fn copy(&self, mut transfer: Transfer, file: &File, _connection: Permit) -> Fallible<()> {
        let (item, start) = (transfer.item.clone(), transfer.wanted.start);
        let mut offset = start;
        while let Some(bytes) = transfer.next().await? {
            // This runtime serves only transfers, so a slow disk cannot stall the supervisor.
            file.write_all_at(&bytes, offset).writing(&item.object().name)?;
            offset += bytes.len() as u64;
            item.source.progress.add(bytes.len() as u64);
        }
        self.work.options.wrote(file, start..offset);
        Ok(())
    }
}
