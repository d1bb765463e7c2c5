//! Writes objects to files, in ranges that arrive side by side.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crc_fast::CrcAlgorithm::Crc64Nvme;
use crc_fast::Digest;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::task::JoinSet;

use super::digest::Mismatch;
use super::trailing::{self, Trail};
use super::transfer::{Readable, Transfer};
use crate::data::fault::{Fallible, Fault, OnDisk};
use crate::data::folders::WriteOptions;

/// Long enough to hide a request's latency at the speed of one connection to S3.
const PART: u64 = 16 << 20;

pub type Connection = OwnedSemaphorePermit;

pub enum Verdict {
    Sound,
    WrongChecksum,
    WrongDigest(Mismatch),
}

/// Shares a number of connections among all ranges of all files.
#[derive(Clone)]
pub struct Ranges {
    connections: Arc<Semaphore>,
    options: Option<WriteOptions>,
}

impl Ranges {
    pub fn new(connections: usize, options: Option<WriteOptions>) -> Self {
        Self { connections: Arc::new(Semaphore::new(connections)), options }
    }

    pub async fn connection(&self) -> Fallible<Connection> {
        self.connections.clone().acquire_owned().await.map_err(|_| Fault::Cancelled)
    }

    /// The first range of an object whose size is known.
    pub fn first(item: Arc<dyn Readable>) -> Transfer {
        let size = item.object().size.unwrap_or(0);
        let end = if item.object().ranged { size.min(PART) } else { size };
        Transfer::new(item, 0..end)
    }

    /// Writes `head`, which is what `first` has given so far, and all the rest.
    pub async fn write(
        &self,
        head: Vec<u8>,
        first: Transfer,
        connection: Connection,
        file: &Arc<File>,
    ) -> Fallible<Verdict> {
        let (item, later) = (first.item.clone(), first.wanted.end);
        let mut digest = Digest::new(Crc64Nvme);
        file.write_all_at(&head, 0).writing(&item.object().name)?;
        item.checksum().inspect(|_| digest.update(&head));
        item.progress().add(head.len() as u64);
        drop(head);
        let (trail, hashed) = trailing::hash(&*item, file);
        let first = self.copy(trail.add(first.wanted.start), first, file, digest, connection);
        let later = self.later_parts(&item, later, file, trail);
        let ((first, _), later, mismatch) = tokio::try_join!(first, later, hashed)?;
        let join = |sum, (more, length)| crc_fast::checksum_combine(Crc64Nvme, sum, more, length);
        if item.checksum().is_some_and(|wanted| later.into_iter().fold(first, join) != wanted) {
            return Ok(Verdict::WrongChecksum);
        }
        Ok(mismatch.map_or(Verdict::Sound, Verdict::WrongDigest))
    }

    /// Returns the checksum and the length of each, in order.
    async fn later_parts(
        &self,
        item: &Arc<dyn Readable>,
        from: u64,
        file: &Arc<File>,
        trail: Trail,
    ) -> Fallible<Vec<(u64, u64)>> {
        let (mut parts, mut sums) = (JoinSet::<Fallible<(usize, _)>>::new(), Vec::new());
        let size = item.object().size.unwrap_or(0);
        for (index, start) in (from..size).step_by(PART as usize).enumerate() {
            let connection = self.connection().await?;
            while let Some(result) = parts.try_join_next() {
                let (index, sum) = result??;
                sums[index] = sum;
            }
            sums.push((0, 0));
            let transfer = Transfer::new(item.clone(), start..size.min(start + PART));
            let (ranges, file, digest) = (self.clone(), file.clone(), Digest::new(Crc64Nvme));
            let written = trail.add(start);
            parts.spawn(async move {
                Ok((index, ranges.copy(written, transfer, &file, digest, connection).await?))
            });
        }
        while let Some(result) = parts.join_next().await {
            let (index, sum) = result??;
            sums[index] = sum;
        }
        Ok(sums)
    }

    async fn copy(
        &self,
        written: watch::Sender<u64>,
        mut transfer: Transfer,
        file: &File,
        mut digest: Digest,
        _connection: Connection,
    ) -> Fallible<(u64, u64)> {
        let (item, start) = (transfer.item.clone(), transfer.wanted.start);
        let (mut offset, is_checked) = (start, item.checksum().is_some());
        while let Some(bytes) = transfer.next().await? {
            if is_checked {
                digest.update(&bytes);
            }
            // This runtime serves only transfers, so a slow disk cannot stall the supervisor.
            file.write_all_at(&bytes, offset).writing(&item.object().name)?;
            offset += bytes.len() as u64;
            written.send_replace(offset);
            item.progress().add(bytes.len() as u64);
        }
        self.options.inspect(|options| options.wrote(file, start..offset));
        Ok((digest.finalize(), offset - start))
    }
}
