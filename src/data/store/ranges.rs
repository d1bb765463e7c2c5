//! Writes objects to files, in ranges that arrive side by side.

use std::sync::Arc;

use bytes::Bytes;
use crc_fast::CrcAlgorithm::Crc64Nvme;
use crc_fast::checksum_combine;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::digest::Mismatch;
use super::journal::Prefix;
use super::partial::{PART, PartWriter, Partial};
use super::trailing::{self, Trail};
use super::transfer::Transfer;
use crate::data::fault::{Fallible, Fault};
use crate::data::transfer::connections::{Connection, Connections};

pub enum Verdict {
    Sound,
    WrongChecksum,
    WrongDigest(Mismatch),
}

/// What is missing of one part, with the connection for it.
pub struct Part {
    /// What `transfer` has given so far.
    pub head: Vec<u8>,
    pub transfer: Transfer,
    pub connection: Connection,
}

/// Writes the first part that the file lacks, and all after it.
pub async fn write(
    partial: &Arc<Partial>,
    first: Part,
    connections: &Connections,
) -> Fallible<Verdict> {
    let verdict = write_parts(partial, first, connections).await;
    if matches!(verdict, Err(Fault::Changed) | Ok(Verdict::WrongChecksum | Verdict::WrongDigest(_)))
    {
        partial.give_up();
    }
    verdict
}

async fn write_parts(
    partial: &Arc<Partial>,
    first: Part,
    connections: &Connections,
) -> Fallible<Verdict> {
    let (item, wanted) = (&*partial.item, first.transfer.wanted.clone());
    let start = wanted.start - first.head.len() as u64;
    let (trail, hashed) = trailing::hash(item, &partial.file);
    let first = copy(partial, start / PART, first, trail.add(start));
    let later = later_parts(partial, wanted.end, connections, trail);
    let (first, later, mismatch) = tokio::try_join!(first, later, hashed)?;
    // The store no longer sends it in the way in which the earlier bytes came.
    let (store, object) = (item.store(), item.object());
    if partial.is_resumed() && (store.is_encoded(object) || store.is_streamed(object)) {
        return Err(Fault::Changed);
    }
    let parts = (0..start / PART).map(|part| partial.kept(part)).chain([first]).chain(later);
    let join = |all: Prefix, next: Prefix| Prefix {
        length: all.length + next.length,
        checksum: checksum_combine(Crc64Nvme, all.checksum, next.checksum, next.length),
    };
    if item.checksum().is_some_and(|it| parts.reduce(join).map(|all| all.checksum) != Some(it)) {
        return Ok(Verdict::WrongChecksum);
    }
    Ok(mismatch.map_or(Verdict::Sound, Verdict::WrongDigest))
}

/// Returns them in order.
async fn later_parts(
    partial: &Arc<Partial>,
    from: u64,
    connections: &Connections,
    trail: Trail,
) -> Fallible<Vec<Prefix>> {
    let (mut tasks, mut parts) = (JoinSet::<Fallible<(usize, _)>>::new(), Vec::new());
    let size = partial.item.object().size.unwrap_or(0);
    for (index, part) in (from..size).step_by(PART as usize).map(|start| start / PART).enumerate() {
        let (partial, transfer) = (partial.clone(), partial.rest_of(part));
        let written = trail.add(transfer.wanted.start);
        parts.push(partial.kept(part));
        if transfer.wanted.is_empty() {
            continue;
        }
        let connection = connections.take(size).await?;
        while let Some(result) = tasks.try_join_next() {
            let (index, part) = result??;
            parts[index] = part;
        }
        let range = Part { head: Vec::new(), transfer, connection };
        tasks.spawn(async move { Ok((index, copy(&partial, part, range, written).await?)) });
    }
    while let Some(result) = tasks.join_next().await {
        let (index, part) = result??;
        parts[index] = part;
    }
    Ok(parts)
}

async fn copy(
    partial: &Partial,
    part: u64,
    Part { head, mut transfer, mut connection }: Part,
    written: watch::Sender<u64>,
) -> Fallible<Prefix> {
    let (mut writer, mut next) = (PartWriter::new(partial, part), Some(Bytes::from(head)));
    while let Some(bytes) = next {
        connection.received(bytes.len());
        writer.write(&bytes)?;
        written.send_replace(writer.offset);
        drop(bytes);
        next = transfer.next().await?;
    }
    Ok(writer.finish())
}
