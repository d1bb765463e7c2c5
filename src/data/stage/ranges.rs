//! Downloads plain files: many at once, large ones in ranges, each written where it belongs as it
//! arrives. Nothing waits for its turn, so nothing is buffered.

use std::cmp::Reverse;
use std::fs::File;
use std::sync::Arc;

use tokio::task::JoinSet;

use crate::data::archive::treatment::Treatment;
use crate::data::dest::{Purpose, Work};
use crate::data::fault::Fallible;
use crate::data::format::sniff::Sniffer;
use crate::data::request::Unpack;
use crate::data::source::{Item, Source, wrong_checksum};
use crate::data::store::partial::{Partial, first_range};
use crate::data::store::ranges::{self, Part, Verdict};
use crate::data::store::transfer::{Readable, Transfer};
use crate::data::transfer::Session;
use crate::data::transfer::connections::{Connection, Connections};

/// Shares one source's connections among all its files.
#[derive(Clone)]
pub struct Downloader {
    pub work: Arc<Work>,
    connections: Connections,
}

impl Downloader {
    pub fn new(work: &Arc<Work>, source: &Source) -> Self {
        let connections = Connections::new(&source.limits, |it| source.store.connections(it));
        Self { work: work.clone(), connections }
    }

    /// Returns those that turned out to be archives to unpack, or to be encoded.
    pub fn files(&self, session: &Session, mut items: Vec<Item>) -> Fallible<Vec<Item>> {
        // A store without ranges has made its batches for this order.
        if items.iter().any(|item| !item.object().ranged) {
            items.sort_by_key(|item| Reverse(item.size()));
        }
        let mut files = JoinSet::new();
        let result = session.block_on(async {
            let mut archives = Vec::new();
            for item in items {
                let (downloader, connection) = (self.clone(), self.connection(&item).await?);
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

    /// For an object whose first bytes have been seen, so that all its ranges can start at once.
    pub fn known(&self, session: &Session, item: &Item, purpose: Purpose) -> Fallible<Arc<File>> {
        session.block_on(async {
            let connection = self.connection(item).await?;
            let partial = match self.work.resume(item, purpose).await? {
                Some(partial) => partial,
                None => self.work.start(item, purpose)?,
            };
            let first = Part { head: Vec::new(), transfer: partial.first_missing(), connection };
            self.fill(item, purpose, partial, first).await
        })
    }

    async fn connection(&self, item: &Item) -> Fallible<Connection> {
        self.connections.take(item.size()).await
    }

    /// Returns false, having written nothing, if the object is to be unpacked or decoded instead.
    async fn file(&self, item: &Item, connection: Connection) -> Fallible<bool> {
        let (head, transfer, partial) = match self.work.resume(item, Purpose::File).await? {
            Some(partial) => (Vec::new(), partial.first_missing(), partial),
            None => {
                let mut transfer = first_range(Arc::new(item.clone()));
                let Some(head) = plain_head(item, &mut transfer).await? else { return Ok(false) };
                (head, transfer, self.work.start(item, Purpose::File)?)
            }
        };
        let file =
            self.fill(item, Purpose::File, partial, Part { head, transfer, connection }).await?;
        item.confirm().await?;
        self.work.finish_file(item, &file).map(|()| true)
    }

    async fn fill(
        &self,
        item: &Item,
        purpose: Purpose,
        partial: Partial,
        first: Part,
    ) -> Fallible<Arc<File>> {
        let mut partial = Arc::new(partial);
        let mut verdict = ranges::write(&partial, first, &self.connections).await?;
        // The way here may have been at fault, and not the store. A wrong `sha256` is likelier.
        let deserves_another_try = match &verdict {
            Verdict::Sound => false,
            Verdict::WrongChecksum => true,
            Verdict::WrongDigest(mismatch) => !mismatch.is_given || partial.is_resumed(),
        };
        if deserves_another_try {
            item.source.tap.iter().for_each(|tap| tap.distrust(item.object()));
            // Its room is needed.
            drop(partial);
            let connection = self.connection(item).await?;
            let mut transfer = first_range(Arc::new(item.clone()));
            let head = transfer.next().await?.unwrap_or_default().into();
            partial = Arc::new(self.work.start(item, purpose)?);
            let first = Part { head, transfer, connection };
            verdict = ranges::write(&partial, first, &self.connections).await?;
        }
        let fault = match verdict {
            Verdict::Sound => return Ok(partial.file.clone()),
            Verdict::WrongChecksum => wrong_checksum(),
            Verdict::WrongDigest(mismatch) => mismatch.into(),
        };
        // What looks damaged may only have been replaced in mid-transfer.
        item.confirm().await.and(Err(fault))
    }
}

/// The first bytes, unless they show that the object is not to be copied as it is sent.
async fn plain_head(item: &Item, first: &mut Transfer) -> Fallible<Option<Vec<u8>>> {
    // With the first bytes the store knows how they are encoded.
    let head = Vec::from(first.next().await?.unwrap_or_default());
    if item.comes_in_order() && item.checksum().is_none() {
        return Ok(None);
    }
    if item.source.request.unpack == Unpack::Never {
        return Ok(Some(head));
    }
    let mut sniffer = Sniffer::default();
    let mut found = sniffer.feed(&head);
    while found.is_none()
        && let Some(bytes) = first.next().await?
    {
        found = sniffer.feed(&bytes);
    }
    let treatment = Treatment::of(item, found.unwrap_or_else(|| sniffer.finish()))?;
    Ok((treatment == Treatment::Copy).then(|| sniffer.into_head()))
}
