//! Finds out whether a supplier is slow.
//!
//! A slow supplier looks just like a slow store or a slow link of one's own. So a node now and then
//! asks another for the pieces that it is waiting for, and changes only if they come much faster.
//! A limit that both ways share cannot make one of them win.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::fetch::{Fetch, Miss};
use super::lines::DISTANCES;
use super::suppliers::{Reading, Supplier, Suppliers};

/// How long a supplier's speed is watched.
const WINDOW: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);
/// The other way has to bring in `DEADLINE` what the supplier does in `MARGIN` times that.
const DEADLINE: Duration = Duration::from_millis(500);
const MARGIN: f64 = 3.0;
/// The least that a trial asks for is one piece, and a supplier may bring far less.
const LONGEST_DEADLINE: Duration = Duration::from_secs(2);
/// A download that ends sooner than this is not worth a trial.
const LEAST_TIME_LEFT: f64 = 5.0;
/// The share of a download that one node's trials may ask of the store.
const STORE_SHARE: u64 = 10;
const REQUESTS: usize = 16;

pub async fn keep_watch(fetch: Arc<Fetch>) {
    let (mut store_budget, mut lost) = (fetch.size / STORE_SHARE, 0);
    loop {
        let Some((supplier, rate)) = busiest(&fetch).await else { continue };
        let left = fetch.size.saturating_sub(fetch.shelf.arrived());
        if (left as f64) < rate * LEAST_TIME_LEFT {
            continue;
        }
        let Suppliers { list, fetching } = fetch.suppliers.lock().clone();
        let others = list.into_iter().filter(|it| it.may_help() && it.node != supplier.node);
        let mut rivals = Vec::from_iter(others.map(Some));
        // Only nodes near the front ask the store, as each such trial costs it bytes.
        if fetching < DISTANCES.len() || rivals.is_empty() {
            rivals.push(None);
        }
        let rival = rivals.swap_remove(lost % rivals.len());
        let bytes = (rate * DEADLINE.as_secs_f64() * MARGIN) as u64;
        // One piece is always allowed, so that a supplier that hangs is found out.
        if rival.is_none() && bytes > fetch.shelf.piece_size {
            let Some(rest) = store_budget.checked_sub(bytes) else { continue };
            store_budget = rest;
        }
        if is_outrun(&fetch, &supplier, rate, rival, &fetch.shelf.outstanding(bytes)).await {
            supplier.shun("passes data on slowly");
            lost = 0;
            continue;
        }
        sleep(LONGEST_PAUSE.min(WINDOW * (1 << lost.min(4)))).await;
        lost += 1;
    }
}

async fn is_outrun(
    fetch: &Fetch,
    supplier: &Arc<Supplier>,
    rate: f64,
    rival: Option<Arc<Supplier>>,
    pieces: &[u32],
) -> bool {
    let bytes: usize = pieces.iter().map(|&piece| fetch.shelf.length_of(piece)).sum();
    let needed = |rate: f64| {
        let seconds = bytes as f64 / (rate.max(1.0) * MARGIN);
        Duration::from_secs_f64(seconds).min(LONGEST_DEADLINE)
    };
    let brings = async |from, deadline| {
        matches!(timeout(deadline, bring(fetch, from, pieces)).await, Ok(Ok(())))
    };
    let began = Instant::now();
    if bytes == 0 || !brings(rival, needed(rate)).await {
        return false;
    }
    let took = began.elapsed();
    // The supplier may only have waited, for pieces that have now come to the rival too.
    if brings(Some(supplier.clone()), DEADLINE.max(took.mul_f64(MARGIN))).await {
        return false;
    }
    sleep_until(began + WINDOW).await;
    rate_of(supplier.take_reading()).is_some_and(|rate| took < needed(rate))
}

/// The supplier that this node has waited for most, with its bytes a second.
async fn busiest(fetch: &Fetch) -> Option<(Arc<Supplier>, f64)> {
    let list = fetch.suppliers.lock().list.clone();
    list.iter().for_each(|supplier| _ = supplier.take_reading());
    sleep(WINDOW).await;
    let readings = list.into_iter().map(|supplier| (supplier.take_reading(), supplier));
    let (reading, supplier) = readings.max_by_key(|(reading, _)| reading.busy)?;
    Some((supplier, rate_of(reading)?))
}

/// `None` if it has mostly been idle, and so does not hold this node up.
fn rate_of(Reading { bytes, busy }: Reading) -> Option<f64> {
    (busy > WINDOW / 2).then(|| bytes as f64 / busy.as_secs_f64())
}

async fn bring(fetch: &Fetch, from: Option<Arc<Supplier>>, pieces: &[u32]) -> Result<(), Miss> {
    let adjoin =
        |&a: &u32, &b: &u32| a + 1 == b && fetch.shelf.file_of(a) == fetch.shelf.file_of(b);
    let runs = pieces.chunk_by(adjoin).flat_map(|run| run.chunks(pieces.len().div_ceil(REQUESTS)));
    let runs = Vec::from_iter(runs.map(|run| run[0]..run[0] + run.len() as u32));
    let each = |run: Range<u32>| {
        let from = from.clone();
        async move {
            let mut flight = fetch.fly(from, run).await?;
            while !flight.pieces.is_empty() {
                flight.next(fetch).await?;
            }
            Ok(())
        }
    };
    stream::iter(runs).map(Ok).try_for_each_concurrent(REQUESTS, each).await
}
