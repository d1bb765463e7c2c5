//! Uploads this node's share of a generation.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use crate::data::checkpoint::folder::{Bookkeeping, Whole, as_it_stands};
use crate::data::checkpoint::messages::{Parcel, Sent};
use crate::data::fault::{Fallible, Fault, shown};
use crate::data::generation::{FileId, Stored};
use crate::data::names::path_of;
use crate::data::vault::Vault;
use crate::data::vault::download::checksum;
use crate::data::vault::objects::Objects;
use crate::data::vault::together::Local;

/// After this long without progress the leader hears of it, and starts again with the newest save.
const PATIENCE: Duration = Duration::from_secs(20);

/// What has arrived counts, however the rest ends. A parcel with no source is gone.
pub async fn send(
    vault: &Vault,
    book: Bookkeeping,
    mut parcels: Vec<(Parcel, Option<Whole>)>,
    cancel: CancellationToken,
) -> Sent {
    // The largest start first, so that none of them is left to run alone at the end.
    parcels.sort_by_key(|(parcel, _)| std::cmp::Reverse(parcel.entry.size));
    let place =
        |(parcel, _): &(Parcel, _)| (parcel.entry.id, book.root.join(path_of(&parcel.entry.name)));
    let saves =
        parcels.iter().filter(|(parcel, _)| vault.expects_latecomers() && !parcel.entry.is_log);
    let mut places: HashMap<_, _> = saves.map(place).collect();
    let sent = Arc::new(Mutex::new(Sent::default()));
    let noted = sent.clone();
    let all = vault.with(Some(PATIENCE), async move |objects| {
        let each = async |(parcel, source): (Parcel, Option<Whole>)| {
            match send_one(objects, &book, &parcel, source).await {
                Ok((stored, size)) => noted.lock().done.push((parcel.entry.id, stored, size)),
                // A log holds nothing up.
                Err(Fault::Changed) if parcel.entry.is_log => {}
                Err(fault) if parcel.entry.is_log && fault.is_refusal() => {
                    warn!(
                        "checkpoint: the log {} is not kept: {fault}",
                        shown(&path_of(&parcel.entry.name))
                    );
                }
                Err(Fault::Changed) => {
                    noted.lock().spoiled = Some(parcel.entry.name);
                    return Err(Fault::Changed);
                }
                Err(fault) => return Err(fault.context(shown(&path_of(&parcel.entry.name)))),
            }
            Ok(())
        };
        stream::iter(parcels).map(Ok).try_for_each_concurrent(objects.at_once(), each).await
    });
    let failure = cancel.run_until_cancelled(all).await.and_then(Result::err);
    let sent = std::mem::take(&mut *sent.lock());
    let local = |(id, stored, size): &(FileId, Stored, u64)| {
        Some(Local { stored: stored.clone(), size: *size, paths: vec![places.remove(id)?] })
    };
    vault.offer(sent.done.iter().filter_map(local).collect());
    Sent { failure: failure.filter(|_| sent.spoiled.is_none()).map(Into::into), ..sent }
}

async fn send_one(
    objects: &Objects,
    book: &Bookkeeping,
    parcel: &Parcel,
    source: Option<Whole>,
) -> Fallible<(Stored, u64)> {
    let (source, book, is_log) = (source.ok_or(Fault::Changed)?, book.clone(), parcel.entry.is_log);
    let open =
        move || if is_log { as_it_stands(&source.path, &book) } else { source.outgoing(&book) };
    let file = spawn_blocking(open).await??;
    let mut last = Fault::data("every name for it is taken");
    for key in &parcel.keys {
        match objects.send(&file, key).await {
            Ok(Some(checksum)) => return Ok((Stored { key: key.clone(), checksum }, file.size)),
            Ok(None) => {}
            // The store may not allow its name.
            Err(fault) if fault.is_refusal() => last = fault,
            Err(fault) => return Err(fault),
        }
    }
    Err(last)
}

/// Of those that are still as they were. Blocks.
pub fn checksums(book: &Bookkeeping, parcels: Vec<(Parcel, Option<Whole>)>) -> Vec<(FileId, u64)> {
    let of = |(parcel, source): (Parcel, Option<Whole>)| {
        let file = source?.outgoing(book).ok()?;
        let checksum = checksum(&file.file, file.size).ok()?;
        file.confirm().ok().map(|()| (parcel.entry.id, checksum))
    };
    parcels.into_iter().filter_map(of).collect()
}
