//! A download's turn in its line, from joining it to leaving it.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};
use tracing::debug;

use super::exchange::Exchange;
use super::fetch::Fetch;
use super::link::Link;
use super::messages::{Card, LineId, Place};
use super::stock::{Entry, Stock};
use super::suppliers::{Supplier, Suppliers};
use super::tap::Tap;
use super::trial;

/// What all of a node's downloads have in common.
pub struct Commons {
    pub exchange: Mutex<Exchange>,
    pub stock: Arc<Stock>,
    pub connect: Box<dyn Fn(SocketAddr, Card) -> Box<dyn Link> + Send + Sync>,
    /// The keys of the nodes that were out of reach when a download ended.
    pub out_of_reach: Mutex<HashSet<String>>,
}

/// A download is shared until this is dropped.
pub struct Shared {
    commons: Arc<Commons>,
    line: LineId,
    tap: Tap,
    fetch: Arc<Fetch>,
    known: Arc<Known>,
}

/// By their keys, as a node that has come back is not to be judged by its past.
type Known = Mutex<HashMap<String, Arc<Supplier>>>;

impl Shared {
    /// If the leader has not answered by the deadline, it reads from the store until it does.
    pub(super) async fn begin(
        commons: Arc<Commons>,
        line: LineId,
        tap: Tap,
        fetch: Arc<Fetch>,
        deadline: Instant,
    ) -> Self {
        commons.stock.add(Entry { line, shelf: fetch.shelf.clone(), fetch: Some(fetch.clone()) });
        *tap.fetch.lock() = Some(fetch.clone());
        let mut places = commons.exchange.lock().begin_fetching(line);
        let known = Arc::<Known>::default();
        let shared = Self {
            commons: commons.clone(),
            line,
            tap,
            fetch: fetch.clone(),
            known: known.clone(),
        };
        let heed = move |place: Option<Place>| {
            if let Some(place) = place {
                *fetch.suppliers.lock() = suppliers(line, place, &commons, &fetch, &known);
            }
        };
        if let Ok(Ok(())) = timeout_at(deadline, places.changed()).await {
            // The borrow has to end first: the event loop takes these two locks the other way round.
            let place = places.borrow_and_update().clone();
            heed(place);
        }
        shared.fetch.spawn(async move {
            while places.changed().await.is_ok() {
                let place = places.borrow_and_update().clone();
                heed(place);
            }
        });
        shared.fetch.spawn(trial::keep_watch(shared.fetch.clone()));
        shared
    }

    pub fn bytes_from_peers(&self) -> u64 {
        self.fetch.from_peers.load(Relaxed).min(self.fetch.size)
    }

    /// For a download that has failed a check: what it holds may be damaged.
    pub fn withdraw(self) {
        self.commons.stock.remove(|entry| Arc::ptr_eq(&entry.shelf, &self.fetch.shelf));
    }
}

fn suppliers(
    line: LineId,
    place: Place,
    commons: &Arc<Commons>,
    fetch: &Fetch,
    known: &Known,
) -> Suppliers {
    let route = commons.exchange.lock().route;
    let supplier = |card: Card| {
        let mut known = known.lock();
        let supplier = known.entry(card.tls_key.clone()).or_insert_with(|| {
            let was_down = commons.out_of_reach.lock().contains(&card.tls_key);
            let address = route.map_or(card.address, |route| route.to(&card));
            let (node, name) = (card.node, card.name.clone());
            let link = (commons.connect)(address, card);
            let supplier = Arc::new(Supplier::new(node, name, link, was_down));
            let tried = supplier.clone();
            fetch.spawn(async move { tried.keep_trying().await });
            let (judged, commons) = (supplier.clone(), commons.clone());
            fetch.spawn(async move {
                judged.found_wanting().await;
                commons.exchange.lock().complain(line, node);
            });
            supplier
        });
        supplier.clone()
    };
    let names = Vec::from_iter(place.suppliers.iter().map(|card| card.name.as_str()));
    debug!("a download stands in line behind [{}]", names.join(", "));
    let list = place.suppliers.into_iter().map(supplier).collect();
    Suppliers { list, fetching: place.fetching }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.tap.fetch.lock().take();
        self.commons.stock.close(&self.fetch.shelf);
        self.commons.exchange.lock().end_fetching(self.line);
        self.fetch.end();
        for (key, supplier) in std::mem::take(&mut *self.known.lock()) {
            let mut out_of_reach = self.commons.out_of_reach.lock();
            let _ = match supplier.is_down() {
                true => out_of_reach.insert(key),
                false => out_of_reach.remove(&key),
            };
        }
    }
}
